"""A report as terminal text and as JSON: its layout, its escaping and its promised fields."""

import io
import json
import os
import pty
import re
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from support import MEMWHY, ROOT
from support.synthetic import MIB, T, host, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.holders import with_cure
from memwhy.holder import Holder
from memwhy.model.recording import Environment, Limit, Recording
from memwhy.model.sites import Frame, Site
from memwhy.render.description import describe
from memwhy.render.json import render_json
from memwhy.render.terminal import plain_text, print_sections
from memwhy.units import DAY_S, HOUR_S, KIB, format_rate

LEAKED = site(14, package="numpy")
CACHE = Holder(
    state="kept",
    path=("Repository.first_byte", "key", "Repository", ".archive"),
    container_type="functools.cache",
    entries=1130,
    capacity=None,
    object_type="bytes",
    package=None,
    share=1,
    processes=("job",),
)


def printed(*processes, encoding="utf-8"):
    found = recording(*processes)
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_sections(describe(diagnose(found), found).sections(), stream)
    stream.seek(0)
    return stream.read()


def text_of(found, verbose=False, **finding):
    """Return the report's text on one line, with the given fields set on its first finding."""
    report = diagnose(found)
    if finding:
        first = replace(report.findings[0], **finding)
        suspect = with_cure(Job(found), first).suspect_package
        report = replace(report, findings=(replace(first, suspect_package=suspect),))
    return " ".join(plain_text(describe(report, found, verbose).sections()).split())


def leak(**options):
    found = recording(process(20 + 2 * T, {LEAKED: 2 * T}), **options)
    return replace(found, command=("python", "a b.py"), started_wall_s=14 * HOUR_S + 120, status=0)


@pytest.fixture
def utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_the_first_screen(utc):
    found = leak(limits=[Limit("user", 860 * MIB)])
    report = diagnose(found)
    words = {"summary": "job (pid 1) gains 2 MiB/s.", "advice": "Give it a `maxsize`."}
    finding = replace(report.findings[0], began_seconds=10, holders=(CACHE,), **words)
    finding = replace(finding, remedies=())
    finding = replace(finding, growth_bytes=100 * MIB, unexplained_bytes=0, seconds_to_limit=360)
    finding = replace(finding, sites=(replace(finding.sites[0], bytes=100 * MIB),))
    report = replace(report, findings=(finding,), blind_spots=())
    assert plain_text(describe(report, found).sections()) == (
        "LEAK  job (pid 1) gains 2 MiB/s. At this rate the job reaches its limit\n"
        "(860 MiB) in 6 min.\n"
        "\n"
        "  job    20 MiB ▁▂▃▄▅▆▇█ 140 MiB    growing since 14:02:10\n"
        "\n"
        "  Kept by    Repository.first_byte, a functools.cache with no limit (1,130\n"
        "             entries)\n"
        "               > key > Repository > .archive\n"
        "  Allocated  job.py:14 in work    line 14\n"
        "               100%  blocks of 4 KiB each from numpy 1.0\n"
        "             Traced sites explain 100% of the 100 MiB gained.\n"
        "\n"
        "  Give it a `maxsize`.\n"
        "\n"
        "Recorded in recording"
    )


@pytest.mark.parametrize(
    ("changes", "words", "is_bisected"),
    [
        ({}, "with no limit", False),
        ({"package": "yarl"}, "a functools.cache in yarl", False),
        ({"package": "yarl", "capacity": 2000}, "1,130 of at most 2,000 entries", False),
        ({"package": "yarl", "state": "lost", "path": ()}, "these bytes objects were lost", True),
        ({"package": "yarl", "state": "cycle", "path": ("A", ".b")}, "to: A > .b > A", False),
        ({"package": "yarl", "state": "unsure"}, "Allocated", False),
    ],
)
def test_bisect_is_suggested_only_for_a_package_that_lost_memory(changes, words, is_bisected):
    text = text_of(leak(), holders=(replace(CACHE, **changes),))
    assert words in text
    commands = re.findall(r"memwhy bisect .*?'.*?'", text)
    assert commands == (["memwhy bisect package yarl -- python 'a b.py'"] if is_bisected else [])


def test_a_package_that_pip_did_not_install_is_not_bisected():
    conda = Environment("python", "3.12", {"numpy": "2"}, {"yarl": "1"})
    assert "bisect" not in text_of(
        leak(environments=(conda,)), holders=(replace(CACHE, package="yarl"),)
    )


def test_allocators_symbols_are_only_for_verbose():
    below = Frame("PyDataMem_UserNEW", None, None, "umath.so", 1, "package", "numpy", "2.4")
    arrays = Site("block", (below, LEAKED.stack[1]), block_bytes=80_000)
    found = recording(process(20 + 2 * T, {arrays: 2 * T}))
    assert "100% numpy arrays of 78 KiB each Traced" in text_of(found)
    assert "(numpy 2.4: PyDataMem_UserNEW)" in text_of(found, verbose=True)


def test_the_explained_share_in_the_text_matches_the_json():
    found = recording(process(20 + 2 * T, {site(line): 1.6 * T / 500 for line in range(1, 501)}))
    finding = diagnose(found).findings[0]
    share = 1 - finding.unexplained_bytes / finding.growth_bytes
    assert re.findall(r"explain (\d+%)", text_of(found))[0] == f"{share:.0%}"


@pytest.mark.parametrize("size", [120, 20 + 2 * T], ids=["steady", "leaking"])
def test_the_headline_says_once_how_the_job_ended(size):
    found = replace(recording(process(size, status=9, is_root=True)), status=9)
    first, *_ = describe(report := diagnose(found), found).answers[0]
    assert report.ending.summary in first.text
    assert text_of(found).count("SIGKILL") == 1


def test_a_healthy_job_leads_with_its_peak(utc):
    spike = 100.0 * (np.abs(T - 30) < 0.1)
    job = process(120 + spike, {site(3): 100, site(9): spike})
    found = replace(
        recording(job, limits=[Limit("user", 300 * MIB)]), started_wall_s=HOUR_S, status=0
    )
    report, text = diagnose(found), text_of(found)
    assert "Peak 220 MiB at 01:00:30, with 80 MiB to spare under the 300 MiB limit Made by" in text
    assert "job.py:9 in work line 9 100 MiB" in text
    assert "Made of 200 MiB traced to lines, 20 MiB not traced" in text
    assert f"`--mem={report.request_bytes // MIB}M`" in text


def test_ranks_that_differ_go_from_least_to_most():
    sites = [{site(16): 300, site(2): 20}, *[{site(2): 20}] * 3]
    ranks = [
        process(4 + sum(own.values()), own, label=f"rank {n}", group="ranks")
        for n, own in enumerate(sites)
    ]
    found = Recording((host(*ranks),), status=0)
    report = replace(diagnose(found), request_per_rank_bytes=400 * MIB + 1)
    text = " ".join(plain_text(describe(report, found).sections()).split())
    assert "24 MiB in ranks 1-3; 324 MiB in rank 0. The largest is rank 0 (pid 1)" in text
    assert "with most from job.py:16 in work" in text
    assert "`--mem-per-cpu=401M`" in text


@pytest.mark.parametrize(
    ("rate", "run_s", "words"),
    [
        (4.8 * MIB, 20, "4.8 MiB/s of heap"),
        (50 * KIB, 20, "2.9 MiB of heap a minute"),
        (MIB, 3 * HOUR_S, "3.5 GiB of heap an hour"),
        (1044, 5 * DAY_S, "86 MiB of heap a day"),
        (0, 20, "0 B/s of heap"),
    ],
)
def test_a_rates_unit_suits_the_length_of_the_run(rate, run_s, words):
    assert format_rate(rate, run_s, of="heap") == words


def test_json_escapes_control_characters():
    odd = "é\x1b\x7f\x9b\u202e\u2066\u2028\U000e0001"
    text = render_json({odd: odd}).decode()
    assert json.loads(text) == {odd: odd}
    assert {char for char in text if not char.isascii() or not char.isprintable()} == {"é", "\n"}


def test_a_report_imports_no_comparison_code(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "memwhy", "report"]
    command += [ROOT / "tests/recordings/leak", "--html", tmp_path / "page"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "memwhy.render.page.report" in imports
    assert "comparison" not in imports


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_text_from_the_job_is_escaped_and_fits_80_columns(encoding):
    odd = "[red]\x1b]0;title\x07\u202eé:smile:" + "x" * 120
    hostile = Site("block", (Frame(odd, f"/{odd}.py", 1, origin="user", source=odd),), name=odd)
    text = printed(process(20 + 2 * T, {hostile: 2 * T}, label=odd), encoding=encoding)
    assert not set("\x1b\x07\u202e") & set(text)
    assert "[red]\\x1b]0;title" in text
    assert ":smile:" in text
    assert max(map(len, text.splitlines())) <= 80 + 3 * (encoding == "ascii")


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_colour_on_a_terminal(no_color, has_colour):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run(
        [MEMWHY, "report", ROOT / "tests/recordings/grew"], stdout=theirs, env=env, check=True
    )
    assert (b"\x1b" in os.read(ours, 4096)) == has_colour


def test_a_closed_pipe_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    command = [MEMWHY, "report", "--json", ROOT / "tests/recordings/grew"]
    assert subprocess.run(command, stdout=writing, stderr=-1, check=True).stderr == b""


def test_the_json_fields_that_are_promised():
    job = process(20 + 2 * T, {site(14, package="numpy"): 2 * T})
    report = json.loads(render_json(diagnose(recording(job))))
    finding = report["findings"][0]
    promised = [
        (report, "format verdict peak_bytes peak_sites hosts limits processes groups segments"),
        (report, "gpus blind_spots findings"),
        (report["hosts"][0], "name peak_bytes"),
        (report["limits"][0], "id host process source unit value peak"),
        (report["processes"][0], "id host pid label peak_rss_bytes traced"),
        (report["groups"][0], "name size marginal_bytes more_that_fit"),
        (finding, "severity kind memory processes bytes_per_second rate_interval bytes_per_step"),
        (finding, "limit seconds_to_limit ceiling_bytes unexplained_bytes summary advice sites"),
        (finding["sites"][0], "bytes caller package version object_type stack"),
        (finding["sites"][0]["caller"], "file line function"),
        (finding["sites"][0]["stack"][0], "function file line library"),
    ]
    for found, names in promised:
        assert found.keys() >= set(names.split())
    assert report["format"] == 1
