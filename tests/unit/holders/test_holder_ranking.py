"""Tests how samples are grouped into holders, compared and ranked, on made-up walks."""

from dataclasses import replace

import pytest
from support.walks import MAIN, Container, Span, address, agreement_of, holders_of, rates_of

from memwhy.holders.description import holder_of
from memwhy.holders.grouping import HolderGroup, HolderSorter, SamplePath
from memwhy.holders.heap import Sample
from memwhy.holders.paths import STALE, Path, Step
from memwhy.holders.ranking import allocations_of, rank


def names_in(span):
    sorter = HolderSorter(span.paths.values())
    sorter.note_growth(span.paths.values(), span.entry_rates)
    groups = sorter.groups(span.samples, span.paths).values()
    return {group.typical.holder_name: group for group in groups}


def test_the_holder_is_the_innermost_container_that_grew():
    users, span = Container(".by_user", "dict"), Span(1)
    span.entry_rates[users.address] = 0
    for _ in range(5):
        span.gain(Container("value", owner=users), entries=2, weigh=False)
    [(name, group)] = names_in(span).items()
    assert (name, group.gate[-1].address) == ("by_user[...]", users.address)


def test_new_lists_in_a_growing_dict_belong_to_the_dict():
    users, span = Container(".by_user", "dict"), Span(1)
    span.entry_rates[users.address] = 1
    for _ in range(5):
        steps = Container("value", owner=users).steps
        span.blocks(lambda at, steps=steps: (*steps, Step(at, "item", "bytes")), 2, 100)
    assert [*names_in(span)] == ["by_user"]


def test_a_module_is_never_weighed():
    sample = Sample(address(), 10, 10)
    assert (
        HolderGroup([SamplePath(sample, Path("kept", (MAIN, Step(sample.address))), 0)]).gate == ()
    )


def test_the_rate_is_the_net_change_in_retained_size():
    backlog = Container(".backlog")
    rates = rates_of(lambda span: span.gain(backlog, entries=2, net_bytes=2000, blocks=100))
    assert rates == [("backlog", 200)]


@pytest.mark.parametrize("weigh", [True, False])
@pytest.mark.parametrize("net_bytes", [0, 40_000])
def test_a_full_cache_is_no_holder_however_fast_it_turns_over(weigh, net_bytes):
    cache, audit = Container(".cache", "dict"), Container(".audit")

    def work(span):
        span.gain(cache, net_bytes=net_bytes, blocks=100, size_bytes=60_000, weigh=weigh)
        span.gain(audit, entries=3, net_bytes=300, blocks=3, size_bytes=100)

    assert rates_of(work) == [("audit", 30)]


def test_a_container_of_constant_length_whose_entries_grow_is_a_holder():
    buffers = Container(".buffers", "dict")
    assert rates_of(lambda span: span.gain(buffers, net_bytes=10_000)) == [("buffers", 1000)]


def test_two_containers_of_one_class_are_judged_apart():
    leaky, full = (
        Container(".rows", owner=Container(name, "Table", entries=None)) for name in (".a", ".b")
    )

    def work(span):
        span.gain(leaky, entries=1, net_bytes=1000, blocks=1)
        span.gain(full, blocks=50)

    assert rates_of(work) == [("a.rows", 100)]


def test_growth_in_only_one_span_is_not_reported():
    batch = Container(".batch")
    assert not rates_of(lambda span: span.number == 2 and span.gain(batch, entries=9, net_bytes=99))


def test_a_holder_inside_another_counts_for_itself_alone():
    outer = Container(".sessions", "dict")
    inner = Container(".log", owner=Container("value", "Session", entries=None, owner=outer))

    def work(span):
        own = span.gain(outer, entries=10, net_bytes=10_000 + 30_000)
        span.weigh(outer, [*own, inner.address, *span.gain(inner, entries=30, net_bytes=30_000)])

    assert rates_of(work) == [("sessions[...].log", 3000), ("sessions", 1000)]


def test_a_holders_rate_is_capped_by_the_gain_of_the_process():
    rows = Container(".rows")
    [(_, rate)] = rates_of(lambda span: span.gain(rows, entries=10, net_bytes=10**9))
    assert rate <= 2 * 10 * 1000 / 10


def test_a_small_leak_is_listed_beside_a_fast_cache_that_fills():
    cache, audit = Container(".cache", "deque", capacity=5000), Container(".audit")

    def work(span):
        span.gain(cache, entries=100, net_bytes=10**7, blocks=100, size_bytes=100_000)
        span.gain(audit, entries=1, net_bytes=1000, blocks=1)

    assert rates_of(work) == [("cache", 10**6), ("audit", 100)]


def test_of_two_holders_of_the_same_objects_the_unbounded_comes_first():
    recent, history = Container(".recent", "deque", capacity=5000), Container(".history")

    def work(span):
        rows = span.gain(recent, entries=10, net_bytes=10_000)
        span.weigh(history, rows + span.gain(history, entries=10, net_bytes=10_000, size_bytes=8))

    found = [(each.path[0], "same-objects" in each.traits) for each in holders_of(work)]
    assert found == [("history", False), ("recent", True)]


def test_a_second_holder_that_is_no_container_is_named_too():
    index, chain = Container(".index", "dict"), Container(".head", "Node", entries=None)

    def work(span):
        rows = span.gain(index, entries=10, weigh=False)
        detours = {x: Path("kept", (*chain.steps, Step(x, ".row", "bytes"))) for x in rows}
        span.more = {"detours": detours}

    assert [each.path[0] for each in holders_of(work)] == ["index", "head"]


def test_a_weak_dictionarys_values_count_for_the_holder_of_its_keys():
    details, alive = Container(".details", "dict"), Container(".alive")

    def work(span):
        span.gain(details, entries=10, net_bytes=10_000)
        keys = span.gain(alive, entries=10, net_bytes=500, size_bytes=50)
        span.more = {"referents": {details.address: keys[:4]}}

    assert rates_of(work) == [("alive", 1050)]


def test_a_weak_dictionary_is_the_holder_if_its_values_keep_its_keys():
    details = Container(".details", "dict")

    def work(span):
        keys = span.gain(details, entries=10, net_bytes=10_000)
        span.more = {"referents": {details.address: keys[:4]}}

    [holder] = holders_of(work)
    assert (holder.path[0], "own-keys" in holder.traits) == ("details", True)


@pytest.mark.parametrize(("step", "capacity"), [(0, 300), (10, None)])
def test_an_integer_beside_a_container_is_its_limit_only_if_it_stays_the_same(step, capacity):
    cache = Container(".cache", "dict", limit=300)

    def work(span):
        cache.limit += step
        span.gain(cache, entries=10, net_bytes=10_000)

    [holder] = holders_of(work)
    assert (holder.capacity, holder.is_capacity_inferred) == (capacity, bool(capacity))


def test_lost_blocks_count_only_if_the_first_ones_are_still_lost():
    assert rates_of(lambda span: span.lose(10, 3000)) == [("lost", 3000)]
    assert not rates_of(lambda span: span.lose(10, 3000), old_blocks_stay=False)


def test_blocks_behind_a_stale_pointer_are_unsure():
    rows = Container(".rows")

    def work(span):
        blocks = span.gain(rows, weigh=False)
        if span.number == 1:
            span.gain(rows, weigh=False)
        else:
            span.paths |= dict.fromkeys(blocks, Path("unsure", trait=STALE))

    assert [(each.state, each.traits) for each in holders_of(work)] == [("unsure", (STALE,))]


def test_allocation_sites_are_attributed_to_holders():
    audit, other = Container(".audit"), Container(".settings")

    def work(span):
        span.gain(audit, entries=10, net_bytes=10_000)
        span.lose(10, 100)

    agreement = agreement_of(work)
    traced = [
        (Path("kept", (*audit.steps, Step(address(), "item", "bytes"))), 15, 700),
        (Path("lost", (Step(address()),)), 11, 80),
        (Path("kept", other.steps), 3, 9000),
    ]
    found = allocations_of(rank(agreement, lambda found: None), agreement, traced)
    assert found == {(0, 15): 700, (1, 11): 80}


def holder_with_native_steps(*native):
    owner = replace(Container(".db", "Connection", entries=None).steps[-1], module="duckdb")
    steps = (MAIN, owner, *(replace(each, is_native=True) for each in native))
    sample = Sample(address(), 64, 64)
    found = HolderSorter(()).sort([sample], {sample.address: Path("kept", steps)})
    return holder_of(HolderGroup(found), lambda found: "duckdb")


def test_a_path_through_an_extension_keeps_to_pythons_names():
    context, table = Step(1, type="duckdb::ClientContext"), Step(2, type="std::list", entries=9)
    holder = holder_with_native_steps(context, table, Step(3, type="duckdb::Entry"))
    assert (holder.path, holder.container_type) == (("db",), None)
    assert "duckdb::ClientContext" in holder.native_path


def test_an_object_written_in_c_keeps_its_python_types_name():
    holder = holder_with_native_steps(Step(1), Step(2, type="vector", entries=9))
    assert (holder.container_type, holder.entries) == ("duckdb.Connection", 9)
