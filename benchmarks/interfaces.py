"""Time each feature through the interface that users call, at a usual size and at ten times that.

Usage: interfaces.py [NAME...]. Run nothing else meanwhile. It needs chromium, gcore and node.
Exits 1 if a feature's time or memory grows faster than its input.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import sync_playwright

HERE = Path(__file__).resolve().parent
MEMWHY = str(Path(sys.executable).with_name("memwhy"))
SCALE = 10
MOST_GROWTH = 1.3 * SCALE  # the larger input misses the processor's caches more often
USUAL_PROCESSES, USUAL_ROWS = 16, 200_000
# Each row is three objects: a tuple, a str and a float.
FILL = "rows = [(str(n), n / 2) for n in range({})]"


class Cost(NamedTuple):
    seconds: float
    peak_mib: float | None = None  # of the largest process; None if that is not memwhy's


def timed(*command: object, statuses: tuple[int, ...] = (0,)) -> Cost:
    start_s = time.monotonic()
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        sys.exit(f"{command} exited with {process.returncode}")
    return Cost(time.monotonic() - start_s, usage.ru_maxrss / 1024)


def recording(scale: int) -> str:
    """A day of a job in which one process in eight leaks."""
    folder = f"recording-{scale}"
    if not os.path.exists(folder):
        timed(
            sys.executable, HERE / "long_recording.py", folder, 2, USUAL_PROCESSES * scale // 2, 1
        )
    return folder


@contextmanager
def python_with_rows(scale: int) -> Iterator[int]:
    """Yield the pid of an idle Python that keeps a list of small objects."""
    code = FILL.format(USUAL_ROWS * scale) + "; print(flush=True); open(0).read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process.pid


def in_python(call: str) -> Callable[[int], Cost]:
    return lambda n: timed(sys.executable, "-c", f"import memwhy; r = {recording(n)!r}; {call}")


def page_load(scale: int) -> Cost:
    page = Path(f"load-{scale}.html")
    timed(MEMWHY, "report", recording(scale), "--html", page)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_s = time.monotonic()
        tab.goto(page.resolve().as_uri())
        tab.evaluate("new Promise(requestAnimationFrame)")
        return Cost(time.monotonic() - start_s)


def holders(*flags: str) -> Callable[[int], Cost]:
    def measure(scale: int) -> Cost:
        with python_with_rows(scale) as pid:
            return timed(MEMWHY, "ps", "--holders", *flags, pid)

    return measure


def core_file(scale: int) -> Cost:
    with python_with_rows(scale) as pid:
        timed("gcore", pid)
    return timed(MEMWHY, "report", f"core.{pid}")


def heap_snapshot(scale: int) -> Cost:
    fill = f"rows = Array.from({{length: {USUAL_ROWS * scale // 4}}}, (_, n) => ({{id: 'n' + n}}))"
    timed("node", "-e", f"{fill}; v8.writeHeapSnapshot('{scale}.heapsnapshot')")
    return timed(MEMWHY, "report", f"{scale}.heapsnapshot")


def pasted_thread(scale: int) -> Cost:
    """Comments that each have a log of their own."""
    log = "".join(f"step {n} rss {100 + n} MB\n" for n in range(200))
    comments = (f"I see it too, on run {n}:\n\n```\n{log}```\n\n" for n in range(5 * scale))
    Path("thread.md").write_text("".join(comments))
    return timed(MEMWHY, "report", "thread.md")


def peak_holders(scale: int) -> Cost:
    """The time from a job's peak until `report` names the variable that holds its peak."""
    Path("peak.py").write_text(FILL.format(4 * USUAL_ROWS * scale) + "\nprint(flush=True)\ninput()")
    folder = f"peak-{scale}"
    command = [MEMWHY, "run", "-o", folder, "--", sys.executable, "peak.py"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL) as run:
        run.stdout.readline()
        start_s = time.monotonic()
        while b'"rows"' not in subprocess.check_output([MEMWHY, "report", "--json", folder]):
            if time.monotonic() > start_s + 120:
                sys.exit("the peak's holder was not found")
        waited_s = time.monotonic() - start_s
        run.communicate(b"\n")
    return Cost(waited_s)


def try_cures(scale: int) -> Cost:
    """Each trial runs for 12 s, beside a heap that the job fills first."""
    leak = "import time\nkept = []\nwhile not time.sleep(0.05): kept.append(b'x' * 200_000)"
    Path("leaks.py").write_text(FILL.format(USUAL_ROWS * scale) + "\n" + leak)
    command = [MEMWHY, "try", "--for", "12s", "--", sys.executable, "leaks.py"]
    return Cost(timed(*command, statuses=(0, 1)).seconds)


def pytest_plugin(scale: int) -> Cost:
    test = "import pytest\n@pytest.mark.memwhy(repeat=30)\ndef test(): sorted(rows[:20_000])"
    Path("test_rows.py").write_text(FILL.format(USUAL_ROWS * scale) + "\n" + test)
    return Cost(timed(sys.executable, "-m", "pytest", "test_rows.py").seconds)


def magic(cell: str) -> Callable[[int], Cost]:
    def measure(scale: int) -> Cost:
        lines = ["%load_ext memwhy", FILL.format(USUAL_ROWS * scale), "import time"]
        lines += ["start_s = time.monotonic()", f"get_ipython().run_cell({cell!r}).raise_error()"]
        lines += ["print('took', time.monotonic() - start_s)"]
        Path("cells.ipy").write_text("\n".join(lines))
        shown = subprocess.check_output([sys.executable, "-m", "IPython", "cells.ipy"], text=True)
        return Cost(float(re.findall(r"took (\S+)", shown)[-1]))

    return measure


FEATURES: dict[str, Callable[[int], Cost]] = {
    "report": lambda n: timed(MEMWHY, "report", recording(n)),
    "report --html": lambda n: timed(MEMWHY, "report", recording(n), "--html", f"{n}.html"),
    "page load": page_load,
    "compare": lambda n: timed(MEMWHY, "compare", recording(n), recording(n), statuses=(0, 1)),
    "check": lambda n: timed(MEMWHY, "check", recording(n), statuses=(1,)),
    "export": lambda n: timed(MEMWHY, "export", recording(n), "--format", "csv", "-o", f"{n}.csv"),
    "memwhy.open": in_python("str(memwhy.open(r))"),
    "memwhy.compare": in_python("str(memwhy.compare(r, r))"),
    "ps --holders": holders(),
    "ps --holders --for 2s": holders("--for", "2s"),
    "report CORE": core_file,
    "report HEAPSNAPSHOT": heap_snapshot,
    "report THREAD": pasted_thread,
    "peak holders": peak_holders,
    "try": try_cures,
    "pytest": pytest_plugin,
    "%memwhy": magic("%memwhy"),
    "%%memwhy": magic("%%memwhy\npass"),
}


def shown(cost: Cost) -> str:
    return f"{cost.seconds:.1f} s" + (f", {cost.peak_mib:.0f} MiB" if cost.peak_mib else "")


def main() -> int:
    if unknown := set(sys.argv[1:]) - FEATURES.keys():
        sys.exit(f"no feature {unknown.pop()}: choose from {', '.join(FEATURES)}")
    worst = 0.0
    print(f"| Feature | Usual | {SCALE} times |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or FEATURES:
            usual, large = FEATURES[name](1), FEATURES[name](SCALE)
            print(f"| `{name}` | {shown(usual)} | {shown(large)} |", flush=True)
            worst = max(worst, *(b / a for a, b in zip(usual, large, strict=True) if a and b))
    print(f"The worst grows {worst:.1f} times, against a limit of {MOST_GROWTH:g}.")
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
