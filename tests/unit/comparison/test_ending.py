"""How a job ended, and what that does to `compare` and `check`."""

from dataclasses import replace

import pytest
from support.synthetic import MIB, T, host, process, recording

from memwhy.comparison.gate import check
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.diagnose.report.ending import ending_of
from memwhy.model.recording import Recording
from memwhy.model.report import Finding

INT, KILL, SEGV, TERM = 2, 9, 11, 15


def code(number):
    return number << 8


def run(status, size=100, *others, command=("job",), times=T, **options):
    root = process(size, is_root=True, has_ended=True, status=status, command=command, times=times)
    return replace(recording(root, *others, **options), status=status, command=command)


@pytest.mark.parametrize(
    ("status", "how", "words"),
    [
        (code(1), "failed", "The job exited with status 1 after 60 s."),
        (SEGV | 0x80, "failed", "The job crashed with SIGSEGV after 60 s."),
        (KILL, "failed", "The job was killed by SIGKILL after 60 s."),
        (code(137), "failed", "The job exited with status 137 (as for SIGKILL) after 60 s."),
        (40, "failed", "The job was killed by signal 40 after 60 s."),
        (TERM, "interrupted", "The job was interrupted by SIGTERM after 60 s."),
        (code(130), "interrupted", "The job exited with status 130 (as for SIGINT) after 60 s."),
        (0, "success", None),
    ],
)
def test_an_ending_is_put_in_words(status, how, words):
    ending = ending_of(run(status), ())
    assert (ending.how, ending.summary) == (how, words)


@pytest.mark.parametrize(
    ("program", "status", "stopped_s", "how"),
    [
        ("job", TERM, 59, "stopped"),
        ("java", code(143), 59, "stopped"),
        ("job", 0, 59, "stopped"),
        ("job", SEGV, 59, "failed"),
        ("job", code(1), 59, "failed"),
        ("job", KILL, 59, "failed"),
        ("job", KILL, 29, "stopped"),
        ("/opt/bin/mpiexec", code(15), 59, "stopped"),
        ("mpiexec", code(139), 59, "failed"),
    ],
)
def test_for_excuses_only_the_signal_that_it_sent(program, status, stopped_s, how):
    assert ending_of(run(status, command=(program,), stopped_s=stopped_s), ()).how == how


def test_a_failure_that_a_shell_hides():
    def script(status, shell="sh", **options):
        work = process(90, label="work", parent="job", has_ended=True, status=status)
        own = TERM if options else 0
        return ending_of(run(own, 1, work, command=(shell, "-c"), **options), ())

    assert script(code(1)).summary.startswith("work exited with status 1")
    assert script(SEGV, stopped_s=59).how == "failed"
    assert script(code(1), stopped_s=59).how == "stopped"
    assert script(KILL).how == script(code(1), "pytest").how == "success"


def test_a_child_that_crashed_before_the_job_failed_is_named():
    work = process(90, label="work", parent="job", has_ended=True, status=SEGV)
    summary = ending_of(run(code(1), 1, work), ()).summary
    assert summary.endswith("status 1 after 60 s. Before that, work crashed with SIGSEGV.")


@pytest.mark.parametrize(("status", "how"), [(SEGV, "failed"), (TERM, "interrupted")])
def test_a_status_that_was_seen_under_watch(status, how):
    assert ending_of(replace(run(status), mode="watch", status=None), ()).how == how


def test_the_first_rank_to_fail_is_named():
    def rank(number, status, times):
        label = f"rank {number}"
        fields = {"host": label, "is_root": True, "status": status, "times": times}
        return host(process(50, label=label, **fields), name=label)

    ending = ending_of(Recording((rank(0, KILL, T), rank(1, SEGV, T[:-2])), status=KILL), ())
    assert (ending.signal, ending.summary) == (SEGV, "rank 1 crashed with SIGSEGV after 60 s.")


def test_sources_that_have_no_status():
    def how(mode, has_ended=False, findings=(), **options):
        job = process(50, has_ended=has_ended)
        return ending_of(replace(recording(job, **options), mode=mode), findings).how

    death = Finding(
        severity="problem", kind="out-of-memory", memory="heap", processes=(), summary="", advice=""
    )
    assert how("run", is_live=True) == how("watch") == how("ps") == "running"
    assert how("run") == how("pasted") == how("watch", has_ended=True) == "unknown"
    assert how("pasted", findings=[death]) == "out-of-memory"


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (run(0, 100), run(code(1), 10), "inconclusive"),
        (run(code(1), 10), run(0, 100), "inconclusive"),
        (run(0, 100), run(SEGV, 100), "inconclusive"),
        (run(0, 100), run(SEGV, 200), "regression"),
        (run(0, 100), run(TERM, 10), "inconclusive"),
        (run(INT, 100), run(INT, 10), "improvement"),
        (run(INT, 100), run(INT, 10, times=T / 60), "inconclusive"),
        (run(0, 100), run(TERM, 10, times=T / 4, stopped_s=15), "inconclusive"),
        (run(TERM, 100, stopped_s=60), run(TERM, 10, times=T / 4, stopped_s=15), "improvement"),
        (run(0, 100), run(None, 10, gaps=("unfinished",)), "inconclusive"),
    ],
)
def test_only_a_complete_run_can_count_as_smaller(before, after, verdict):
    assert compare(Side(before), Side(after)).verdict == verdict


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (run(code(1)), "exited with status 1"),
        (run(TERM), "interrupted by SIGTERM"),
        (run(None, gaps=("unfinished",)), "stops after 60 s"),
        (run(0, gaps=("write-failed",)), "full disk"),
        (run(0, gaps=("damaged",)), "damaged"),
    ],
)
def test_an_incomplete_run_can_fail_check_but_never_pass_it(job, words):
    side, whole = Side(job), Side(run(0))
    for gate in (check(side, None, None), check(side, 200 * MIB, None), check(side, None, whole)):
        assert (gate.status, words in gate.reasons[0].text) == (2, True)
    assert check(whole, None, side).status == 2
    assert check(side, 50 * MIB, None).status == 1


def test_a_job_that_still_runs_is_judged_up_to_now():
    gate = check(Side(run(None, gaps=("unfinished",), is_live=True)), 200 * MIB, None)
    assert (gate.status, gate.reasons[-1].word) == (0, "so far")
