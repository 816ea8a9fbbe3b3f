"""Times `report` on large pasted files, as a multiple of the time that Python's `csv` takes.

    python benchmarks/pasted_speed.py [--megabytes 3 30] [--programs 1900 19000] [LAYOUT...]

Both sides run in this process and start from the file's bytes, so starting Python and loading
numpy are left out. `read` is the readers alone, and `report` is those, the diagnosis and the text.
"""

import argparse
import csv
import gc
import io
import random
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

from memwhy.comparison.threads import relate
from memwhy.diagnose import diagnose
from memwhy.pasted import read_pasted
from memwhy.render.description import describe
from memwhy.render.terminal import plain_text

START = datetime(2026, 3, 16)
MIB = 1 << 20
PODS = 40
PS_HEADER = "USER PID %CPU %MEM VSZ RSS TTY STAT START TIME COMMAND"


def size(second: int) -> int:
    return 400 * MIB + 500 * second + random.randrange(4 * MIB)


def when(second: int) -> datetime:
    return START + timedelta(seconds=second)


def formatted(size_bytes: int) -> str:
    """As Grafana shows it, in three digits and a unit that changes."""
    mib = size_bytes / MIB
    return f"{mib:.3g} MiB" if mib < 1000 else f"{mib / 1024:.3g} GiB"


def ps_frame(second: int) -> str:
    """Return one turn of a loop over `date; ps aux`."""
    rows = (
        f"app {900 + n:7} {random.uniform(0, 99):4.1f}  2.5 9000000 {size(second) >> 10} ?   Sl   "
        f"09:00 {second // 60}:{second % 60:02} /opt/bin/program{n} --port {8000 + n}"
        for n in range(PODS)
    )
    return "\n".join([f"{when(second):%a %b %d %T UTC %Y}", PS_HEADER, *rows])


def top_frame(second: int) -> str:
    """Return one screen of `top -b`."""
    summary = (
        f"top - {when(second):%T} up 3 days,  1 user,  load average: 0.52, 0.58, 0.59\n"
        f"Tasks: {PODS} total,   1 running, {PODS - 1} sleeping,   0 stopped,   0 zombie\n"
        "%Cpu(s):  5.9 us,  2.0 sy,  0.0 ni, 92.2 id,  0.0 wa,  0.0 hi,  0.0 si,  0.0 st\n"
        "MiB Mem :  64000.0 total,  40000.0 free,  20000.0 used,   4000.0 buff/cache\n"
        "MiB Swap:      0.0 total,      0.0 free,      0.0 used.  43000.0 avail Mem\n\n"
        "    PID USER      PR  NI    VIRT    RES    SHR S  %CPU  %MEM     TIME+ COMMAND"
    )
    rows = (
        f"{900 + n:7} app       20   0 {9000000 + n} {size(second) >> 10}  12000 S "
        f"{random.uniform(0, 99):5.1f}   2.5 {second // 60:3}:{second % 60:02}.00 program{n}"
        for n in range(PODS)
    )
    return "\n".join([summary, *rows, ""])


# Each layout has a header, and a function that gives the text of one sample.
LAYOUTS: dict[str, tuple[str, Callable[[int], str]]] = {
    "seconds": ("seconds,cpu,rss_bytes", lambda i: f"{i},{random.random():.3f},{size(i)}"),
    "dates": ("time,rss_bytes", lambda i: f"{when(i)},{size(i)}"),
    "local-dates": ("time,rss_bytes", lambda i: f"{when(i):%d/%m/%Y %T},{size(i)}"),
    "ranks": ("step,rank,rss_mib", lambda i: f"{i // 8},{i % 8},{size(i // 8) / MIB:.3f}"),
    "grafana": (
        ",".join(["Time", *(f"pod-{n}" for n in range(PODS))]),
        lambda i: ",".join(
            [str(when(15 * i)), *(formatted(n * size(0)) for n in range(1, PODS + 1))]
        ),
    ),
    "log": ("", lambda i: f"{when(i)},120 INFO step={i} loss=0.25 rss={size(i) / MIB:.1f}MiB"),
    "gc-log": (
        "",
        lambda i: (
            f"[{i}.120s][info][gc] GC({i}) Pause Young (Normal) (G1 Evacuation Pause) "
            f"900M->{size(0) // MIB}M(2048M) 3.120ms"
        ),
    ),
    "ps-loop": ("", ps_frame),
    "top-loop": ("", top_frame),
}


def series(layout: str, size_bytes: float) -> bytes:
    """Return a file of about `size_bytes` in one of the `LAYOUTS`."""
    header, row = LAYOUTS[layout]
    lines, total = [header], 0
    while total < size_bytes:
        lines.append(row(len(lines)))
        total += len(lines[-1]) + 1
    return "\n".join([*lines, ""]).encode()


def thread(size_bytes: float) -> bytes:
    """Two runs, with prose and a list of packages."""
    first, second = (series("log", size_bytes / 2) for _ in range(2))
    return b"It leaks here:\n%b\nI have:\nnumpy==1.22.0\n\nAnd with the fix:\n%b" % (first, second)


def listing(programs: int) -> bytes:
    rows = (
        f"me {n + 9} 0.0 0.1 90000 {4000 + n} ? S 09:00 0:01 /opt/bin/program{n} --port {n}"
        for n in range(programs)
    )
    return "\n".join([PS_HEADER, *rows]).encode()


def parse(data: bytes) -> None:
    list(csv.reader(io.StringIO(data.decode())))


def read(data: bytes) -> None:
    read_pasted({"text": data})


def report(data: bytes) -> None:
    recording = relate(read_pasted({"text": data}))
    plain_text(describe(diagnose(recording), recording).sections())


def least_s(work: Callable[[bytes], None], data: bytes, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        gc.collect()
        started = time.process_time()
        work(data)
        times.append(time.process_time() - started)
    return min(times)


def files(arguments: argparse.Namespace) -> Iterator[tuple[str, bytes]]:
    for layout in arguments.layouts or [*LAYOUTS, "thread", "ps"]:
        if layout == "ps":
            yield from ((f"ps of {count:,}", listing(count)) for count in arguments.programs)
        elif layout == "thread":
            yield from ((layout, thread(mb * 1e6)) for mb in arguments.megabytes)
        else:
            yield from ((layout, series(layout, mb * 1e6)) for mb in arguments.megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "layouts", nargs="*", metavar="LAYOUT", help=", ".join([*LAYOUTS, "thread", "ps"])
    )
    parser.add_argument("--megabytes", nargs="+", type=float, default=[3, 30])
    parser.add_argument("--programs", nargs="+", type=int, default=[1900, 19000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    random.seed(0)
    gc.disable()  # as `memwhy report` does; it makes the plain parse quicker too
    report(series("dates", 10_000))  # loads the code
    print(f"{'file':14}{'MB':>6}{'csv s':>8}{'read s':>8}{'report s':>10}{'x csv':>7}{'s/MB':>7}")
    for name, data in files(arguments):
        plain, own, whole = (least_s(f, data, arguments.repeats) for f in (parse, read, report))
        megabytes = len(data) / 1e6
        print(
            f"{name:14}{megabytes:6.1f}{plain:8.3f}{own:8.3f}{whole:10.3f}"
            f"{whole / plain:7.1f}{whole / megabytes:7.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
