"""Judge kept recordings again, and grade each report against its case's known truth.

    replay.py corpus               # the compact set that CI runs
    replay.py DIR                  # what `accuracy.py --keep DIR` left
    replay.py --add DIR/CASE.RUN   # put a recording into the compact set

It takes seconds, so a change to the diagnosis can be tried on every case at once. A change to the
recorder needs `accuracy.py`. A recording named `soak.SERVICE` is graded by corpus/soak.json.
"""

import argparse
import json
import runpy
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from memwhy.diagnose import diagnose
from memwhy.holder import CENSUS_GAUGE
from memwhy.model.recording import Process, Recording
from memwhy.model.series import Readings
from memwhy.render.description import describe
from memwhy.render.json import render_json
from memwhy.render.terminal import plain_text
from memwhy.sources import load

HERE = Path(__file__).resolve().parent
CORPUS = HERE / "corpus"
ACCURACY = runpy.run_path(str(HERE / "accuracy.py"))


def recordings_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if (each / "recording").is_dir())


def expectation(kept: Path) -> dict | None:
    """None if no case of the project has that name."""
    case, _, run = kept.name.partition(".")
    if case == "soak":
        return json.loads((CORPUS / "soak.json").read_text())[run]
    try:
        return ACCURACY["load_runs"](f"{HERE / 'cases' / case}:{run}")[0].expect
    except (FileNotFoundError, KeyError):
        return None


def faults(kept: Path) -> list[str]:
    recording = load([str(kept / "recording")])
    report = diagnose(recording)
    text = " ".join(plain_text(describe(report, recording).sections(has_closing=False)).split())
    as_json = json.loads(render_json(report)) | {"text": text}
    return list(ACCURACY["faults"](expectation(kept), as_json))


def _leaking(readings: Readings, column: str, rate: float, start_s: float) -> Readings:
    leaked = np.outer(
        rate * (readings.start_s - start_s).clip(0), np.array(readings.names) == column
    )
    return replace(readings, low=readings.low + leaked, high=readings.high + leaked)


def _with_leak(recording: Recording, process: Process, rate: float) -> Recording:
    leaky = replace(
        process,
        memory=_leaking(process.memory, "anonymous", rate, process.start_s),
        peak_rss_bytes=process.peak_rss_bytes + round(rate * (process.end_s - process.start_s)),
    )
    hosts = (
        replace(
            host,
            processes=tuple(leaky if each is process else each for each in host.processes),
            job=_leaking(host.job, "total", rate * (host.name == process.host), process.start_s),
        )
        for host in recording.hosts
    )
    return replace(recording, hosts=tuple(hosts))


def _without_censuses(recording: Recording) -> Recording:
    """A leak that is added to sizes alone is in no census, so the floor must rest on sizes too."""

    def uncounted(process: Process) -> Process:
        return replace(
            process, gauges={k: v for k, v in process.gauges.items() if k != CENSUS_GAUGE}
        )

    hosts = (
        replace(each, processes=(*map(uncounted, each.processes),)) for each in recording.hosts
    )
    return replace(recording, hosts=tuple(hosts))


def planted_verdicts(kept: Path) -> Iterator[str]:
    """If healthy, its verdict once its busiest long-lived process leaks at twice the floor."""
    recording = _without_censuses(load([str(kept / "recording")]))
    lasting = [
        process
        for process in recording.processes.values()
        if process.end_s - process.start_s > recording.duration_s / 2
    ]
    if lasting and (floor := diagnose(recording).detection_floor_bytes_per_second):
        busiest = max(lasting, key=lambda process: process.memory.cpu_ms.peak)
        yield diagnose(_with_leak(recording, busiest, 2 * floor)).verdict


def add(kept: Path) -> None:
    copy_neutral = runpy.run_path(str(HERE.parent / "tests/recordings/keep.py"))["copy_neutral"]
    shutil.rmtree(CORPUS / kept.name, ignore_errors=True)
    copy_neutral(str(kept / "recording"), CORPUS / kept.name / "recording")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--add", action="store_true", help="copy these into the compact set")
    args = parser.parse_args()
    if args.add:
        for kept in args.folders:
            add(kept)
        return 0
    found = (kept for folder in args.folders for kept in recordings_in(folder))
    graded = {kept: faults(kept) for kept in found if expectation(kept) is not None}
    planted = {kept: verdict for kept in graded for verdict in planted_verdicts(kept)}
    missed = [kept.name for kept, verdict in planted.items() if verdict == "healthy"]
    for kept, wrong in graded.items():
        if wrong:
            print(f"FAIL {kept.name}: {'; '.join(wrong)}")
    print(f"{sum(not wrong for wrong in graded.values())} of {len(graded)} recordings right")
    shown = len(planted) - len(missed)
    print(f"{shown} of {len(planted)} leaks at twice the floor showed", *missed, sep="  ")
    return 1 if any(graded.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
