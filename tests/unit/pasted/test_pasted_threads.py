"""Whole threads: prose, several runs, package lists and errors in one text."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, memwhy
from support.pasting import GIB, KIB, MIB, caveats, recording_of, report_of, sample

import memwhy as api
from memwhy.errors import MemwhyError
from memwhy.pasted import read_pasted
from memwhy.runtimes.jvm.counters import counters_of

THREADS = ROOT / "tests" / "data" / "threads"


def rows(template, first_mib, gain_mib, count=20, start=0):
    steps = range(start, start + count)
    return "".join(f"{template.format(i=i, mib=first_mib + gain_mib * i)}\n" for i in steps)


def runs_in(report):
    return [(run.label, run.verdict) for run in report.thread.runs]


def test_a_run_that_leaks_and_the_fixed_one_are_both_shown():
    report = api.open(THREADS / "runs-and-a-fix.txt")
    assert report.findings[0].bytes_per_step == pytest.approx(2 * 6.4e6, rel=0.02)
    assert runs_in(report) == [
        ("This is what the job prints", "problem"),
        ("After an upgrade of numpy and nothing else", "healthy"),
    ]
    assert [run.lines for run in report.thread.runs] == [((6, 29), (34, 38)), ((43, 66),)]
    assert [each.verdict for each in report.thread.comparisons] == ["improvement"]
    assert "Read: lines 6-29, 34-38, 43-66." in str(report)


def test_snapshots_of_two_versions_are_compared_and_not_added_up():
    report = api.open(THREADS / "two-versions.txt")
    assert "speech-server went from 1.5 GiB to 901 MiB an instance" in report.summary
    assert (report.verdict, len(report.processes)) == ("inconclusive", 8)


LOG, TABLE = "step {i} rss={mib}MiB", "{i},{mib}"
LEAKING, LEVEL = rows(LOG, 100, 10), rows(LOG, 100, 0)


@pytest.mark.parametrize(
    "between",
    [
        "\nAnd this is with the fix:\n\n",
        "with the fix it stays level\n",
        "```\n```\n",
        "me@box:~/job$ python train.py\n",
        "\nnumpy 1.23\n",
        "\n### Fixed\n",
        "fixed\n",
        "\n",
    ],
)
@pytest.mark.parametrize("template", [LOG, "rss={mib}MiB", "10:{i:02}:00 memory is {mib} MiB"])
def test_two_runs_are_never_joined(between, template):
    report = report_of(rows(template, 100, 10) + between + rows(template, 100, 0))
    assert [run.verdict for run in report.thread.runs] == ["problem", "healthy"]


@pytest.mark.parametrize(
    "text",
    [
        LEVEL + LEAKING,
        LEVEL + textwrap.indent(LEAKING, "> "),
        f"step,rss_mib\n{rows(TABLE, 100, 0)}\nstep,rss_mib\n{rows(TABLE, 100, 10)}",
        f"step,rss_mib\n{rows(TABLE, 100, 0)}\nThen, on the new one:\n{rows(TABLE, 100, 10)}",
        f"{rows('2026-03-01 10:{i:02}:00 rss={mib}MiB', 100, 0)}\nAfter the upgrade:\n"
        + rows("2026-03-02 09:{i:02}:00 rss={mib}MiB", 100, 10),
    ],
)
def test_the_worst_run_is_reported_first(text):
    report = report_of(text)
    assert (report.verdict, report.thread.lead, report.peak_bytes) == ("problem", 1, 290 * MIB)
    assert report.thread.comparisons[0].verdict == "regression"


@pytest.mark.parametrize("template", [LOG, "rss={mib}MiB"])
@pytest.mark.parametrize("between", ["Saving the model now.\n", "```\nand a little later:\n```\n"])
def test_a_series_that_goes_on_after_a_remark_stays_one(template, between):
    text = rows(template, 100, 10) + between + rows(template, 100, 10, start=20)
    (process,) = recording_of(text).processes.values()
    assert len(process.memory) == 40


def test_snapshots_in_a_loop_are_one_series():
    report = report_of(rows("$ ps -o pid,rss,cmd 7\nPID RSS CMD\n7 {mib}000 api\n", 100, 10))
    assert (report.findings[0].kind, len(report.thread.runs)) == ("leak", 1)


def test_snapshots_under_the_names_of_versions_are_no_series():
    report = report_of(rows("Version 1.{i}:\nPID RSS CMD\n7 {mib}000 api\n", 100, 50, count=4))
    assert [run.label for run in report.thread.runs] == [f"Version 1.{i}" for i in range(4)]


@pytest.mark.parametrize("between", ["\n", "new\n", "\n1.9.0\n", "\nUsing marian 1.9\n\n"])
def test_two_listings_need_no_sentence_between_them(between):
    report = report_of(sample("ps-marian-1.7.6.txt") + between + sample("ps-marian-1.9.0.txt"))
    assert "went from 881 MiB to 1.4 GiB" in report.summary


def test_the_packages_that_differ_are_named():
    old, new = "numpy==1.22.0\nscipy==1.9.0\n", "numpy==1.23.1\nscipy==1.9.0\n"
    for text in (
        f"Here:\n{LEAKING}\nI have:\n{old}\nThere:\n{LEVEL}\nThey have:\n{new}",
        f"Here:\n{LEAKING}\nThere:\n{LEVEL}\nI have:\n{old}\nThey have:\n{new}",
    ):
        (comparison,) = report_of(text).thread.comparisons
        assert [tuple(vars(x).values()) for x in comparison.packages] == [
            ("numpy", "1.22.0", "1.23.1")
        ]


def test_two_lists_of_packages_alone_are_compared():
    report = report_of("Mine:\nnumpy==1.22.0\n\nAnd this is yours:\nnumpy==1.23.1\n")
    assert "1 of them differ" in report.summary


@pytest.mark.parametrize("line_end", ["\n", " "])
@pytest.mark.parametrize("between", ["\n\n**-- leaking --**\n", "\n"])
def test_two_meminfos_are_compared(line_end, between):
    before, after = (
        sample(f"meminfo-{x}.txt").replace("\n", line_end) for x in ("before", "after")
    )
    assert "led by shared memory (+16 GiB)" in report_of(before + between + after).summary


@pytest.mark.parametrize("name", ["proc-meminfo.txt", "free-h.txt"])
def test_a_table_that_is_collapsed_into_one_line(name):
    assert report_of(" ".join(sample(name).split())) == report_of(sample(name))


def test_a_label_is_masked():
    text = f"I ran it with --token=hunter2secret like this:\n{LEAKING}\nAnd without:\n{LEVEL}"
    label = report_of(text).thread.runs[0].label
    assert label.startswith("I ran it with --token=")
    assert "hunter2" not in label


def test_a_label_stays_text_in_the_page(tmp_path):
    (tmp_path / "thread").write_text(f"See <img src=x onerror=1> here:\n{LEAKING}\nNow:\n{LEVEL}")
    page = memwhy("report", "--html", "-", tmp_path / "thread").stdout
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page


def test_a_block_that_is_refused_is_named_and_forbids_healthy():
    report = report_of(f"{LEVEL}\nThe other run is this:\nseconds,memory\n{rows(TABLE, 100, 10)}")
    assert report.verdict == "inconclusive"
    assert "was not read: `memory` has no unit" in caveats(report)
    assert (24, 43) in [each.lines for each in report.thread.unread]


def test_an_error_beside_several_runs_is_a_part_of_its_own():
    error = "java.lang.OutOfMemoryError: Java heap space\n"
    report = report_of(f"{LEVEL}\nWith the update:\n{LEAKING}\nIt ends with this:\n{error}")
    assert (report.findings[0].kind, report.thread.lead) == ("out-of-memory", 2)
    assert runs_in(report)[1:] == [("With the update", "problem"), ("It ends with this", "problem")]
    assert "memwhy run" in report.thread.runs[1].advice


def test_files_with_several_runs_are_not_merged():
    with pytest.raises(MemwhyError, match="several runs"):
        read_pasted({"a": LEVEL.encode(), "b": (LEVEL + LEAKING).encode()})


STAGES = ["start", "load", "parse", "index", "train", "score", "save", "upload", "sum", "end"]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{name} memory: {100 * at} MiB\n" for at, name in enumerate(STAGES, 1)),
        "stage,rss_mib\n" + "".join(f"{name},{100 * at}\n" for at, name in enumerate(STAGES, 1)),
    ],
)
def test_rows_with_different_labels_are_categories(text):
    report = report_of(text)
    assert (report.verdict, report.findings, report.peak_bytes) == ("inconclusive", (), 1000 * MIB)
    assert "largest sizes are: end" in report.summary


def test_a_loop_over_files_is_still_a_series():
    text = "".join(
        f"Read {name}.txt, memory is {100 * n} MiB\n" for n, name in enumerate(STAGES * 2, 1)
    )
    assert report_of(text).findings[0].kind == "leak"


@pytest.mark.parametrize("gain_mib", [0, 10])
def test_a_pid_that_comes_again_is_a_new_reading(gain_mib):
    text = rows("ops 51 3.9 0.4 920110 {mib}000 pts/3 Sl+ 14:05 11:{i:02} ./capture", 70, gain_mib)
    assert report_of(text).verdict == ("problem" if gain_mib else "healthy")


def test_a_total_above_the_hosts_memory_is_not_given():
    report = report_of(rows("app 1{i} 0.1 25.0 9000000 4000000 ? S 09:00 0:01 server", 0, 0, 12))
    assert (report.peak_bytes, len(report.processes)) == (None, 12)
    assert "more than the host's 15 GiB" in caveats(report)


def test_a_process_above_the_hosts_memory_is_a_misreading():
    report = report_of(sample("free-h.txt") + rows("step {i} rss={mib}GiB", 100, 10))
    assert (report.verdict, report.findings, report.peak_bytes) == ("inconclusive", (), None)
    assert "--unit" in report.summary


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        (rows("mem = {mib} Mo", 300, 0), 300e6),
        (rows("mem = {mib},5 Go", 3, 0), 3.5e9),
        (rows("rss: {mib}Ko, 3 Go routines", 300, 0), 300 * KIB),
        (rows("mem = {mib} Gio", 3, 0), 3 * GIB),
        ("step;RSS (Mo)\n" + rows("{i};{mib}", 300, 0), 300e6),
    ],
)
def test_french_units(text, size_bytes):
    assert report_of(text).peak_bytes == size_bytes


@pytest.mark.parametrize(("container", "is_told"), [("2.5GiB", True), ("320MiB", False)])
def test_a_container_that_is_far_larger_than_its_processes(container, is_told):
    report = report_of(
        f"$ docker stats\nNAME MEM USAGE / LIMIT\nweb {container} / 8GiB\n\nBut inside it:\n\n"
        "PID RSS CMD\n1 204800 chrome\n8 102400 python\n"
    )
    assert report.peak_bytes == (2.5 * GIB if is_told else 320 * MIB)
    assert ("page cache, tmpfs files or kernel memory" in report.summary) == is_told


VALGRIND = "==71== HEAP SUMMARY:\n" + rows("==71== in use at exit: {mib},000 bytes", 100, 10)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (VALGRIND, "valgrind"),
        ("==9==ERROR: LeakSanitizer: detected memory leaks\n", "LeakSanitizer"),
        (rows("mem.py:{i}: size={mib} KiB, count=9, average=1 KiB", 100, 10), "tracemalloc"),
        ("flat flat% sum% cum cum%\n512MB 50% 50% 512MB 50% main.load\n", "pprof"),
        ("r b swpd free buff cache\n1 0 0 9000 100 2000\n", "vmstat"),
    ],
)
def test_an_unsupported_tool_is_refused_by_name(text, name):
    with pytest.raises(MemwhyError, match=f"does not read the output of {name}"):
        report_of(text)
    report = report_of(f"{LEAKING}\n{text}")
    assert (report.peak_bytes, f"output of {name}" in caveats(report)) == (290 * MIB, True)


# With what each shows. Blocks that show the same may rightly go on one series, or stand for each
# other, as `top` and `pmap` of one pid do.
TABLES = {
    "ps-aux.txt": {"workload"},
    "ps-marian-1.7.6.txt": {"marian"},
    "ps-aux-repeated.txt": {"workload"},
    "smem.txt": {"gunicorn"},
    "top-b.txt": {"workload", "host"},
    "top-threads.txt": {"threads", "host"},
    "docker-stats.txt": {"docker"},
    "kubectl-top-repeated.txt": {"pods"},
    "pmap-x.txt": {"workload"},
    "proc-meminfo.txt": {"host"},
    "free-h.txt": {"host"},
    "jstat-gc.txt": {"jstat"},
    "gc-parallel-level.txt": {"gc"},
    "native-memory.txt": {"jvm"},
    "grafana-formatted.csv": {"services"},
    "psrecord-plain.txt": {"psrecord"},
    "ranks-one-leaks.csv": {"ranks"},
    "log-lines.txt": {"trainer"},
    "seff.txt": {"slurm"},
    "pip-list.txt": {"packages"},
}
PROSE = st.sampled_from(
    [
        "Hello, my job runs out of memory after 3 hours.",
        "It starts at 200 MB, and memory is 4 GB at the end.",
        "We use version 2.1, on a host with 16 GB of RAM",
        "Each step, the memory used grows by 10 MiB.",
        "1, 2 and 3 were fine, but this one is not.",
        "## Steps to reproduce",
        "**What I see:**",
        "> Does it happen with 1.4 too?",
        "Thanks!",
        "me@box:~$ cat notes.txt",
        "",
    ]
)
OTHERS = st.sampled_from(sorted(TABLES)).map(lambda name: f"```\n{sample(name)}```")
AROUND = st.lists(st.one_of(PROSE, PROSE, OTHERS), max_size=4)


def readings(text):
    """Of each process, host and list of packages in any run: what it is, and its figures."""
    first, found = read_pasted({"text": text.encode()}), []
    for run in (first, *first.pasted.others):
        (host,) = run.hosts
        for each in host.processes:
            sizes = [each.memory.high.tolist(), counters_of(each).high.tolist()]
            times = (each.memory if len(each.memory) else counters_of(each)).start_s
            found.append((each.pid, each.command, sizes, (times - times[:1]).tolist()))
        found += [each.pip for each in host.environments]
        found += [host.usage.high.tolist()] if len(host.usage) else []
    return found


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(TABLES)), AROUND, AROUND, st.sampled_from(["fence", "quote", "bare"]))
def test_prose_around_a_table_never_changes_what_is_read_from_it(name, above, below, form):
    table = sample(name)
    kin = [f"```\n{sample(other)}```" for other, shows in TABLES.items() if shows & TABLES[name]]
    above, below = ([each for each in side if each not in kin] for side in (above, below))
    shown = {"fence": f"```\n{table}```", "quote": textwrap.indent(table, "> "), "bare": table}
    whole = readings("\n".join([*above, shown[form].rstrip("\n"), *below]))
    assert [each for each in readings(table) if each not in whole] == []
