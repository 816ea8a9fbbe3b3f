"""The peak by variable: each `del` that is advised is applied, and must do what was promised."""

import ast
import mmap
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB, PROGRAMS, wait_for_process
from support.runs import snapshot_bytes

from memwhy.diagnose.accounting.positions import readings_of

pytestmark = pytest.mark.unreported

ADVISED = {
    "after_a_loop": ["chunks"],
    "at_top_level": ["text"],
    "beside_what_is_needed": ["spent"],
    "earlier_peak_remains": ["raw"],
    "in_a_caller": ["samples"],
    "in_a_method": ["parts"],
    "in_function": ["raw"],
    "inside_a_loop": ["raw"],
    "small_objects": ["lines"],
    "two_variables": ["left", "right"],
}
# Runs a job, and prints its peak in KiB after its own output.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, sys.argv[1]], stdin=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def plain_run(job):
    *output, peak = subprocess.check_output([sys.executable, "-c", MEASURE, job]).splitlines()
    return output, int(peak) << 10


def with_deletions(source, deletions):
    """Each `del` goes after its line, as deep as the statement that ends there."""
    lines = source.splitlines()
    statements = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.stmt)]
    for each in sorted(deletions, key=lambda each: -each["after_line"]):
        ended = [x.col_offset for x in statements if x.end_lineno == each["after_line"]]
        depth = min(ended) if each["is_after_block"] else max(ended)
        lines.insert(each["after_line"], " " * depth + f"del {each['name']}")
    return "\n".join(lines) + "\n"


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "S"


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.fixture
def seen_at_peak(record_until):
    """Runs a job that waits for its input at its peak, until a snapshot has seen all of that."""

    def run(job, peak_bytes):
        def is_seen(process):
            is_waiting = is_asleep(process.pid)
            least_bytes = max(0.9 * peak_bytes, 0.985 * resident_bytes(process.pid))
            return is_waiting and snapshot_bytes(process) > least_bytes

        return record_until(is_seen, sys.executable, job)

    return run


@pytest.mark.parametrize("name", ADVISED)
def test_an_advised_del_keeps_the_output_and_gives_the_promised_peak(name, seen_at_peak, tmp_path):
    job = tmp_path / "job.py"
    shutil.copy(PROGRAMS / "deletions" / f"{name}.py", job)
    output, peak_bytes = plain_run(job)
    deletions = seen_at_peak(job, peak_bytes).report["deletions"]
    assert [each["name"] for each in deletions] == ADVISED[name]
    job.write_text(with_deletions(job.read_text(), deletions))
    new_output, new_peak_bytes = plain_run(job)
    assert new_output == output
    assert new_peak_bytes == pytest.approx(deletions[-1]["peak_bytes"], rel=0.1)
    assert new_peak_bytes < 0.9 * peak_bytes


def test_the_text_gives_the_variables_their_lines_and_the_advice(seen_at_peak):
    run = seen_at_peak(PROGRAMS / "deletions" / "in_function.py", 240 * MIB)
    sizes = {each["path"][0]: each["bytes"] / MIB for each in run.report["peak_holders"]}
    assert sizes == {
        "wide in main()": pytest.approx(120, abs=2),
        "raw in main()": pytest.approx(96, abs=2),
        "means in main()": pytest.approx(12, abs=2),
    }
    text = " ".join(run.text.split())
    assert "in main() at in_function.py:9" in text
    assert "raw made at line 7, last used at line 8 96 MiB" in text
    assert "`del raw` after line 8 would lower the peak to" in text


def test_a_file_that_was_edited_while_it_ran_gets_no_advice(seen_at_peak, script, tmp_path):
    script(
        """
        import os, sys
        os.utime(__file__)
        text = b"x" * (90 << 20)
        table = b"y" * (90 << 20)
        sys.stdin.read()
        """
    )
    report = seen_at_peak(tmp_path / "job.py", 180 * MIB).report
    assert {each["path"][0] for each in report["peak_holders"]} == {"text", "table"}
    assert report["deletions"] == []


def test_a_peak_that_was_too_brief_to_look_at_says_so(record, script):
    run = record(*script('import time\nsize = 100 << 20\nb"x" * size\ntime.sleep(2)'))
    assert run.report["peak_holders"] == []
    assert "too brief to look at" in " ".join(run.text.split())


def test_stages_are_the_statements_of_main_with_what_each_left(start, finish, script, tmp_path):
    job = script(
        """
        import sys
        def load():
            data = b"x" * (90 << 20)
            input()
            return data
        def train():
            scratch = b"y" * (60 << 20)
            input()
        def main():
            data = load()
            train()
            input()
        main()
        """
    )
    supervisor = start(*job)
    for line in (4, 8, 12):
        wait_for_process(
            tmp_path / "recording",
            lambda process, line=line: (
                sum(each.site.caller.line == line for each in readings_of(process)) > 5
            ),
        )
        print(file=supervisor.stdin, flush=True)
    stages = {each["name"]: each for each in finish(supervisor).report["stages"]}
    assert [stages[name]["caller"]["line"] for name in ("load", "train")] == [10, 11]
    assert stages["load"]["left_bytes"] == pytest.approx(90 * MIB, rel=0.05)
    assert stages["train"]["left_bytes"] < 5 * MIB
    assert stages["train"]["peak_bytes"] == pytest.approx(160 * MIB, rel=0.05)


def test_a_pools_memory_goes_to_the_line_that_waits(seen_at_peak, script, tmp_path):
    script(
        """
        import functools, sys
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            made = pool.submit(functools.partial(bytes.center, b"x", 120 << 20))
            pool.submit(sys.stdin.read).result()
        """
    )
    first = seen_at_peak(tmp_path / "job.py", 120 * MIB).report["peak_sites"][0]
    assert (first["caller"]["line"] in (4, 5), round(first["bytes"] / MIB)) == (True, 120)


def test_a_job_that_is_killed_has_the_variables_of_its_last_look(start, finish, script, tmp_path):
    supervisor = start(*script('table = b"x" * (120 << 20)\ninput()'))
    process = wait_for_process(
        tmp_path / "recording", lambda process: snapshot_bytes(process) > 120 * MIB
    )
    os.kill(process.pid, signal.SIGKILL)
    run = finish(supervisor)
    assert run.report["peak_holders"][0]["path"] == ["table"]
    assert "Alive then" in run.text
