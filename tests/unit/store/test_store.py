"""Writing, ageing and reading a recording's files, with the real writer and a simulated clock."""

import contextlib
import os
import random
import resource
import shutil
import time
import zlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memwhy.diagnose import diagnose
from memwhy.errors import MemwhyError
from memwhy.store import blocks, coverage, layout, recorder_files, records, runs
from memwhy.store.ageing import compaction, room
from memwhy.store.reader import read_recording
from memwhy.store.writer import Writer
from memwhy.units import DAY_S

MIB = 1 << 20
COLUMNS = ["anonymous", "file", "shared", "swapped", "virtual", "threads"]
SPIKE_AT_S = 1000


def write(
    recording,
    seconds,
    *,
    host="node",
    boot_id="b1",
    finish=True,
    step_s=0.5,
    wall_s=0,
    max_bytes=None,
    each_step=None,
):
    folder = layout.create_recorder_folder(str(recording), "one")
    start = records.StartRecord(host=host, boot_id=boot_id, wall_s=wall_s, command=["job"])
    writer = Writer(
        folder, start, lambda id_: records.SiteRecord(id=id_, kind="block", python=[1]), max_bytes
    )
    writer.declare("memory", COLUMNS)
    writer.declare("job", ["total"])
    writer.fact(records.ProcessRecord(key=1, pid=7, start_ticks=5, start_ms=0, command=["job"]))
    writer.fact(records.FrameRecord(id=1, file="job.py", function="f", line=14, origin="user"))
    for time_s in np.arange(0, seconds, step_s).tolist():
        now_ms, size = int(time_s * 1000), int(time_s * MIB)
        spike = 10**12 * (time_s == SPIKE_AT_S)
        writer.reading(1, "memory", now_ms, [size + spike, 0, 0, 0, 0, 1])
        writer.reading(0, "job", now_ms, [size])
        writer.shares(1, "sites", now_ms, {1: (size, size)})
        writer.flush(now_ms)
        writer.make_room(now_ms)
        if each_step:
            each_step(writer, now_ms)
    if finish:
        writer.close(records.FinishRecord(time_ms=int(seconds * 1000), status=0))
    return next(recording.glob(f"*/{folder.rpartition('/')[2]}"))


def only_process(recording):
    (process,) = read_recording([str(recording)]).processes.values()
    return process


def test_the_last_hour_is_whole_and_older_spans_keep_their_extremes(tmp_path):
    folder = write(tmp_path, 6000, step_s=2)
    series = only_process(tmp_path).private
    assert series.peak == 10**12 + SPIKE_AT_S * MIB
    assert np.array_equal(series.low, (series.start_s * MIB).astype(int))
    assert np.array_equal(series.between(2400, 6000).start_s, np.arange(2400, 6000, 2))
    assert len(series.between(0, 2300)) < 200
    assert len(list(folder.glob("tail-*"))) <= 62


def test_a_quick_read_covers_the_whole_run_with_only_its_last_minutes_in_full(tmp_path):
    write(tmp_path, 3000, step_s=2)
    (process,) = read_recording([str(tmp_path)], detail_bytes=0).processes.values()
    series = process.private
    assert len(series) < 300
    assert series.peak == 10**12 + SPIKE_AT_S * MIB
    assert set(series.start_s[1:] - series.end_s[:-1]) == {2}
    assert len(series.between(2940, 3000)) == 30


def test_a_quick_read_drops_old_processes_that_exited_cleanly(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_files, "QUICK_ENDS", 3)

    def each_step(writer, now_ms):
        key = 2 + now_ms // 1000
        writer.fact(records.ProcessRecord(key=key, pid=key, start_ticks=1, start_ms=now_ms))
        writer.fact(records.EndedRecord(key=key, time_ms=now_ms + 500, status=9 * (key == 3)))

    write(tmp_path, 20, step_s=1, each_step=each_step)
    quick = read_recording([str(tmp_path)], detail_bytes=0)
    assert [process.pid for process in quick.processes.values()] == [7, 3, 19, 20, 21]
    assert len(read_recording([str(tmp_path)]).processes) == 21


def test_older_spans_are_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "LEAST_GROWTH_BYTES", 50_000)
    write(tmp_path, 5 * DAY_S, step_s=100)
    process = only_process(tmp_path)
    series = process.private
    lengths_s, ago_s = series.end_s - series.start_s, 5 * DAY_S - series.end_s
    assert (lengths_s <= ago_s / 96).all()
    assert len(series.between(DAY_S, 3 * DAY_S)) < 2 * DAY_S / 100 / 4
    assert series.peak == 10**12 + SPIKE_AT_S * MIB
    assert set(series.start_s[1:] - series.end_s[:-1]) == {100}
    held = process.sites.series([0])
    assert held.low == pytest.approx(held.start_s * MIB, rel=1e-6)
    assert held.high == pytest.approx(held.end_s * MIB, rel=1e-6)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("slice_s", [0, 1])
def test_a_capped_run_stays_small_and_whole_at_every_moment(tmp_path, monkeypatch, slice_s):
    """With no time for a slice, the log is appended to all the while that it is being copied."""
    monkeypatch.setattr(room, "SLICE_S", slice_s)
    cap_bytes, steps = 100_000, 1500

    def each_step(writer, now_ms):
        if now_ms % 100_000 == 0:
            writer.fact(
                records.NoteRecord(topic="holders", key=1, time_ms=now_ms, body={"n": now_ms})
            )
        for _ in range(16):
            writer.make_room(now_ms)
        assert size_of(tmp_path) <= cap_bytes
        if now_ms % 500_000 == 0 and now_ms:  # as a kill would leave it
            series = only_process(tmp_path).private
            assert (series.start_s[0], series.end_s[-1]) == (0, now_ms / 1000)
            assert set(series.start_s[1:] - series.end_s[:-1]) == {2}

    write(tmp_path, 2 * steps, step_s=2, max_bytes=cap_bytes, each_step=each_step)
    (host,) = read_recording([str(tmp_path)]).hosts
    (process,) = host.processes
    assert not host.gaps
    assert process.private.peak == 10**12 + SPIKE_AT_S * MIB
    assert [note.body["n"] for note in process.notes] == list(range(0, 3_000_000, 100_000))
    assert process.sites.sites[0].stack[0].line == 14
    assert not list(tmp_path.rglob("*.new"))


def test_facts_are_kept_even_past_the_cap_and_the_report_says_so(tmp_path):
    def each_step(writer, now_ms):
        writer.fact(
            records.MarkRecord(time_ms=now_ms, name=random.Random(now_ms).randbytes(100).hex())
        )

    write(tmp_path, 200, max_bytes=30_000, each_step=each_step)
    found = read_recording([str(tmp_path)])
    assert len(found.hosts[0].marks) == 400
    assert "--max-size" in diagnose(found).blind_spots[0].summary


def test_a_compaction_that_cannot_finish_leaves_the_log_as_it_was(tmp_path):
    log = write(tmp_path, 300) / "log"
    before = log.read_bytes()
    with contextlib.closing(compaction.compact(str(log), 300_000, 3)) as work:
        next(work)
    with files_limited_to(200), pytest.raises(OSError, match="too large"):
        list(compaction.compact(str(log), 300_000, 3))
    assert log.read_bytes() == before
    assert not list(tmp_path.rglob("*.new"))


def test_compaction_does_not_hide_damage(tmp_path):
    log = write(tmp_path, 30) / "log"
    log.write_bytes(log.read_bytes()[:1000] + log.read_bytes()[1010:])
    list(compaction.compact(str(log), 30_000, 1))
    assert read_recording([str(tmp_path)]).hosts[0].gaps == ("damaged",)


@contextlib.contextmanager
def files_limited_to(size_bytes):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def bare_writer(folder, **start):
    start = {"host": "node", "boot_id": coverage.boot_id(), "wall_s": 0, "command": []} | start
    writer = Writer(str(folder), records.StartRecord(**start), lambda _: None)
    writer.declare("job", ["total"])
    return writer


@pytest.mark.parametrize(
    ("read_s", "gaps", "unread_s"),
    [
        (range(61), (), ()),
        (range(20), ("readings-stop",), ((19, 60),)),
        ([*range(20), 61], ("readings-stop",), ((19, 60),)),  # it woke when the job had ended
        ([*range(20), *range(40, 61)], ("readings-missing",), ((19, 40),)),
        ([], ("readings-stop",), ((0, 60),)),
    ],
)
def test_intervals_with_no_readings_are_reported_as_gaps(tmp_path, read_s, gaps, unread_s):
    writer = bare_writer(tmp_path)
    for time_s in read_s:
        writer.reading(0, "job", time_s * 1000, [1])
    writer.close(records.FinishRecord(time_ms=60_000, status=0))
    (host,) = read_recording([str(tmp_path)]).hosts
    assert (host.gaps, host.unread_s) == (gaps, unread_s)
    assert host.is_covered == ("readings-stop" not in gaps)


@pytest.mark.parametrize(
    ("is_here", "is_held", "silent_s", "is_live"),
    [
        (True, True, 0, True),
        (True, False, 0, False),  # killed a moment ago, or this is a copy
        (True, True, 30, False),  # out of disk
        (False, False, 30, True),  # NFS shows its writes late
        (False, False, 300, False),
    ],
)
def test_a_recording_with_no_end_is_live_only_while_it_is_written(
    tmp_path, is_here, is_held, silent_s, is_live
):
    clocks = {"wall_s": time.time() - silent_s, "monotonic_s": time.monotonic() - silent_s}
    writer = bare_writer(tmp_path, **clocks, **({} if is_here else {"boot_id": "far"}))
    writer.reading(0, "job", 0, [1])
    writer.flush(0)
    held = coverage.hold(str(tmp_path)) if is_held else os.open(tmp_path, os.O_RDONLY)
    (host,) = read_recording([str(tmp_path)]).hosts
    os.close(held)
    assert (host.is_live, host.is_covered) == (is_live, is_live)


def test_a_run_that_has_only_its_start_is_inconclusive(tmp_path):
    start = records.StartRecord(host="node", boot_id="", wall_s=1, command=["job"])
    with contextlib.closing(blocks.BlockWriter(str(tmp_path / "log"))) as log:
        log.write([start])
    assert diagnose(read_recording([str(tmp_path)])).verdict == "inconclusive"


@pytest.mark.parametrize("clock", ["wall_s", "monotonic_s"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e308])
def test_a_start_record_with_an_impossible_time_is_taken_from_a_tail(whole, tmp_path, clock, value):
    copy = shutil.copytree(whole, tmp_path / "node")
    start, *rest = blocks.BlockReader(str(copy / "log"))
    with contextlib.closing(blocks.BlockWriter(str(copy / "log"), is_draft=True)) as log:
        log.write([msgspec.structs.replace(start, **{clock: value}), *rest])
    assert runs.read_start(copy) == start
    assert diagnose(read_recording([str(copy)])).duration_seconds == 30


def test_a_killed_recorder_leaves_no_gap(tmp_path):
    write(tmp_path, 20_000, step_s=5, finish=False)
    series = only_process(tmp_path).private
    assert series.end_s[-1] == 19_995
    assert set(series.start_s[1:] - series.end_s[:-1]) == {5}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("whole"), 30)


def altered(whole, tmp_path_factory, change):
    copy = shutil.copytree(whole, tmp_path_factory.mktemp("altered") / "node")
    for name in ("log", "tail-0"):
        (copy / name).write_bytes(change((copy / name).read_bytes()))
    return diagnose(read_recording([str(copy)]))


@given(share=st.floats(0, 0.999))
def test_a_recording_is_read_up_to_a_cut_at_any_byte(whole, tmp_path_factory, share):
    try:
        report = altered(whole, tmp_path_factory, lambda data: data[: int(share * len(data))])
    except MemwhyError:
        assert share < 0.05
        return
    assert report.blind_spots
    if share > 0.5:
        assert report.findings[0].sites[0].caller.line == 14


@given(share=st.floats(0.06, 0.9), junk=st.binary(min_size=8, max_size=200))
def test_reading_resumes_after_damage(whole, tmp_path_factory, share, junk):
    def damage(data):
        at = int(share * len(data))
        return data[:at] + junk + data[at + 50 :]

    report = altered(whole, tmp_path_factory, damage)
    assert "damaged" in report.blind_spots[0].summary
    assert report.duration_seconds == 30
    assert report.findings[0].bytes_per_second == pytest.approx(MIB, rel=0.01)


def test_types_and_fields_from_a_later_release_are_skipped(whole, tmp_path_factory):
    later = [{"type": "quantum", "x": 1}, {"type": "limit", "source": "user", "value": 9, "new": 1}]
    report = altered(whole, tmp_path_factory, lambda data: data + blocks.pack(later))
    assert [limit.value for limit in report.limits] == [9]
    assert report.blind_spots == altered(whole, tmp_path_factory, bytes).blind_spots


def test_a_block_that_unpacks_to_gigabytes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 1000)
    block = blocks.pack([records.MarkRecord(time_ms=0, name="x" * 2000)])
    assert len(zlib.decompress(block[16:])) > 1000
    (tmp_path / "log").write_bytes(block + blocks.pack([records.MarkRecord(time_ms=1, name="y")]))
    reader = blocks.BlockReader(str(tmp_path / "log"))
    assert [mark.name for mark in reader] == ["y"]
    assert reader.is_damaged


def test_records_are_retried_after_a_failed_write(tmp_path):
    start = records.StartRecord(host="node", boot_id="", wall_s=0, command=[])
    writer = Writer(str(tmp_path), start, lambda _: None)
    writer.flush(0)
    writer.fact(records.MarkRecord(time_ms=1, name="kept"))
    with files_limited_to((tmp_path / "log").stat().st_size + 10):
        writer.flush(1)
    assert writer.error
    writer.flush(2)
    assert list(blocks.BlockReader(str(tmp_path / "log")))[1].name == "kept"


def test_hosts_merge_and_are_told_apart_by_boot_id(tmp_path):
    write(tmp_path / "a", 20)
    write(tmp_path / "b", 20, boot_id="b2", wall_s=1)
    write(tmp_path / "b", 20, host="other", wall_s=1)
    report = diagnose(read_recording([str(tmp_path / "a"), str(tmp_path / "b")]))
    assert [host.name for host in report.hosts] == ["node/b1", "node/b2", "other"]
    assert len({process.id for process in report.processes}) == 3
    assert len(report.findings[0].processes) == 3
    assert report.peak_bytes == pytest.approx(3 * 19 * MIB, rel=0.05)


def test_tags_and_fields_on_disk_never_change():
    """Add to this list. To rename or remove is to break old recordings."""
    released = {
        "start": "host boot_id wall_s command folder job_id mode trace memwhy system",
        "process": "key pid start_ticks start_ms parent name command titles executable is_root "
        "is_fork traced python interpreter launcher settings libraries gaps",
        "libraries": "id paths",
        "peak": "key time_ms rss_bytes sites",
        "ended": "key time_ms status peak_rss_bytes shared_bytes survivors",
        "refusal": "key time_ms size_bytes mappings address_limit_bytes",
        "window": "key time_ms size_bytes is_private library site",
        "brief": "name count peak_rss_bytes",
        "limit": "source value key unit",
        "columns": "gauge names",
        "readings": "gauge rows",
        "shares": "gauge rows",
        "frame": "id file address build_id function line is_entry origin source",
        "site": "id kind native python is_folded name block_bytes has_several_sizes",
        "symbol": "frame calls",
        "owner": "file origin package version",
        "source": "file line text",
        "environment": "interpreter version pip conda",
        "segment": "id name size_bytes resident_bytes keys",
        "gpu": "id uuid name label total_bytes shows_opening",
        "gpu-opened": "key gpu time_ms",
        "gpu-outsider": "gpu pid name size_bytes time_ms",
        "mark": "time_ms name",
        "fact": "key name text",
        "note": "topic key time_ms body sites",
        "failure": "step error count",
        "finish": "time_ms status stopped_ms left_running gaps",
    }
    types = msgspec.inspect.type_info(records.AnyRecord).types
    now = {each.tag: {field.encode_name for field in each.fields} for each in types}
    for tag, fields in released.items():
        assert now[tag] >= set(fields.split())
