"""No secret is passed on, no file is lost to an output, and commands can be pasted."""

import gzip
import html
import io
import json
import os
import re
import shutil
import string
import subprocess
import sys
from dataclasses import replace

import pyarrow.parquet
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from support import MEMWHY, ROOT, memwhy, wait_for_recording
from support.synthetic import T, host, process, recording, site

import memwhy as api
from memwhy.cli import output
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.job import Job
from memwhy.errors import MemwhyError
from memwhy.holder import Holder
from memwhy.model.pasted import NO_HINTS
from memwhy.model.recording import Recording
from memwhy.model.sites import Frame, Site
from memwhy.pasted import read_pasted
from memwhy.render.description import describe
from memwhy.render.exports import csv, parquet, perfetto, pprof
from memwhy.render.json import render_json
from memwhy.render.mask import Mask
from memwhy.render.page.comparison import comparison_page
from memwhy.render.page.report import report_page
from memwhy.render.page.template import notebook_card
from memwhy.render.terminal import plain_text
from memwhy.sources import load

LEAK = ROOT / "tests" / "recordings" / "leak"
FORMATS = ("csv", "parquet", "pprof", "perfetto")
PS_ROW = "ann {pid} 0.0 1.0 900000 {rss} ? S 10:00 0:01 {command}\n"


def passed_on(found):
    """Everything that is made to be passed on, as text that can be searched."""
    job, mask = Job(found), Mask(found)
    report, other = diagnose_job(job), Side(recording(process(20)))
    table = pyarrow.parquet.read_table(io.BytesIO(parquet.export(job, report, mask)))
    outputs = {
        "page": report_page(job, report, verbose=True),
        "comparison": comparison_page(compare(other, side := Side(found)), other, side),
        "card": notebook_card(mask.parts(describe(report, found).sections(False))).encode(),
        "csv": csv.export(job, report, mask),
        "parquet": str(table.to_pylist()).encode(),
        "perfetto": perfetto.export(job, report, mask),
    }
    try:
        outputs["pprof"] = gzip.decompress(pprof.export(job, report, mask))
    except MemwhyError:
        assert not report.peak_sites
    return {name: data.decode("latin-1") for name, data in outputs.items()}


def for_the_user(found):
    report = diagnose_job(Job(found))
    text = plain_text(describe(report, found, verbose=True).sections())
    return {"text": text, "json": render_json(report).decode()}


def showing(secret, outputs):
    return [name for name, text in outputs.items() if secret in text]


secrets = st.text(string.ascii_letters + string.digits + "-_+/=.@:", min_size=4, max_size=30).map(
    lambda rest: f"Zq7Kx{rest}Q"
)
UNNAMED = ["-p {}", "--key {}", "--key={}", "-p{}", "-v {}", "SEED={}", "--db https://db/?x={}"]
NAMED = ["--password {}", "--api-key={}", "postgres://bob:{}@db", "DB_PASSWORD={}"]


@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])
@example("Zq7Kxsize=Q", "-v {}", "ps", False)
@given(secrets, st.sampled_from(UNNAMED), st.sampled_from(["run", "watch", "ps"]), st.booleans())
def test_a_secret_that_was_recorded_is_not_passed_on(secret, form, mode, is_traced):
    command = ("node", *form.format(secret).split(), "app.js")
    line = Frame("main", "/app.py", 3, origin="user", source=f"connect('admin', {secret!r})")
    sites = {Site("block", (line,), block_bytes=4096): 2 * T} if is_traced else None
    job = process(20 + 2 * T, sites, command=command, label=" ".join(command[:3])[:48])
    job = replace(job, id="node:1:1")
    marks = ((5, f"login {secret}"), (6, secret))
    titled = replace(process(5, command=("node",), label=f"node {secret}"), id="node:2:2")
    found = Recording((host(job, titled, marks=marks),), command=command, mode=mode)
    assert "Zq7Kx" in for_the_user(found)["json"]
    assert showing("Zq7Kx", passed_on(found)) == []


@settings(max_examples=8, phases=[Phase.generate])
@given(secrets, st.sampled_from(NAMED), st.sampled_from(UNNAMED))
def test_a_secret_that_was_pasted_is_not_passed_on(secret, named, unnamed):
    command = f"node {unnamed.format(secret)} app.js {named.format(secret.replace('Zq7', 'Yw8'))}"
    rows = (PS_ROW.format(pid=7, rss=90_000 + 9000 * n, command=command) for n in range(20))
    found = read_pasted({"ps": "".join(rows).encode()}, NO_HINTS)
    assert showing("Yw8Kx", for_the_user(found) | (outputs := passed_on(found))) == []
    assert showing("Zq7Kx", outputs) == []


JOB = """
    import os, sys, memwhy
    def connect(user, word):
        return b"x" * 30_000_000
    kept = connect("admin", "UnnamedLine1")
    also = connect(user="admin", word=dict(password="NamedLine1"))
    memwhy.mark("token=NamedMark1")
    memwhy.mark("login UnnamedMark1")
    os.system("echo password=Named''Echo1 >> $MEMWHY_MARKS")
    sys.stdin.read()
"""
ARGUMENTS = (
    "-k",
    "UnnamedFlag1",
    "-p",
    "NamedFlag1",
    "--key",
    "NamedKey1",
    "--password",
    "NamedWord1",
)


def test_a_real_job_through_run_watch_and_ps(start, finish, script, tmp_path):
    supervisor = start(*script(JOB), *ARGUMENTS)
    found = wait_for_recording(
        tmp_path / "recording",
        lambda x: len(x.hosts[0].marks) and api.open(x.path).peak_sites and x,
    )
    pid = next(each.pid for each in found.processes.values() if each.is_root)
    listing = memwhy("ps", pid, "--json").stdout
    watched = memwhy("watch", "-o", tmp_path / "watched", "--for", "0.3s", pid).stdout
    run = finish(supervisor, "")
    folders = run.folder, tmp_path / "watched"
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    stored = {str(path): path.read_bytes().decode("latin-1") for path in files}
    stored |= {"ps": listing, "watch": watched, "run": run.stderr}
    assert "UnnamedFlag1" in listing
    assert not [name for name, text in stored.items() if re.search(r"Named\w+1", text)]
    for folder in folders:
        assert showing("Named", for_the_user(load([str(folder)]))) == []
        outputs = passed_on(load([str(folder)]))
        assert showing("Named", outputs) + showing("Unnamed", outputs) == []
        assert "job.py -k '***' -p '***' --key '***' --password '***'" in html.unescape(
            outputs["page"]
        )
    page = memwhy("report", run.folder, "--html", "-", "--no-mask").stdout
    assert {"UnnamedLine1", "UnnamedFlag1"} <= set(re.findall(r"\w+", page))
    assert "Named" not in page


def test_a_mark_is_masked_with_no_recorder_at_work(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMWHY_MARKS", str(tmp_path / "marks"))
    api.mark("token=hunter2")
    monkeypatch.setitem(sys.modules, "memwhy.masking.secrets", None)
    api.mark("token=hunter2")
    lines = (tmp_path / "marks").read_text().splitlines()
    assert [line.partition("\t")[0] for line in lines] == ["token=***", "step"]


def write(kind, target, source=LEAK, **options):
    if kind == "page":
        return memwhy("report", source, "--html", target, **options)
    return memwhy("export", source, "--format", kind, "-o", target, **options)


def test_an_output_replaces_only_its_own_kind(tmp_path):
    job = Job(load([str(LEAK)]))
    report, writers = (
        diagnose_job(job),
        dict(zip(FORMATS, (csv, parquet, pprof, perfetto), strict=True)),
    )
    made = {name: each.export(job, report, Mask(job.recording)) for name, each in writers.items()}
    made["page"] = report_page(job, report)
    pyarrow.parquet.write_table(pyarrow.table({"seconds": [1]}), theirs := io.BytesIO())
    others = [b"\nnotes", b"<!doctype html><title>mine</title>", b"seconds,rss\n1,2\n"]
    others += [theirs.getvalue(), gzip.compress(b"\nnotes")]
    target = tmp_path / "file"
    for kind, data in made.items():
        is_own = [writers[kind].is_own] if kind in writers else []
        for earlier in (*made.values(), *others, b""):
            target.write_bytes(earlier)
            if earlier in (data, b""):
                output.write_file(str(target), b"new", [], *is_own)
            else:
                with pytest.raises(MemwhyError, match="not an earlier output"):
                    output.write_file(str(target), b"new", [], *is_own)
            assert target.read_bytes() == (b"new" if earlier in (data, b"") else earlier)
    assert os.listdir(tmp_path) == ["file"]


def test_pasted_files_outlive_a_forgotten_name_and_a_redirection(tmp_path):
    text = PS_ROW.format(pid=7, rss=90_000, command="server")
    for name in ("h1.txt", "h2.txt"):
        (tmp_path / name).write_text(text)
    for line in ("report --html h?.txt", "report - --html h1.txt < h1.txt"):
        done = subprocess.run(
            f"{MEMWHY} {line}", shell=True, cwd=tmp_path, capture_output=True, check=False
        )
        assert (done.returncode, b"Write to another file" in done.stderr) == (2, True)
        assert (tmp_path / "h1.txt").read_text() == text


def test_no_output_replaces_its_input_or_a_file_of_a_recording(tmp_path):
    folder = next(shutil.copytree(LEAK, tmp_path / "recording").rglob("log")).parent
    (folder / "marks").touch()
    (tmp_path / "link").symlink_to(folder / "log")
    series = tmp_path / "recording" / "series.csv"
    assert write("csv", series).returncode == 0
    for source, target in ((series, series), (LEAK, folder / "marks"), (LEAK, tmp_path / "link")):
        before = target.read_bytes()
        assert write("csv", target, source).returncode == 2
        assert target.read_bytes() == before


def test_a_write_that_fails_leaves_the_earlier_page_whole(tmp_path):
    page = tmp_path / "page.html"
    assert write("page", page).returncode == 0
    before = page.read_bytes()
    line = f"ulimit -f 16; exec {MEMWHY} report {LEAK} --html page.html"
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, check=False)
    assert (done.returncode, b"File too large" in done.stderr) == (2, True)
    assert (page.read_bytes(), os.listdir(tmp_path)) == (before, ["page.html"])


def lost_in_a_library(command):
    found = replace(
        recording(process(20 + 2 * T, {site(14, package="yarl"): 2 * T})), command=command, status=0
    )
    job, none = Job(found), dict.fromkeys(("container_type", "entries", "capacity", "object_type"))
    holder = Holder(state="lost", path=(), package="yarl", share=1, processes=("job",), **none)
    report = diagnose_job(job)
    leak = replace(report.findings[0], holders=(holder,), suspect_package="yarl", remedies=())
    return job, replace(report, findings=(leak,))


def pasted_into_a_shell(line):
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    script = f'memwhy() {{ {sys.executable} -SX utf8 -c "{code}" "$@"; }}\n{line}'
    return json.loads(subprocess.check_output(["bash"], input=script.encode()))


@settings(max_examples=10, phases=[Phase.generate])
@given(st.lists(st.text(st.sampled_from("ab \n\t'\"`$\\!*<&é\x1b\u202e"), max_size=60), max_size=5))
def test_a_printed_command_can_be_pasted(words):
    command = ("python", "a long name " * 9, *words, "end")
    job, report = lost_in_a_library(command)
    page = report_page(job, report, no_mask=True).decode()
    summary = html.unescape(re.search(r"<textarea.*?>(.*)</textarea>", page, re.DOTALL)[1])
    texts = summary, plain_text(describe(report, job.recording).sections())
    lines = [next(x for x in text.split("\n") if "memwhy bisect" in x) for text in texts]
    for line in {*map(str.strip, lines), html.unescape(re.search("<pre>(.*)</pre>", page)[1])}:
        assert pasted_into_a_shell(line) == ["bisect", "package", "yarl", "--", *command]


def test_a_command_inside_a_message_is_not_wrapped():
    command = ("server", *(f"--option-{n}=it's `{n}`" for n in range(20)))
    found = replace(recording(process(20 + 2 * T, command=command)), mode="watch")
    (line,) = set(re.findall("(?m)^ +(memwhy run .*)", for_the_user(found)["text"]))
    assert pasted_into_a_shell(line) == ["run", "--", *command]


def test_a_masked_command_says_what_to_put_back():
    page = html.unescape(report_page(*lost_in_a_library(("job", "--key", "hunter"))).decode())
    assert "<pre>memwhy bisect package yarl -- job --key '***'</pre>" in page
    assert "Put back the values that <code>***</code> hides." in page
