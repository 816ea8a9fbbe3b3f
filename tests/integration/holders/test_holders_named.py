"""Each way of keeping memory gets its own name, in processes that memwhy did not start."""

import subprocess
import sys

import pytest
from support import PROGRAMS
from support.keepers import ENTRIES, PYTHON_LEAKS, SCRIPT, check_python_leak, keeper

from memwhy.diagnose.findings.holders import describe_holders
from memwhy.holders.contents import contents_of
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.paths import name_of

CURES = {
    "cached_method": "cached_property",
    "bounded_deque": "has a limit",
    "backlog": "maxsize",
    "tasks": "Cancel",
    "loggers": "getLogger",
    "tracebacks": "clear_frames",
    "exit_callbacks": "atexit.unregister",
    "default_argument": "Default to `None`",
    "missed_decref": "never released",
    "cycle": "gc.enable()",
    "executor": "faster than the pool runs them",
    "process_queue": "Give it a `maxsize`",
}
NATIVE_LEAKS = {
    "map": ("kept", "app::by_id", "std::map or set", ENTRIES),
    "thread": ("kept", "app::by_id", "std::map or set", ENTRIES),
    "list": ("kept", "app::log", "std::list", ENTRIES),
    "vector": ("kept", "app::all", "std::vector", None),
    "deque": ("kept", "app::backlog", "std::deque", None),
    "member": ("kept", "app::server", "std::unordered_map or set", ENTRIES),
    "local": ("kept", "a local variable of the main thread", "std::map or set", ENTRIES),
    "lost": ("lost", "Session", None, None),
    "cycle": ("cycle", "std::shared_ptr<Session>", None, None),
}


def summary(held):
    return held.state, held.path[0], held.container_type, held.entries


# tests/systems has all of them, on every Python.
@pytest.mark.parametrize(
    "leak", sorted({*CURES, "global_dict", "frame_local", "chain", "closure", "events", "modules"})
)
def test_a_python_leak_gets_its_path_and_its_cure(leak):
    first = check_python_leak(sys.executable, leak)
    assert (
        CURES.get(leak, f"`{PYTHON_LEAKS[leak][1].split(' > ')[0]}`")
        in describe_holders([first], "p")[1]
    )


TWINS = """
import collections, sys
recent, history = collections.deque(maxlen=5000), []
for _ in sys.stdin:
    for size in range(200):
        recent.append(bytes(20_000 + size) + b"x")
        history.append(recent[-1])
    print(flush=True)
"""


def test_objects_in_a_bounded_and_an_unbounded_container_belong_to_the_second():
    with keeper(sys.executable, "-c", TWINS) as job:
        assert [each.path[0] for each in job.holders()] == ["history", "recent"]


def test_a_bounded_container_whose_entries_have_an_unseen_reference_is_marked():
    code = TWINS.replace("history.append(", "ctypes.pythonapi.Py_IncRef(ctypes.py_object(")
    with keeper(sys.executable, "-c", "import ctypes" + code.replace("[-1])", "[-1]))")) as job:
        first = job.holders()[0]
    assert (first.path[0], "shared" in first.traits) == ("recent", True)


def test_a_view_is_told_from_a_copy():
    with keeper(sys.executable, SCRIPT, "array_views") as job:
        [first, *_], advice = describe_holders(job.holders(), "p")
    assert first.path == ("views", "item", "ndarray", ".base", "ndarray")
    assert (first.entries, first.package) == (ENTRIES, None)
    assert "`.copy()`" in advice


def test_a_native_leak_gets_its_symbol_and_its_container(tmp_path):
    program = tmp_path / "keepers"
    subprocess.run(["c++", "-pthread", "-o", program, PROGRAMS / "keepers.cc"], check=True)
    found = {}
    for way in NATIVE_LEAKS:
        with keeper(program, way) as job:
            found[way] = summary(job.holders()[0])
    assert found == NATIVE_LEAKS


def test_a_large_numpy_array_is_placed_though_madvise_splits_its_mapping():
    code = "import numpy; kept = [numpy.ones(10**6) for _ in range(9)]; input('\\n')"
    with keeper(sys.executable, "-c", code) as job:
        job.process.stdout.readline()
        first = contents_of(job.pid).holders[0]
    assert (first.path[0], first.retained_bytes) == ("kept", pytest.approx(72e6, rel=0.05))


CHAIN = """
#include <stdio.h>
#include <stdlib.h>
void **head;
int main(void) {
    while (getchar() != EOF) {
        for (int n = 0; n < 2000; n++) {
            void **link = calloc(1, 1000);
            *link = head, head = link;
        }
        puts(""), fflush(stdout);
    }
}
"""


def roots_after_a_change(source, folder):
    """Of some small blocks, when the program does a round of work between census and traversal."""
    program = folder / "program"
    subprocess.run(["cc", "-xc", "-", "-o", program], input=source, text=True, check=True)
    with keeper(program) as job, Inquiry(job.pid) as inquiry:
        job.leak()
        look = inquiry.census()
        samples = [each.address for each in look.heap.sample(20, None) if each.size_bytes < 1100]
        job.leak()
        return {(path.state, name_of(path.steps[:1])) for path in look.paths(samples).values()}


def test_a_chain_is_not_lost_when_its_newest_links_lie_beyond_the_census(tmp_path):
    assert roots_after_a_change(CHAIN, tmp_path) == {("kept", "head")}


MOVED = r"""
#include <stdio.h>
#include <stdlib.h>
struct { void **rows; } *table;
int main(void) {
    table = calloc(1, 8), table->rows = malloc(1 << 20);
    for (int n = 0; n < 2000; n++) table->rows[n] = calloc(1, 1000);
    for (size_t size = 1 << 20; getchar() != EOF; puts(""), fflush(stdout))
        table->rows = realloc(table->rows, size *= 16);
}
"""


def test_entries_are_not_lost_when_their_array_moves_to_a_new_mapping(tmp_path):
    assert roots_after_a_change(MOVED, tmp_path) == {("kept", "table")}


def test_what_gains_parts_is_not_called_lost():
    with keeper(sys.executable, SCRIPT, "disguised") as job:
        assert {each.state for each in job.holders()} <= {"unsure"}
