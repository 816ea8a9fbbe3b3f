"""Each kind of finding, diagnosed from a synthetic recording."""

import numpy as np
import pytest
from support.synthetic import MIB, T, host, process, recording, shares, site

from memwhy.diagnose import diagnose
from memwhy.model.recording import Limit, Peak, Recording
from memwhy.model.sites import Frame, Site
from memwhy.record.collectors.inspector import SmapsTotals

LINE, OTHER = site(14, package="numpy"), site(3)


def findings(*processes, **options):
    return diagnose(recording(*processes, **options)).findings


def summary(*processes, **options):
    return [(each.severity, each.kind, each.memory) for each in findings(*processes, **options)]


def leaking(label="job", rate=2, **fields):
    return process(520 + rate * T, {LINE: rate * T, OTHER: 500}, label=label, **fields)


def test_a_leak_names_the_site_that_grows_not_the_one_that_is_large():
    (leak,) = findings(leaking(), limits=[Limit("user", 1000 * MIB)])
    assert (leak.severity, leak.kind, leak.memory) == ("problem", "leak", "heap")
    assert [(each.caller.line, each.package) for each in leak.sites] == [(14, "numpy")]
    assert leak.bytes_per_second == pytest.approx(2 * MIB)
    assert (leak.limit, leak.seconds_to_limit) == ("user:node", pytest.approx(180, rel=0.01))


def test_processes_with_one_cause_share_a_finding():
    ranks = [leaking(f"rank {n}", group="ranks") for n in (0, 1, 2, 5)]
    odd = process(20 + T, {OTHER: T}, label="rank 3", group="ranks")
    first, second = findings(*ranks, odd)
    assert first.summary == "ranks 0-2, 5 each gain 2 MiB/s of heap."
    assert first.bytes_per_second == pytest.approx(8 * MIB)
    assert second.processes == ("rank 3",)


def test_the_nearest_limit_counts_memory_its_own_way():
    job = leaking(virtual=3000 + 20 * T)
    limits = [Limit("user", 1000 * MIB), Limit("address-space", 5000 * MIB, process="job")]
    (leak,) = findings(job, limits=limits)
    assert (leak.limit, leak.seconds_to_limit) == ("address-space:job", pytest.approx(40, rel=0.02))


@pytest.mark.parametrize(("swap_free", "seconds"), [(0, 180), (200, 280)])
def test_a_cgroup_that_may_swap_is_killed_later(swap_free, seconds):
    used = 520 + 2 * T
    usage = {"cgroup_used": used, "cgroup_held": used, "cgroup_swap_free": swap_free}
    (leak,) = findings(leaking(), limits=[Limit("cgroup", 1000 * MIB)], usage=usage)
    assert leak.seconds_to_limit == pytest.approx(seconds, rel=0.01)


def test_time_to_the_limit_goes_by_each_hosts_own_growth():
    limit = [Limit("user", 1000 * MIB)]
    hosts = [host(leaking(name, host=name), name=name, limits=limit) for name in "ab"]
    (leak,) = diagnose(Recording(tuple(hosts))).findings
    assert leak.seconds_to_limit == pytest.approx(180, rel=0.01)


def test_slight_growth_is_a_note_until_a_limit_is_near():
    job = process(5000 + 0.4 * T, {LINE: 0.4 * T})
    assert summary(job) == [("note", "leak", "heap")]
    assert summary(job, limits=[Limit("user", 6000 * MIB)]) == [("problem", "leak", "heap")]


def test_warm_up_is_no_leak():
    filled = 300 * np.minimum(T / 20, 1)
    report = diagnose(recording(process(20 + filled, {LINE: filled})))
    assert report.verdict == "healthy"
    assert [(f.kind, f.sites[0].caller.line) for f in report.findings] == [("levelled-off", 14)]
    assert report.findings[0].ceiling_bytes == report.peak_bytes == 320 * MIB
    assert report.peak_sites[0].bytes == 300 * MIB


@pytest.mark.parametrize(
    ("levels", "ending"),
    [((20, 280, 60, 450, 450), "then stopped"), ((20, 280, 450, 450, 60), "gave it back")],
)
def test_a_dip_on_the_way_up_gives_nothing_back(levels, ending):
    held = np.interp(T, (3, 6, 8, 12, 25), levels)
    (note,) = findings(process(held, {LINE: held}))
    assert note.summary.endswith(f"{ending}.")


def test_servers_whose_largest_lines_tie_share_one_note():
    filled = np.minimum(T / 20, 1)
    servers = [
        process(20 + 200 * filled, {LINE: size * filled, OTHER: (200 - size) * filled}, label=name)
        for name, size in (("a", 99), ("b", 101))
    ]
    assert [each.processes for each in findings(*servers)] == [("a", "b")]


def test_a_shared_mapping_does_not_explain_private_growth():
    filled = 100 * np.minimum(T / 20, 1)
    job = process(20 + filled, {LINE: filled, site(9, "shared"): 3 * filled}, shared=3 * filled)
    assert [each.caller.line for each in findings(job)[0].sites] == [14]


@pytest.mark.parametrize(("pss", "held"), [(30, 90), (90, 270)])
def test_the_peaks_sites_count_a_shared_page_once(pss, held):
    def rank(n):
        detail = dict.fromkeys(SmapsTotals._fields, 0) | {"shared_pss": pss}
        return process(10, {site(9, "shared"): 90}, label=f"rank {n}", shared=90, detail=detail)

    assert diagnose(recording(*map(rank, range(3)))).peak_sites[0].bytes == pytest.approx(
        held * MIB
    )


@pytest.mark.parametrize(("share", "verdict"), [(0.35, "healthy"), (0.95, "problem")])
def test_slight_growth_is_a_leak_only_if_sites_explain_most_of_it(share, verdict):
    gained = 0.3 * T
    heap = {"blocks": 300, "objects": 0, "pymalloc": 0.01 * T, "interval": 1 / 32, "free": 0}
    job = process(320 + gained, {LINE: 300 + share * gained}, heap=heap)
    assert diagnose(recording(job)).verdict == verdict


def test_swapping_out_does_not_hide_a_leak():
    assert summary(process(500, swapped=5 * T)) == [("problem", "leak", "heap")]


def test_growth_that_passes_from_line_to_line_is_one_leak():
    stages = {site(n): 4 * (T - 6 * n).clip(0, 6) for n in range(10)}
    (leak,) = findings(process(20 + 4 * T, stages))
    assert (leak.severity, leak.kind) == ("problem", "leak")
    assert leak.bytes_per_second == pytest.approx(4 * MIB)


def test_a_leak_into_heap_that_was_freed_earlier():
    assert summary(process(500, {LINE: 2 * T})) == [("problem", "leak", "heap")]


def test_memory_that_moves_from_one_line_to_another_is_no_leak():
    assert summary(process(500, {LINE: 2 * T, OTHER: 400 - 2 * T})) == []


def test_a_forked_worker_that_replaces_what_it_inherited_is_no_leak():
    assert summary(process(500, {LINE: 2 * T}, is_fork=True)) == []


def test_growth_that_no_site_explains():
    (leak,) = findings(process(20 + 2 * T, {OTHER: 10}))
    assert (leak.severity, leak.kind, leak.sites) == ("problem", "leak", ())
    assert leak.unexplained_bytes == pytest.approx(leak.growth_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("region", "cure"),
    [("main_heap", "MALLOC_MMAP_THRESHOLD_"), ("thread_heaps", "MALLOC_ARENA_MAX")],
)
def test_fragmentation_and_its_cure(region, cure):
    detail = {"main_heap": 0, "thread_heaps": 0} | {region: 3 * T}
    (finding,) = findings(process(20 + 3 * T, {OTHER: 10}, detail=detail, heap={"free": 3 * T}))
    assert (finding.severity, finding.kind) == ("problem", "fragmentation")
    assert cure in finding.advice


def test_fragmentation_needs_evidence_of_free_heap():
    detail = {"main_heap": 3 * T, "thread_heaps": 0}
    job = process(20 + 3 * T, {OTHER: 10}, detail=detail, heap={"free": 1})
    assert summary(job) == [("problem", "leak", "heap")]


def test_pinned_python_arenas():
    job = process(20 + 3 * T, {OTHER: 10}, heap={"pymalloc": 3 * T, "objects": 5})
    assert summary(job) == [("problem", "fragmentation", "heap")]


def test_a_reserve_fills_up_to_its_ceiling():
    job = process(20 + 5 * T, {LINE: 5 * T}, reserved={LINE: 400})
    (note,) = findings(job)
    assert (note.severity, note.kind) == ("note", "filling-reserve")
    assert note.ceiling_bytes == pytest.approx(420 * MIB, rel=0.01)
    assert findings(job, limits=[Limit("user", 350 * MIB)])[0].severity == "problem"
    assert findings(job, limits=[Limit("user", 450 * MIB)])[0].severity == "note"


@pytest.mark.parametrize("kind", ["mapping", "reservation"])
def test_an_allocators_reserve_is_no_ceiling(kind):
    pool = site(7, kind, package="polars")
    job = process(20 + 5 * T, {pool: 5 * T}, reserved={pool: 1024})
    assert summary(job) == [("problem", "leak", "heap")]


def test_thread_stacks_that_pile_up_are_a_leak():
    maker = shares(T, {site(9, "thread"): 10 * T}, unit=1)
    job = process(20 + 2 * T, {}, threads=1 + 10 * T, detail={"stacks": 2 * T}, makers=maker)
    (leak,) = findings(job)
    assert (leak.severity, leak.memory, leak.sites[0].caller.line) == ("problem", "stack", 9)


def test_children_pile_up_unless_they_end():
    def children(life):
        return [
            process(10, label=f"child {n}", group="child", times=T[n : n + life], parent="job")
            for n in range(0, 295, 5)
        ]

    assert summary(process(10), *children(400)) == [("problem", "leak", "processes")]
    assert summary(process(10), *children(20)) == []


def test_segments_that_nobody_unlinks():
    job = {"segments": 4 * T, "segment_count": 2 * T, "segment_size": 4 * T, "total": 20 + 4 * T}
    assert summary(process(20, is_root=True), job=job) == [("problem", "leak", "shared")]


def test_shared_pages_leak_only_if_the_mappings_grow():
    def job(size):
        return process(20, shared=4 * T, detail={"shared_size": size, "shared_resident": 4 * T})

    assert summary(job(4 * T)) == [("problem", "leak", "shared")]
    assert summary(job(1000)) == [("note", "filling-reserve", "shared")]


def forked(copied):
    detail = {"private": copied, "inherited": 200 - copied}
    return [process(200, label=f"w{n}", group="w", is_fork=True, detail=detail) for n in range(4)]


def test_copy_on_write_is_a_problem_while_it_grows():
    (finding,) = findings(*forked(2 * T), job={"total": 200 + 8 * T})
    assert (finding.severity, finding.kind) == ("problem", "copy-on-write")
    assert finding.ceiling_bytes == 800 * MIB
    stopped = np.minimum(10 * T, 150)
    assert summary(*forked(stopped), job={"total": 200 + 4 * stopped}) == [
        ("note", "copy-on-write", "heap")
    ]


def test_pages_that_the_parent_frees_are_not_copy_on_write():
    assert summary(*forked(2 * T), job={"total": 800}) == []


def test_mapped_file_pages_are_only_a_note():
    regions = shares(T, {Site("file-region", name="/data/rows"): 5 * T})
    assert summary(process(20, file=5 * T, regions=regions)) == [("note", "file-cache", "file")]


def test_a_spike_between_readings():
    peak = Peak(30, 400 * MIB, {LINE: 300 * MIB, OTHER: 90 * MIB})
    job = process(100, {OTHER: 90}, peak_rss_bytes=400 * MIB, peaks=(peak,))
    report = diagnose(recording(job, process(50, label="other")))
    assert report.peak_bytes == 450 * MIB
    assert [(f.kind, [s.caller.line for s in f.sites]) for f in report.findings] == [
        ("spike", [14])
    ]


def test_workers_that_are_replaced_are_bounded():
    lives = [T[n : n + 100] for n in (0, 100, 200)]
    workers = [
        process(20 + 5 * (t - t[0]), label=f"w{t[0]}", group="w", times=t, has_ended=True)
        for t in lives
    ]
    assert summary(*workers) == [("note", "levelled-off", "heap")]


def test_short_lived_siblings_do_not_excuse_a_leak():
    helpers = [
        process(900, label=f"h{n}", group="w", times=T[n : n + 6], has_ended=True) for n in (0, 290)
    ]
    assert ("problem", "leak", "heap") in summary(leaking(group="w", has_ended=True), *helpers)


def test_uneven_growth_is_a_leak_only_if_the_same_stacks_gain_throughout():
    def stack(n):
        calls = ("allocate", f"pass{n}")
        return Site(
            "block", tuple(Frame(name, library="/usr/bin/cc1", address=n) for name in calls)
        )

    gained = 3 * T + 6 * np.sin(T / 3)
    in_turn = {stack(n): (gained - 6 * n).clip(0, 6) for n in range(32)}
    at_once = {stack(n): gained / 30 for n in range(30)}
    assert summary(process(20 + gained, in_turn, status=0)) == [("note", "grew", "heap")]
    assert summary(process(20 + gained, at_once, status=0)) == [("problem", "leak", "heap")]


@pytest.mark.parametrize(("rate", "severity"), [(0.07, "note"), (0.3, "problem")])
def test_steady_growth_is_extrapolated_to_100_times_its_duration(rate, severity):
    creep = process(100 + rate * T, {LINE: rate * T})
    assert summary(creep, process(900, label="other")) == [(severity, "leak", "heap")]


def test_a_step_of_a_build_that_grows_and_finishes():
    compiler = process(20 + 50 * T[:90], label="cc1plus", times=T[:90], has_ended=True, status=0)
    assert diagnose(recording(process(5, label="make"), compiler)).verdict == "healthy"


def test_a_jvm_that_fills_its_heap_is_no_leak_but_a_rising_floor_is():
    heap = Site("reservation", (Frame("os::commit_memory", library="/jdk/libjvm.so", address=1),))

    def jvm(old):
        counters = {"used": old, "old_used": old, "committed": 900, "maximum": 1000}
        return process(40 + 10 * T, {heap: 10 * T}, jvm=counters)

    assert summary(jvm(30)) == [("note", "levelled-off", "java-heap")]
    (leak,) = findings(jvm(30 + 5 * T))
    assert (leak.severity, leak.memory, leak.limit) == ("problem", "java-heap", "java-heap:job")


def short(survivors, **options):
    t = T[:15]
    job = process(20 + 40 * t, {LINE: 40 * t}, times=t, survivors=survivors, has_ended=True)
    return diagnose(recording(job, **options))


def test_a_short_run_is_inconclusive_and_shows_what_grew():
    for survivors in (None, {}, {LINE: (100 * MIB, 3)}):
        report = short(survivors)
        assert report.verdict == "inconclusive"
        assert [(f.kind, f.sites[0].caller.line) for f in report.findings] == [("grew", 14)]


def test_a_short_run_with_thousands_of_blocks_that_outlive_python():
    report = short({LINE: (100 * MIB, 10_000)})
    assert (report.verdict, report.findings[0].kind) == ("problem", "leak")


def test_bytes_per_step():
    (leak,) = findings(leaking(), job={"steps": np.floor(T * 4)})
    assert leak.bytes_per_step == pytest.approx(MIB / 2, rel=0.02)


def test_steps_that_slow_down_do_not_hide_a_leak():
    steps = np.floor(40 * T**0.4)
    job = process(20 + steps, {LINE: steps})
    assert diagnose(recording(job)).verdict == "inconclusive"
    assert diagnose(recording(job, job={"steps": steps})).verdict == "problem"


def test_a_recording_of_only_the_docker_client_is_inconclusive():
    report = diagnose(recording(process(20, command=("/usr/bin/docker", "run", "image"))))
    assert report.verdict == "inconclusive"
    assert "memwhy run" in report.blind_spots[0].advice


def test_growth_spread_over_many_stacks_of_one_line_comes_first():
    spread = {site(14, package="pydantic", function=f"f{n}"): 0.1 * T for n in range(30)}
    (leak,) = findings(process(20 + 4 * T, spread | {OTHER: T}))
    assert [each.caller.line for each in leak.sites] == [14, 3]


def test_a_sawtooths_own_line_is_not_blamed_for_the_leak_beneath_it():
    # Sparse samples catch the teeth at ever higher points, as if their floor rose.
    teeth, kept = 120 * (T % 2 / 2), 0.3 * T
    job = process(20 + teeth + kept, {OTHER: teeth + 0.4 * T, LINE: kept})
    (leak,) = findings(job)
    assert [each.caller.line for each in leak.sites] == [14]


def test_a_full_cache_whose_samples_wander_upwards_is_no_leak():
    wandering = np.minimum(13 * T, 130) + (T > 10) * (0.1 * (T - 10) + 1.5 * np.sin(7 * T))
    size = 10 + np.minimum(13 * T, 130) + 0.15 * T
    heap = {"interval": 0.5, "blocks": wandering, "pymalloc": 0.01 * T}
    assert diagnose(recording(process(size, {LINE: wandering}, heap=heap))).verdict == "healthy"
