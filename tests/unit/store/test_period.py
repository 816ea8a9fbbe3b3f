"""--since and --until, on a simulated run that leaks for an hour and is then level for one."""

import argparse
import time
from datetime import datetime

import pytest

from memwhy.cli import period
from memwhy.diagnose import diagnose
from memwhy.errors import MemwhyError
from memwhy.store import layout, records
from memwhy.store.reader import read_recording
from memwhy.store.writer import Writer

MIB = 1 << 20
STARTED = datetime.fromisoformat("2025-03-01T23:00:00+01:00").timestamp()
KILLED = 9


@pytest.fixture(autouse=True)
def in_paris(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    recording = str(tmp_path_factory.mktemp("period"))
    start = records.StartRecord(
        host="node", boot_id="b", wall_s=STARTED, command=["job"], trace=False
    )
    writer = Writer(layout.create_recorder_folder(recording, None), start, lambda _: None)
    writer.declare("memory", ["anonymous", "file", "shared", "swapped", "virtual", "threads"])
    writer.declare("job", ["total"])
    writer.fact(records.ProcessRecord(key=1, pid=7, start_ticks=5, start_ms=0, command=["job"]))
    writer.fact(records.ProcessRecord(key=2, pid=8, start_ticks=6, start_ms=0, command=["helper"]))
    writer.fact(records.EndedRecord(key=2, time_ms=1_800_000, status=KILLED, peak_rss_bytes=MIB))
    for time_s in range(0, 7201, 4):
        size = (100 + min(time_s, 3600) // 4 + 5000 * (time_s == 2000)) * MIB
        writer.reading(1, "memory", time_s * 1000, [size, 0, 0, 0, 0, 1])
        writer.reading(0, "job", time_s * 1000, [size])
        writer.flush(time_s * 1000)
    writer.fact(records.PeakRecord(key=1, time_ms=7_200_000, rss_bytes=5600 * MIB))
    writer.fact(records.EndedRecord(key=1, time_ms=7_200_000, status=0, peak_rss_bytes=5600 * MIB))
    writer.close(records.FinishRecord(time_ms=7_200_000, status=0))
    return read_recording([recording])


def part(whole, *flags):
    parser = argparse.ArgumentParser()
    period.add_arguments(parser)
    return period.apply(whole, parser.parse_args(flags))


@pytest.mark.parametrize(
    "typed",
    [
        *("30m", "1800s", "0.5h", "0h30m", "30 minutes ago", "-30min", " 30M "),
        *("00:30", "0:30", "00:30:00", "23:30 UTC", "2025-03-02 00:30", "2025-03-01T23:30:00Z"),
        f"@{STARTED + 5400:.0f}",
    ],
)
def test_a_time_can_be_typed_in_many_ways(whole, typed):
    found = part(whole, f"--since={typed}")
    assert (found.period.since_s, found.duration_s) == (5400, 1800)
    assert found.started_wall_s == STARTED + 5400


@pytest.mark.parametrize("typed", ["", "10", "10x", "1h30", "25:00", "2025-13-01", "@1e99", "@nan"])
def test_an_invalid_time_is_refused(typed):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a time"):
        period.moment(typed)


def test_times_of_day_go_across_midnight(whole):
    found = part(whole, "--since", "23:30", "--until", "00:15").period
    assert (found.since_s, found.until_s) == (1800, 4500)


def test_a_period_that_holds_the_whole_run_is_the_whole_run(whole):
    assert part(whole, "--since", "22:00", "--until", "03:00") is whole
    assert part(whole, "--since", "3d") is whole


@pytest.mark.parametrize("flags", [("--since", "03:00"), ("--until", "22:00"), ("--until", "3h")])
def test_a_period_outside_the_run_says_what_was_recorded(whole, flags):
    with pytest.raises(MemwhyError, match="from 2025-03-01 23:00:00"):
        part(whole, *flags)


def test_a_period_that_runs_backwards_is_refused(whole):
    with pytest.raises(MemwhyError, match="earlier than --until"):
        part(whole, "--since", "10m", "--until", "20m")


def test_since_leaves_out_the_earlier_leak(whole):
    report = diagnose(part(whole, "--since", "50m"))
    assert report.verdict == "healthy"
    assert report.peak_bytes == 1000 * MIB
    assert [process.pid for process in report.processes] == [7]
    assert "Only 50 min of the run's 2 h" in report.blind_spots[0].summary


def test_until_leaves_out_the_later_plateau(whole):
    found = part(whole, "--until", "23:25")
    assert not any(process.has_ended for process in found.processes.values())
    report = diagnose(found)
    assert report.verdict == "problem"
    assert report.peak_bytes == pytest.approx(475 * MIB, rel=0.03)
    assert report.findings[0].bytes_per_second == pytest.approx(MIB / 4, rel=0.02)
