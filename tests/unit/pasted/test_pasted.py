"""Tool output as people paste it. The figures of Marian, TensorFlow Java and mpi4py are from their
public bug reports, with names and paths replaced."""

import json

import pytest
from support import ROOT, memwhy

import memwhy as api
from memwhy.pasted import MAX_BYTES
from memwhy.render.json import render_json
from memwhy.sources import load

PASTED = ROOT / "tests" / "data" / "pasted"
FILES = sorted(path.name for path in PASTED.iterdir())
KIB, GIB = 1 << 10, 1 << 30


def compare(before, after):
    return api.compare(PASTED / before, PASTED / after)


@pytest.mark.parametrize(
    ("before", "after", "verdict", "sizes", "medians_kib"),
    [
        ("ps-marian-1.7.6", "ps-marian-1.9.0", "regression", (12, 13), (902_208, 1_498_732)),
        ("ps-marian-1.9.0", "ps-marian-1.7.6", "improvement", (13, 12), (1_498_732, 902_208)),
        ("ps-marian-1.7.6-again", "ps-marian-1.9.1", "same", None, (935_010, 979_262)),
        ("ps-free-cuda10", "ps-free-cuda11", "regression", (13, 13), (736_992, 913_672)),
    ],
)
def test_two_listings_of_many_processes_are_compared(before, after, verdict, sizes, medians_kib):
    comparison = compare(f"{before}.txt", f"{after}.txt")
    (group,) = comparison.groups
    assert (comparison.verdict, group.name) == (verdict, "marian-server")
    assert (group.before_bytes / KIB, group.after_bytes / KIB) == medians_kib
    assert sizes in (None, (group.before_size, group.after_size))


def test_available_memory_beside_the_processes():
    host = compare("ps-free-cuda10.txt", "ps-free-cuda11.txt").host
    available = host.before_available_bytes / GIB, host.after_available_bytes / GIB
    assert available == pytest.approx((8.8, 2.1), abs=0.06)


def test_shared_memory_is_not_taken_for_cache():
    comparison = compare("meminfo-before.txt", "meminfo-after.txt")
    assert comparison.verdict == "regression"
    assert next(iter(comparison.memory)) == "shared"
    assert comparison.memory["shared"] == 16_694_132 * KIB
    assert comparison.memory["heap"] == 4_642_308 * KIB
    assert "cannot be reclaimed" in comparison.summary


def test_a_series_may_count_steps_instead_of_time():
    report = api.open(PASTED / "ranks-one-leaks.csv")
    (leak,) = (each for each in report.findings if each.severity == "problem")
    assert [each.label for each in report.processes if each.id in leak.processes] == ["rank 0"]
    assert (leak.bytes_per_step, leak.bytes_per_second) == (pytest.approx(8000, rel=0.1), None)
    assert api.open(PASTED / "ranks-warm-up-only.csv").verdict == "healthy"


@pytest.mark.parametrize(
    ("name", "count", "pid", "field", "value"),
    [
        ("ps-aux.txt", 9, 16072, "rss_bytes", 12_688 * KIB),
        ("ps-pid-rss-cmd.txt", 9, 16072, "rss_bytes", 12_688 * KIB),
        ("pmap-x.txt", 1, 16087, "rss_bytes", 16_316 * KIB),
        ("proc-smaps-rollup.txt", 1, None, "pss_bytes", 8773 * KIB),
    ],
)
def test_one_snapshot_gives_figures_and_no_verdict(name, count, pid, field, value):
    report = api.open(PASTED / name)
    assert (report.verdict, len(report.processes)) == ("inconclusive", count)
    assert [getattr(each, field) for each in report.processes if pid in (None, each.pid)] == [value]


@pytest.mark.parametrize(
    ("name", "total", "available"),
    [("free-h.txt", 23 * GIB, 22 * GIB), ("proc-meminfo.txt", 25_273_536_512, 24_009_129_984)],
)
def test_a_hosts_memory_is_read(name, total, available):
    report = api.open(PASTED / name)
    assert (report.hosts[0].total_bytes, report.hosts[0].available_bytes) == (total, available)
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("name", "count", "points"),
    [
        ("ps-aux-repeated.txt", 9, 6),
        ("top-b.txt", 9, 6),
        ("psrecord.csv", 1, 23),
        ("psrecord-plain.txt", 1, 23),
        ("mprof-multiprocess.dat", 9, None),
    ],
)
def test_a_series_for_each_process(name, count, points):
    processes = load([str(PASTED / name)]).processes.values()
    assert len(processes) == count
    assert all(
        len(each.memory) == points if points else len(each.memory) > 10 for each in processes
    )


def test_package_lists_are_read():
    added = compare("pip-freeze.txt", "pip-list.txt").changes
    assert [(each.name, each.before) for each in added] == [("pip", None), ("setuptools", None)]
    assert not compare("micromamba-list.txt", "micromamba-env-export.yml").changes


@pytest.mark.parametrize("name", FILES)
def test_encoding_and_line_ends_do_not_change_the_result(name, tmp_path):
    text, clean = (PASTED / name).read_text(), render_json(api.open(PASTED / name))
    variants = [
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        ("\x1b[32m" + text.replace("\n", "\x1b[0m\n", 1)).encode(),
        text.encode("utf-16-le"),
        f"Größe der Prozesse\n{text}".encode("cp1252", "replace"),
        f"Here is what I see:\n\n```\n{text.rstrip()}\n```\n\n".encode(),
        f"me@box:~$ cat saved\n{text}".encode(),
    ]
    for variant in variants:
        (tmp_path / name).write_bytes(variant)
        assert render_json(api.open(tmp_path / name)) == clean, variant[:60]


@pytest.mark.parametrize("name", ["psrecord.csv", "ranks-one-leaks.csv"])
def test_semicolons_and_decimal_commas(name, tmp_path):
    text = (PASTED / name).read_text().replace(",", ";").replace(".", ",")
    (tmp_path / name).write_text(text)
    assert render_json(api.open(tmp_path / name)) == render_json(api.open(PASTED / name))


def test_text_is_read_from_stdin():
    done = memwhy("report", "--json", "-", input=(PASTED / "ranks-one-leaks.csv").read_text())
    assert json.loads(done.stdout)["verdict"] == "problem"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("Dear all,\nmy job leaks.\n", "format"),
        ("step,memory\n1,10\n2,20\n3,30\n", "unit"),
    ],
)
def test_what_cannot_be_read_is_named(text, words):
    done = memwhy("report", "-", input=text)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_a_heading_with_no_figures_is_unknown_and_not_zero(tmp_path):
    (tmp_path / "cut").write_text("5650-7fff ---p 00000000 00:00 0 [rollup]\nPss: 877 kB\n")
    assert api.open(tmp_path / "cut").peak_bytes is None


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1000 * MAX_BYTES)
    assert "32 MiB" in memwhy("report", tmp_path / "huge").stderr
