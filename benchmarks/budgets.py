"""Measure memwhy against its budgets, and at ten times the usual size. Exits 1 if one is missed.

Usage: budgets.py [SECTION...]. Run nothing else meanwhile. It takes about half an hour.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import counting
import holders

HERE = Path(__file__).resolve().parent
MEMWHY = str(Path(sys.executable).with_name("memwhy"))
RUN = [MEMWHY, "run", "-o", "recording", "--"]
MIB = 1 << 20
SETTLE_S, STEADY_S = 40, 20
SERVICE_SETTLE_S, SERVICE_STEADY_S = 300, 180
missed = []


def show(what: str, value: float, unit: str, budget: float | None = None) -> None:
    verdict = "" if budget is None else f"{'within' if value <= budget else 'OVER'} {budget:g}"
    print(f"{what:76} {value:8.3f} {unit:9} {verdict}", flush=True)
    if budget is not None and value > budget:
        missed.append(what)


def numbers(*command: str) -> list[float]:
    done = subprocess.run(command, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def ratio(ours: Callable[[], float], plain: Callable[[], float], rounds: int) -> float:
    """The two take turns, so that both meet the same drift in the machine's speed."""
    pairs = [(ours(), plain()) if n % 2 else (plain(), ours())[::-1] for n in range(rounds)]
    return statistics.median(a / b for a, b in pairs)


def ratios_in_turns(
    plain_words: list[str], our_words: list[str], count: int
) -> tuple[float, float]:
    """memwhy's, and a second plain job's. Whole runs differ by 15% on a virtual machine, so the
    jobs take short turns on one core. Turns are added up, as a stall falls in only a few."""
    stress = ["taskset", "-c", str(max(os.sched_getaffinity(0))), "./stress"]
    plain, ours = [*stress, *plain_words], [*RUN, *stress, *our_words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    jobs = [subprocess.Popen(command, bufsize=0, **pipes) for command in (plain, plain, ours)]

    def turn(job: subprocess.Popen[bytes]) -> float:
        job.stdin.write(b"\n")
        return float(job.stdout.readline().split()[0])

    for each in jobs:
        turn(each)  # it has its memory once it answers
    turns = [[turn(each) for each in jobs] for _ in range(count)]
    for each in jobs:
        each.communicate()
    plain_s, control_s, ours_s = map(sum, zip(*turns, strict=True))
    return ours_s / plain_s, control_s / plain_s


def median_ratios(plain: list[str], ours: list[str], turns: int, launches: int) -> list[float]:
    found = [ratios_in_turns(plain, ours, turns) for _ in range(launches)]
    return [statistics.median(ratios) for ratios in zip(*found, strict=True)]


def maps() -> None:
    """The plain jobs hold nothing: held memory slows the loop only when its smaps is read."""
    ours, control = median_ratios(["maps", "0", "2000"], ["maps", "4", "2000"], 125, 7)
    show("Wall time of mapping and unmapping while holding 4 GiB", ours, "x plain", 1.05)
    show("  a second plain job", control, "x plain")


def short_process() -> None:
    for mib in ("0", "8"):
        job = ["spawn", mib, "20"]
        ours, control = median_ratios(job, job, 100, 5)
        show(f"A short process that allocates and frees {mib} MiB in all", ours, "x plain", 1.1)
        show("  a second plain job", control, "x plain")


def longest_malloc() -> None:
    for blocks in (200_000, 2_000_000):
        job = ["./stress", "longest", str(blocks)]
        ours, plain = ([numbers(*run, *job)[0] * 1e3 for _ in range(3)] for run in (RUN, []))
        show(f"Longest malloc, among {blocks // 2:,} free chunks", statistics.median(ours), "ms", 2)
        show("  in a plain run", statistics.median(plain), "ms")


def shell_script() -> None:
    subprocess.run(["cc", "-shared", "-o", "empty.so", "-xc", os.devnull], check=True)
    loop = "./stress clock; for i in {1..1000}; do /bin/true; cat /dev/null; done; ./stress clock"

    def seconds(*prefix: str) -> float:
        start, end = numbers(*prefix, "bash", "-c", loop)
        return end - start

    before = set(Path("/dev/shm").glob("memwhy-*"))
    empty = ("env", f"LD_PRELOAD={Path.cwd()}/empty.so")
    value = ratio(lambda: seconds(*RUN), lambda: seconds(*empty), 11)
    show("2,000 short processes", value, "x empty", 1.15)
    show("  tables left behind", len(set(Path("/dev/shm").glob("memwhy-*")) - before), "", 0)


def start_delay() -> None:
    def delay() -> float:
        start = time.monotonic()
        return numbers(*RUN, "./stress", "clock")[0] - start

    def python() -> float:
        start = time.monotonic()
        numbers(sys.executable, "-c", "pass")
        return time.monotonic() - start

    show("Delay before the job starts", ratio(delay, python, 15), "x python", 10)


def own_processes(supervisor: int) -> list[int]:
    listing = subprocess.check_output(["ps", "-ww", "-o", "pid=,args=", "--ppid", str(supervisor)])
    return [
        supervisor,
        *(int(line.split()[0]) for line in listing.splitlines() if b"job_recorder" in line),
    ]


def cpu_seconds(pids: list[int]) -> float:
    """Their own time, and that of the helpers that they have waited for."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids]
    own_ns = sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids)
    return own_ns / 1e9 + sum(int(f[13]) + int(f[14]) for f in fields) / os.sysconf("SC_CLK_TCK")


def core_percent(pids: list[int], seconds: float) -> float:
    before_s = cpu_seconds(pids)
    time.sleep(seconds)
    return 100 * (cpu_seconds(pids) - before_s) / seconds


def recorder() -> None:
    for count, cpu_budget, memory_budget in ((16, 1, 60), (256, 3, 150)):
        job = f"for i in $(seq {count - 1}); do ./stress busy <&0 & done; wait"
        with subprocess.Popen(
            [*RUN, "bash", "-c", job], stdin=-1, stderr=subprocess.DEVNULL
        ) as run:
            time.sleep(SETTLE_S)
            pids = own_processes(run.pid)
            young = core_percent(pids, STEADY_S)
            time.sleep(60)
            older = core_percent(pids, 60)
            pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
        show(f"Recorder and supervisor, {count} processes", young, "% core", cpu_budget)
        show("  in the third minute", older, "% core", cpu_budget)
        show("  their RSS", pages * os.sysconf("SC_PAGE_SIZE") / MIB, "MiB", memory_budget)


def service() -> None:
    """The early allowances for counts are spent by the fifth minute."""
    job = [sys.executable, str(counting.SERVICE), str(SERVICE_SETTLE_S + SERVICE_STEADY_S + 5), "0"]
    alerts = ["--on-problem", "true", "--metrics", "metrics.prom"]
    with subprocess.Popen([*RUN[:-1], *alerts, "--", *job], stderr=subprocess.DEVNULL) as run:

        def ours() -> list[int]:
            tree = map(int, counting.descendants(run.pid))
            words = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1] for pid in tree}
            return [run.pid, *(pid for pid in words if words[pid] != job)]

        time.sleep(SERVICE_SETTLE_S)
        before_s = cpu_seconds(ours())
        time.sleep(SERVICE_STEADY_S)
        percent = 100 * (cpu_seconds(ours()) - before_s) / SERVICE_STEADY_S
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in ours()]
        pss_kib = sum(int(each.partition("Pss:")[2].split()[0]) for each in rollups)
    show("All of memwhy beside a quiet service, with alerts and counts", percent, "% core", 1)
    show("  their PSS", pss_kib / 1024, "MiB", 80)


def report_delay() -> None:
    """The job prints the time as its last act."""
    job = [sys.executable, str(counting.SERVICE), "60", "3000"]

    def delay() -> float:
        (ended,) = numbers(*RUN, "sh", "-c", '"$@"; exec ./stress clock', "sh", *job)
        return time.monotonic() - ended

    def import_numpy() -> float:
        start = time.monotonic()
        numbers(sys.executable, "-c", "import numpy")
        return time.monotonic() - start

    value = ratio(delay, lambda: statistics.median(import_numpy() for _ in range(5)), 3)
    show("From the end of a job of a minute to its report", value, "x numpy", 3)


def walks() -> None:
    show("A mapping job while it is walked", holders.slowdown_of_mapping_job(), "x plain", 1.2)
    show("ps --holders on 7 million objects", 1 / holders.speedup_over_guppy(), "x guppy3", 0.2)


def tracer() -> None:
    code = "import numpy, json, asyncio; data = [str(n) for n in range(2_000_000)]; "
    code += "print(open('/proc/self/status').read().partition('RssShmem:')[2].split()[0])"
    show(
        "Tracer's table in a Python process",
        numbers(*RUN, sys.executable, "-c", code)[0] / 1024,
        "MiB",
        4,
    )
    usual = {"threads": 8, "live blocks": 500_000, "distinct stacks": 1000}
    for name in (None, *usual):
        sizes = {key: size * (10 if key == name else 1) for key, size in usual.items()}
        job = ["./stress", "heap", *map(str, sizes.values())]
        rounds = 3 if name == "live blocks" else 7
        value = ratio(
            lambda job=job: numbers(*RUN, *job)[0], lambda job=job: numbers(*job)[0], rounds
        )
        show(
            "Nothing but malloc: " + ", ".join(f"{n:,} {key}" for key, n in sizes.items()),
            value,
            "x CPU",
        )
        show("  its table", numbers(*RUN, *job)[1] / 1024, "MiB")


def against_smem(imports: str) -> float:
    name = f"fleet{os.getpid()}"
    code = f"import {imports}; data = b'x' * 20_000_000; print(flush=True); sys.stdin.read()"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    fleet = [
        subprocess.Popen([sys.executable, "-c", code, name], stdin=-1, stdout=-1, env=environment)
        for _ in range(256)
    ]
    assert all(server.stdout and server.stdout.readline() for server in fleet)

    def seconds(*command: str) -> float:
        start = time.monotonic()
        subprocess.run(command, capture_output=True, check=True)
        return time.monotonic() - start

    # smem is Python too, and one build of Python can be half as fast again as another.
    smem = [sys.executable, str(shutil.which("smem")), "-P", name]
    value = ratio(lambda: seconds(MEMWHY, "ps", "--name", name), lambda: seconds(*smem), 21)
    for server in fleet:
        server.communicate()
    return value


def one_look() -> None:
    if not shutil.which("smem"):
        print("ps is not compared with smem, which is not installed")
        return
    for what, imports in (("numpy servers", "sys, numpy, http.server"), ("bare Pythons", "sys")):
        show(f"ps on 256 {what}", against_smem(imports), "x smem", 0.5)


def long_recording(hosts: int, ranks: int, days: int) -> tuple[float, float, float]:
    """Its size in MB, and the seconds and MiB that `report` takes."""
    folder = Path(f"long-{hosts}-{ranks}-{days}")
    numbers(
        sys.executable, str(HERE / "long_recording.py"), *map(str, (folder, hosts, ranks, days))
    )
    size_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    start = time.monotonic()
    report = subprocess.Popen([MEMWHY, "report", folder], stdout=subprocess.PIPE, text=True)
    assert report.stdout and "LEAK" in report.stdout.read()
    usage = os.wait4(report.pid, 0)[2]
    return size_bytes / 1e6, time.monotonic() - start, usage.ru_maxrss / 1024


def long_runs() -> None:
    day_mb, seconds, mib = long_recording(1, 16, 1)
    show("Recording of 16 processes over a day", day_mb, "MB")
    show("  report", seconds, "s", 3)
    show("  report's peak", mib, "MiB")
    days_mb, seconds, _ = long_recording(1, 16, 10)
    show("The same over ten days", days_mb / day_mb, "x a day", 2)
    show("  report", seconds, "s")
    _, seconds, mib = long_recording(16, 64, 1)
    show("report on 1,024 ranks over a day", seconds, "s", 10)
    show("  its peak", mib, "MiB", 2048)


def main() -> int:
    sections = [maps, short_process, longest_malloc, shell_script, start_delay, recorder, tracer]
    sections += [service, report_delay, walks, one_look, long_runs]
    by_name = {section.__name__: section for section in sections}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"no section {unknown.pop()}: choose from {', '.join(by_name)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        subprocess.run(["cc", "-O2", "-pthread", HERE / "stress.c", "-o", "stress"], check=True)
        for name in sys.argv[1:] or by_name:
            by_name[name]()
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
