#!/usr/bin/env python3
"""Measure how much CPU time `--heap-prof` and `--jfr` add to a fixed-work job.

The method is that of measure.py: the variants of a round run at once on one core. It fails if
`--heap-prof` adds more than its limit to a run under memwhy without it.
"""

import argparse
import os
import runpy
import statistics
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEASURE = runpy.run_path(str(HERE / "measure.py"))
JOBS = {
    "heap-prof": ["node", str(HERE / "requests.js")],
    "jfr": ["java", "-XX:+UseG1GC", "-Xmx512m", str(HERE / "Requests.java")],
}
HEAP_PROF_LIMIT = 1.03


def ratios(flag: str, memwhy: str, rounds: int) -> dict[str, float]:
    """Each variant's median, over the plain job's."""
    commands = MEASURE["variants"](JOBS[flag], memwhy, [])
    commands[f"--{flag}"] = [*commands["memwhy"][:2], f"--{flag}", *commands["memwhy"][2:]]
    core = max(os.sched_getaffinity(0))
    results = [MEASURE["one_round"](commands, core) for _ in range(rounds)]
    return {
        name: statistics.median(each[name][0] / each["plain"][0] for each in results)
        for name in commands
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flags", nargs="*", default=list(JOBS), help="heap-prof, jfr, or both")
    parser.add_argument("--memwhy", default=str(Path(sys.executable).with_name("memwhy")))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    is_over = False
    for flag in args.flags:
        found = ratios(flag, args.memwhy, args.rounds)
        print(JOBS[flag][0], *(f"{name} {ratio:.3f}" for name, ratio in found.items()), sep="  ")
        is_over |= found.get("--heap-prof", 0) > HEAP_PROF_LIMIT * found["memwhy"]
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
