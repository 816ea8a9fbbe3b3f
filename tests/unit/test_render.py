import io
import json
import os
import pty
import subprocess
from dataclasses import replace

import pytest
from support import MEMWHY
from support.synthetic import T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.model.sites import Frame, Site
from memwhy.render.json import render_json
from memwhy.render.terminal import bisect_commands, print_report


def printed(*processes, encoding="utf-8"):
    found = recording(*processes)
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_report(diagnose(found), found, stream)
    stream.seek(0)
    return stream.read()


def test_answer_then_evidence_then_next_step():
    text = printed(process(20 + 2 * T, {site(14, package="numpy"): 2 * T}, label="rank 0"))
    parts = ["LEAK  rank 0 gains 2 MiB/s of heap", "▁", "job.py:14", "numpy 1.0", "releases"]
    assert sorted(parts, key=text.index) == parts


def test_each_leading_package_gets_a_bisect_command():
    sites = {site(14, package="mpi4py"): 1.1 * T, site(14, package="numpy"): 0.9 * T}
    report = diagnose(replace(recording(process(20 + 2 * T, sites)), command=("python", "a b.py")))
    assert bisect_commands(report, report.findings[0]) == [
        f"memwhy bisect package {name} -- python 'a b.py'" for name in ("mpi4py", "numpy")
    ]


def test_a_healthy_job_gets_a_short_answer():
    text = printed(process(120, {site(3): 100}))
    assert "peaked at 120 MiB" in text
    assert "job.py:3" in text
    assert len(text.splitlines()) < 10


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_jobs_words_stay_text_and_fit_80_columns(encoding):
    odd = "[red]\x1b]0;title\x07\u202eé:smile:" + "x" * 120
    hostile = Site("block", (Frame(odd, f"/{odd}.py", 1, origin="user", source=odd),), name=odd)
    text = printed(process(20 + 2 * T, {hostile: 2 * T}, label=odd), encoding=encoding)
    assert not set("\x1b\x07\u202e") & set(text)
    assert "[red]\\x1b]0;title" in text
    assert ":smile:" in text
    assert max(map(len, text.splitlines())) <= 80 + 3 * (encoding == "ascii")


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_colour_on_a_terminal(record, no_color, has_colour):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([MEMWHY, "report", record("true").folder], stdout=theirs, env=env, check=True)
    assert (b"\x1b" in os.read(ours, 4096)) == has_colour


def test_a_closed_pipe_is_no_error(record):
    reading, writing = os.pipe()
    os.close(reading)
    command = [MEMWHY, "report", "--json", record("true").folder]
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
