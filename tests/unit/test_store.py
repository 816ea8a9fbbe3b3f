"""The files of a recording, written by the real writer with a simulated clock."""

import resource
import shutil
import zlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memwhy.diagnose import diagnose
from memwhy.errors import MemwhyError
from memwhy.store import blocks, layout, records
from memwhy.store.reader import read_recording
from memwhy.store.writer import Writer

MIB = 1 << 20
COLUMNS = ["anonymous", "file", "shared", "swapped", "virtual", "threads"]
SPIKE_AT_S = 1000


def write(recording, seconds, *, host="node", boot_id="b1", finish=True, step_s=0.5, wall_s=0):
    folder = layout.create_recorder_folder(str(recording), "one")
    start = records.Start(host=host, boot_id=boot_id, wall_s=wall_s, command=["job"])
    writer = Writer(folder, start, lambda id_: records.Site(id=id_, kind="block", python=[1]))
    writer.declare("memory", COLUMNS)
    writer.declare("job", ["total"])
    writer.fact(records.Process(key=1, pid=7, start_ticks=5, start_ms=0, command=["job"]))
    writer.fact(records.Frame(id=1, file="job.py", function="f", line=14, origin="user"))
    for time_s in np.arange(0, seconds, step_s).tolist():
        now_ms, size = int(time_s * 1000), int(time_s * MIB)
        spike = 10**12 * (time_s == SPIKE_AT_S)
        writer.reading(1, "memory", now_ms, [size + spike, 0, 0, 0, 0, 1])
        writer.reading(0, "job", now_ms, [size])
        writer.shares(1, "sites", now_ms, {1: (size, size)})
        writer.flush(now_ms)
    if finish:
        writer.close(records.Finish(time_ms=int(seconds * 1000), status=0))
    return next(recording.glob(f"*/{folder.rpartition('/')[2]}"))


def only_process(recording):
    (process,) = read_recording([str(recording)]).processes.values()
    return process


def test_the_log_coarsens_and_keeps_each_spans_extremes(tmp_path):
    folder = write(tmp_path, 4000)
    series = only_process(tmp_path).private
    assert len(series) < 600
    assert series.peak == 10**12 + SPIKE_AT_S * MIB
    assert np.array_equal(series.low, (series.start_s * MIB).astype(int))
    assert len(series.between(3940, 4000)) == 120
    assert len(list(folder.glob("tail-*"))) == 2


def test_ten_times_as_long_is_not_twice_as_large(tmp_path):
    sizes = [
        (write(tmp_path / str(n), n * 86400, step_s=n * 20) / "log").stat().st_size for n in (1, 10)
    ]
    assert sizes[1] < 2 * sizes[0]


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
    assert not report.blind_spots


def test_a_block_that_unpacks_to_gigabytes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 1000)
    block = blocks.pack([records.Mark(time_ms=0, name="x" * 2000)])
    assert len(zlib.decompress(block[16:])) > 1000
    (tmp_path / "log").write_bytes(block + blocks.pack([records.Mark(time_ms=1, name="y")]))
    reader = blocks.BlockReader(str(tmp_path / "log"))
    assert [mark.name for mark in reader] == ["y"]
    assert reader.is_damaged


def test_records_wait_out_a_disk_that_refuses_them(tmp_path):
    start = records.Start(host="node", boot_id="", wall_s=0, command=[])
    writer = Writer(str(tmp_path), start, lambda _: None)
    writer.flush(0)
    writer.fact(records.Mark(time_ms=1, name="kept"))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "log").stat().st_size + 10, usual[1]))
    writer.flush(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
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
        "site": "id kind native python is_folded name block_bytes",
        "symbol": "frame calls",
        "owner": "file origin package version",
        "source": "file line text",
        "environment": "interpreter version pip conda",
        "segment": "id name size_bytes resident_bytes keys",
        "gpu": "id uuid name label total_bytes shows_opening",
        "gpu-opened": "key gpu time_ms",
        "gpu-outsider": "gpu pid name size_bytes time_ms",
        "mark": "time_ms name",
        "finish": "time_ms status stopped_ms left_running gaps",
    }
    types = msgspec.inspect.type_info(records.AnyRecord).types
    now = {each.tag: {field.encode_name for field in each.fields} for each in types}
    for tag, fields in released.items():
        assert now[tag] >= set(fields.split())
