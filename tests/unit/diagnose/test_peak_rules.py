"""Recognising allocators' pools, adding up brief peaks, and spotting two copies of the same
data."""

from dataclasses import replace

import pytest
from support.synthetic import MIB, T, process, recording, shares, site

from memwhy.diagnose import diagnose
from memwhy.diagnose.accounting.peak import scaled_to
from memwhy.diagnose.accounting.pools import pool_name
from memwhy.diagnose.findings.holders.cures import OF_HOLDERS, advice_from
from memwhy.diagnose.findings.holders.facts import Facts
from memwhy.holder import Holder
from memwhy.model.notes import Note
from memwhy.model.recording import Peak
from memwhy.model.report import Finding
from memwhy.model.sites import Frame, Site

CHUNKS, JOINED = site(11), site(15)


def mapped_by(library, origin, function=None, package=None, kind="reservation"):
    return Site(kind, (Frame(function, None, None, library, 1, origin, package),))


@pytest.mark.parametrize(
    ("mapping", "name"),
    [
        (mapped_by("/p/libarrow.so.2200", "package", package="pyarrow"), "pyarrow"),
        (mapped_by("/p/_polars.abi3.so", "package", package="polars-runtime-32"), "polars"),
        (mapped_by("/usr/lib/libarrow.so.17", "system"), "libarrow"),
        (mapped_by("/p/libscipy_openblas-8fb3d286.so", "package", kind="mapping"), "OpenBLAS"),
        (mapped_by("/srv/db", "user", "_rjem_je_pages_map"), "jemalloc in db"),
        (mapped_by("/srv/db", "user", "tcmalloc::SystemAlloc", kind="mapping"), "tcmalloc in db"),
        (mapped_by("/srv/db", "user", "make_grid"), None),
        (mapped_by("/py/mmap.cpython-311.so", "standard"), None),
        (mapped_by("/p/libc10.so", "package", package="torch", kind="block"), None),
    ],
)
def test_a_mapping_is_named_as_a_pool_by_its_library_or_function(mapping, name):
    assert pool_name(mapping) == name


def spiking(time_s, sites, label="job"):
    peak = Peak(time_s, 500 * MIB, {each: size * MIB for each, size in sites.items()})
    return process(100, {CHUNKS: 90}, label=label, peak_rss_bytes=500 * MIB, peaks=(peak,))


@pytest.mark.parametrize(("apart_s", "peak_mib"), [(0.01, 1500), (5, 700)])
def test_brief_peaks_add_up_only_if_they_came_together(apart_s, peak_mib):
    ranks = [spiking(30.05 + n * apart_s, {JOINED: 400}, f"rank {n}") for n in range(3)]
    report = diagnose(recording(*ranks))
    assert report.peak_bytes == peak_mib * MIB
    assert report.peak_sites[0].bytes == (peak_mib - 300) * MIB
    assert report.peak_seconds == pytest.approx(30.05, abs=0.03)


@pytest.mark.parametrize(("chunks_mib", "is_copy"), [(235, True), (90, False)])
def test_two_copies_of_the_same_data(chunks_mib, is_copy):
    job = spiking(30, {CHUNKS: chunks_mib, JOINED: 480 - chunks_mib})
    (note,) = diagnose(recording(job)).findings
    assert note.kind == "spike"
    assert ("job.py:11 and job.py:15 each held about 235 MiB" in note.summary) == is_copy


def test_a_negative_figure_neither_hides_an_excess_nor_makes_a_negative_size():
    assert scaled_to({CHUNKS: 200, JOINED: -150}, 100) == {CHUNKS: 100}
    assert scaled_to({CHUNKS: 200}, -1) == {CHUNKS: 0}


def test_a_librarys_own_tables_are_not_put_down_to_a_variable_that_points_into_them():
    importing = Site(
        "block", (Frame("<module>", "/home/job.py", 1, origin="user", source="import x"),)
    )
    snapshot = {
        "size_bytes": 200 * MIB,
        "holders": [
            {"state": "kept", "path": [name], "retained_bytes": 90 * MIB}
            for name in ("rows", "handle")
        ],
        "allocations": [{"holder": n, "site": n, "size_bytes": 90 * MIB} for n in range(2)],
    }
    notes = (Note("snapshot", 30, snapshot, (CHUNKS, importing)),)
    report = diagnose(recording(process(200, {CHUNKS: 90, importing: 90}, notes=notes)))
    assert [each.path for each in report.peak_holders] == [("rows",)]


def test_a_last_use_is_known_though_the_snapshot_at_the_peak_raced_with_the_exit():
    def snapshot(time_s, names, **fields):
        holders = [{"state": "kept", "path": [x], "retained_bytes": 90 * MIB} for x in names]
        body = {"size_bytes": (20 + 90 * len(names)) * MIB, "holders": holders, **fields}
        return Note("snapshot", time_s, body)

    frame = JOINED.caller
    unneeded = {"holder": 0, "name": "rows", "file": frame.file, "function": frame.function}
    unneeded |= {
        "last_used_line": 12,
        "after_line": 12,
        "is_after_block": False,
        "freed_bytes": 90 * MIB,
    }
    notes = snapshot(20, ["rows"], unneeded=[unneeded]), snapshot(40, ["joined", "rows"])
    job = process(110 + 90 * (T >= 30), {CHUNKS: 90, JOINED: 90 * (T >= 30)}, notes=notes)
    holders = diagnose(recording(job)).peak_holders
    assert {x.path[0]: x.last_used_line for x in holders} == {"joined": None, "rows": 12}


def test_a_brief_stage_comes_before_a_later_line_that_was_sampled_before_its_blocks_were_read():
    seen = process(200, {CHUNKS: 150 * (T >= 10)})
    # The sites are read every 10 s, and the stack every half second.
    read_s = T[T % 10 == 0]
    sites = shares(read_s, {CHUNKS: 150 * (read_s >= 10)})
    positions = shares(T[T > 5], {JOINED: 200})
    stages = diagnose(recording(replace(seen, sites=sites, positions=positions))).stages
    assert [each.caller.line for each in stages] == [11, 15]


def test_a_variable_that_filled_a_dead_job_is_not_said_to_grow():
    facts = Facts(holder=Holder(state="kept", path=("events",)))
    kinds = ("leak", "out-of-memory")
    findings = [
        Finding(severity="problem", kind=x, memory="heap", processes=(), summary="", advice="")
        for x in kinds
    ]
    advice = [advice_from(OF_HOLDERS, replace(facts, finding=each)) or "" for each in findings]
    assert ["more and more" in each for each in advice] == [True, False]
