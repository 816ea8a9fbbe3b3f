"""A job's data reaches no recording, be it as a name or as the text of a line."""

import sys

import pytest
from support import wait_for_process
from support.keepers import MADE_NAMES, check_made_names, keeper

from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.python.stacks import Position, Positions

pytestmark = pytest.mark.unreported


@pytest.mark.parametrize("way", MADE_NAMES)
def test_a_name_that_was_made_from_data_is_in_no_path(way):
    check_made_names(sys.executable, way)


def stacks_of(run):
    return [frame for site in run.waiting.sites.sites for frame in site.stack]


def test_a_class_that_was_named_from_data_is_traced_as_its_base(hold, script):
    job = script("""
        import sys
        class Record:
            __slots__ = ("a", "b", "c", "d")
        Made = type("T_" + "hsifdrows"[::-1], (Record,), {"__slots__": ()})
        kept = [Made() for _ in range(600_000)]
        sys.stdin.read()
    """)
    run = hold(*job, least_bytes=30e6)
    assert "swordfish" not in repr(run.waiting.sites.sites)
    assert "Record" in {site.name for site in run.waiting.sites.sites}


def test_a_templates_text_is_not_taken_for_source(hold, script, tmp_path):
    (tmp_path / "page.j2").write_text("{{ rows }}\nlogin swordfish\n")
    job = script("""
        import sys
        exec(compile("def root():\\n    return b'x' * int(4e7)", "page.j2", "exec"))
        kept = root()
        sys.stdin.read()
    """)
    sources = {
        (each.file or "")[-6:]: each.source for each in stacks_of(hold(*job, least_bytes=30e6))
    }
    assert (sources["age.j2"], sources["job.py"]) == (None, "kept = root()")


def test_a_file_that_changed_after_it_was_loaded_gives_no_line(start, finish, script, tmp_path):
    job = script("""
        import sys
        input("ready\\n")
        kept = b"x" * int(4e7)
        sys.stdin.read()
    """)
    supervisor = start(*job)
    supervisor.stdout.readline()
    wait_for_process(tmp_path / "recording", lambda each: len(each.memory) > 3)
    (tmp_path / "job.py").write_text("\n\nanother_line()\n")
    supervisor.stdin.write("\n")
    supervisor.stdin.flush()
    wait_for_process(
        tmp_path / "recording", lambda each: len(each.sites) and each.sites.low[-1].sum() > 30e6
    )
    run = finish(supervisor)
    caller = run.report["peak_sites"][0]["caller"]
    assert (caller["line"], "another_line" in str(run.report)) == (3, False)
    assert "job.py" in run.blind_spots


def test_freed_code_gives_no_position():
    """The string that was its file's name may be the job's data by now."""
    source = """if True:
        codes = [compile("1", f"made{n}.py", "eval") for n in range(3)]
        addresses = [*map(id, codes)]
        del codes[1]
        print(*addresses, flush=True)
        input()
    """
    with keeper(sys.executable, "-c", source) as job:
        addresses = [*map(int, job.process.stdout.readline().split())]
        with Inquiry(job.pid) as inquiry:
            positions = Positions(inquiry.python_roots().objects)
            intact = [
                positions.is_intact(code, Position(f"made{n}.py", "<module>", 1, 1))
                for n, code in enumerate(addresses)
            ]
    assert intact == [True, False, True]
