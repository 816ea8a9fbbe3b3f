"""Each way of keeping memory gets its own name, in processes that memwhy did not start."""

import subprocess
import sys

import pytest
from support import PROGRAMS
from support.keepers import ENTRIES, PYTHON_LEAKS, SCRIPT, check_python_leak, keeper

from memwhy.diagnose.findings.holders import describe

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
@pytest.mark.parametrize("leak", sorted({*CURES, "global_dict", "frame_local", "chain", "closure"}))
def test_a_python_leak_gets_its_path_and_its_cure(leak):
    first = check_python_leak(sys.executable, leak)
    assert (
        CURES.get(leak, f"`{PYTHON_LEAKS[leak][1].split(' > ')[0]}`") in describe([first], "p")[1]
    )


def test_a_view_is_told_from_a_copy():
    with keeper(sys.executable, SCRIPT, "array_views") as job:
        [first, *_], advice = describe(job.holders(), "p")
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
