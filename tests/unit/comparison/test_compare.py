"""The verdicts of `compare` and `check`, on synthetic recordings and on a few real runs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, functions, memwhy
from support.synthetic import T, process, recording, site

from memwhy.comparison.gate import check
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.recording import Environment
from memwhy.model.sites import Frame, Site

MIB = 1 << 20
LINE = site(14, package="numpy")


def fleet(sizes, **options):
    processes = [process(size, label=f"server {n}", group="server") for n, size in enumerate(sizes)]
    return Side(recording(*processes, **options))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([100], [109], "same"),
        ([100], [112], "regression"),
        ([112], [100], "improvement"),
        ([100] * 2, [100] * 9, "same"),
        ([60, 80, 100, 120, 140], [75, 95, 115, 135, 155], "same"),
        ([99, 100, 101], [114, 115, 116], "regression"),
    ],
)
def test_a_group_must_move_by_a_tenth_and_beyond_its_spread(before, after, verdict):
    assert compare(fleet(before), fleet(after)).verdict == verdict


def test_a_longer_run_of_the_same_leak_is_the_same():
    short, long = (Side(recording(process(50 + t, {LINE: t}, times=t))) for t in (T, 5 * T))
    assert compare(short, long).verdict == compare(long, short).verdict == "same"


def test_a_new_leak_with_the_package_on_its_stack_first():
    def side(rate, version):
        packages = Environment("python", "3.11", {"attrs": version, "numpy": version}, {})
        job = process(500 + rate * T, {LINE: 1 + rate * T})
        return Side(recording(job, environments=(packages,)))

    comparison = compare(side(0, "1"), side(0.5, "2"))
    assert comparison.verdict == "regression"
    assert comparison.groups[0].after_bytes_per_second == pytest.approx(0.5 * MIB)
    assert [each.name for each in comparison.changes] == ["numpy", "attrs"]


def test_sites_match_though_lines_and_addresses_move():
    def at(line, source):
        frame = Frame("load", f"/v{line}/job.c", line, "/job", line * 16, "user", source=source)
        return Site("block", (frame,), block_bytes=MIB)

    before = process(100, {at(10, "a = model();"): np.full_like(T, 90)})
    after = process(160, {at(25, "a = model();"): 90, at(26, "b = handle();"): 60})
    (change,) = compare(Side(recording(before)), Side(recording(after))).sites
    assert (change.caller.line, change.bytes) == (26, 60 * MIB)


def test_the_line_that_made_the_peak_larger():
    table, copy = site(3), site(7)

    def side(level, spike):
        brief = spike * (abs(T - 30) < 1)
        job = process(20 + level + brief, {table: level + 0 * T, copy: brief})
        return Side(replace(recording(job), status=0))

    before, after = side(400, 0), side(300, 380)
    comparison = compare(before, after)
    assert comparison.verdict == "regression"
    assert comparison.summary.endswith("At the peak, job.py:7 in work holds 380 MiB more.")
    assert [(s.caller.line, s.bytes // MIB) for s in comparison.peak.sites] == [(7, 380), (3, -100)]
    over = check(after, 500 * MIB, before).reasons[0]
    assert (over.word, over.sites) == ("peak", comparison.peak.sites)


def test_compare_and_check_on_real_runs(build, start, tmp_path):
    flags = {"old": [], "again": [], "new": ["-DUNUSED_HANDLE"]}
    for name in flags:
        start(build("server.cc", *flags[name]), flags=["-o", name, "--for", "4s"]).communicate()

    def run(*arguments):
        return memwhy(*arguments, cwd=tmp_path)

    assert json.loads(run("compare", "--json", "old", "again").stdout)["verdict"] == "same"
    comparison = json.loads(run("compare", "--json", "old", "new").stdout)
    assert comparison["verdict"] == "regression"
    assert comparison["memory"]["heap"] == pytest.approx(200e6, rel=0.03)
    assert "create_sparse_handle()" in functions(comparison["sites"][0])
    for arguments, status, words in [
        ("old", 2, "too short"),
        ("old --max-peak 100M", 0, "within the limit"),
        ("new --max-peak 100M", 1, "over the limit of 100 MiB"),
        ("again --baseline old", 0, "same"),
        ("new --baseline old", 1, "create_sparse_handle"),
        ("old --baseline new", 0, "improvement"),
    ]:
        done = run("check", *arguments.split())
        assert (done.returncode, words in " ".join(done.stdout.split())) == (status, True), done


@pytest.mark.parametrize(("name", "status"), [("leak", 1), ("levelled-off", 0), ("nowhere", 2)])
def test_check_follows_the_verdict(name, status):
    assert memwhy("check", ROOT / "tests" / "recordings" / name).returncode == status
