"""A leak of a few kilobytes is named beside a full cache that turns over megabytes."""

import json
import subprocess
import sys
from functools import partial

import pytest
from support import PROGRAMS, memwhy, needs, wait_for
from support.keepers import keeper, steady_work

from memwhy.diagnose.findings.holders import describe_holders
from memwhy.holders.inquiry import Inquiry

SCRIPT = PROGRAMS / "slow_keepers.py"
# The names of the holders, in their order.
WAYS = {
    "plain": ["audit"],
    "spread": ["by_user[...]"],
    "chain": ["head"],
    "made_later": ["service.late"],
    "weak_keys": ["audit"],
    "own_keys": ["by_session.data"],
    "hand_written_limit": ["store.entries"],
    "loggers": [
        "logging.Logger.manager.loggerDict",
        "logging.Logger.manager.loggerDict[...].loggerMap",
    ],
    "elements": ["root"],
}


def holders_of(way):
    with keeper(sys.executable, SCRIPT, way) as job:
        return job.holders()


@pytest.mark.parametrize("way", WAYS)
def test_the_leak_is_named_and_the_cache_is_not(way):
    assert [each.path[0] for each in holders_of(way)] == WAYS[way]


def test_a_holder_retains_its_entries():
    [holder] = holders_of("plain")
    assert holder.retained_bytes == pytest.approx(holder.entries * 560, rel=0.1)
    assert holder.rate / holder.entries_per_second == pytest.approx(560, rel=0.1)
    assert holder.has_removals is False


def test_both_holders_of_the_same_objects_are_named_in_the_cure():
    holders, advice = describe_holders(holders_of("two_containers"), "p")
    assert {each.path[0] for each in holders} == {"audit", "index"}
    assert "keep the same objects" in advice


def test_only_values_that_refer_to_their_keys_get_that_cure():
    cures = [describe_holders(holders_of(way), "p")[1] for way in ("own_keys", "weak_keys")]
    assert ["their own keys" in each for each in cures] == [True, False]


def test_a_limit_is_inferred_only_where_it_is_clear_what_it_limits():
    [clear], [unclear] = holders_of("hand_written_limit"), holders_of("unclear_limit")
    assert (clear.capacity, clear.is_capacity_inferred, unclear.capacity) == (9000, True, None)


def test_a_number_that_guards_a_removal_is_a_limit():
    [holder] = holders_of("evicted_by_hand")
    assert (holder.capacity, holder.is_capacity_inferred) == (70_000, True)


def test_removals_show_while_a_queue_still_grows():
    assert holders_of("time_to_live")[0].has_removals


def test_a_quiet_process_is_counted_but_not_walked():
    with keeper(sys.executable, "-c", "input('\\n'); input()") as job, Inquiry(job.pid) as inquiry:
        job.process.stdout.readline()
        assert [inquiry.look(must_walk=False) for _ in range(4)] == [None] * 4
        assert inquiry.counts.is_quiet
        assert not inquiry.awaits_second_walk


def test_tuples_on_pythons_free_list_are_not_sampled():
    code = "t = [(n, n, n) for n in range(2000)]; input('\\n'); del t; input('\\n')"
    with keeper(sys.executable, "-c", code) as job, Inquiry(job.pid) as inquiry:
        job.process.stdout.readline()
        job.leak()
        look = inquiry.census()
        samples = [each for each in look.heap.sample(5000, None) if each.size_bytes == 64]
        paths = look.paths([each.address for each in samples])
    lost = (each.weight_bytes for each in samples if paths[each.address].state == "lost")
    assert sum(lost) < 200 * 64


STALE = """
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>
std::vector<void *> rows;
void *volatile latest;
int main(int count, char **) {
    puts(""), fflush(stdout), ungetc(getchar(), stdin), rows.reserve(3000);
    for (int n = 0; n < 3000; n++) rows.push_back(malloc(4000));
    for (void *row : rows) free(row);
    rows.clear();
    if (count > 1) latest = malloc(2000); // the old pointers then lead into the new blocks
    for (getchar(); getchar() != EOF; puts(""), fflush(stdout))
        for (int n = 0; n < 200; n++) latest = memset(malloc(4000), 1, 4000);
}
"""


@pytest.mark.parametrize("arguments", [(), ("shifted",)])
def test_an_empty_vector_is_not_blamed_for_blocks_at_its_old_addresses(tmp_path, arguments):
    program = tmp_path / "stale"
    subprocess.run(["c++", "-xc++", "-", "-o", program], input=STALE, text=True, check=True)
    with keeper(program, *arguments) as job:
        assert [(each.state, each.traits) for each in job.holders()] == [("unsure", ("stale",))]


def what_grew(job, *flags):
    """On a starved machine, the job may get no turn between two of the walks."""
    output = memwhy("ps", "--holders", "--for", "3s", *flags, job.pid).stdout
    return output if "head" in output else None


def test_ps_gives_what_grew_by_holder_and_by_type():
    with keeper(sys.executable, SCRIPT, "chain") as job:
        job.leak()
        with steady_work(job.process.stdin):
            text, result = (wait_for(partial(what_grew, job, *x)) for x in ([], ["--json"]))
    [found] = json.loads(result)["processes"]
    assert found["holders"][0]["path"][0] == "head"
    assert "Node" in [each["name"] for each in found["types"]]
    assert "Node" in text


def test_ps_says_first_that_it_cannot_read_a_managed_heap():
    needs("node")
    with keeper("node", "-e", "console.log(); process.stdin.resume()") as job:
        job.process.stdout.readline()
        text = memwhy("ps", "--holders", job.pid).stdout
        [found] = json.loads(memwhy("ps", "--holders", "--json", job.pid).stdout)["processes"]
    assert "is Node" in text.strip().splitlines()[0]
    assert (found["managed_heap"], found["holders"]) == ("node", [])
