"""`memwhy bisect git` on small real repositories."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from support import MEMWHY, PROGRAMS, functions, is_running, memwhy, wait_for, wait_for_process
from support.bisecting import bisect, commit, culprits, git, holding, settings, snapshot


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "project").mkdir()
    git(folder, "init", "-q", "-b", "main")
    return folder


def history(folder, sizes):
    """None stands for a commit that does not run."""
    (folder / "job.py").write_text("import library")  # not committed
    return [
        commit(folder, f"step {n}", {"library.py": holding(size) if size else "raise OSError"})
        for n, size in enumerate(sizes)
    ]


def search(folder, good, bad, *flags):
    arguments = ["git", "--good", good, "--bad", bad, *flags, "--", sys.executable, "job.py"]
    return bisect(folder.parent, *arguments, cwd=folder)


# Holds back the SIGTERM of `--for` until the server has made its allocations, however slow that is,
# and has read the FIFO named GATE, if there is one.
ALLOCATES_FIRST = """
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>
static sigset_t all, none;
static int blocked = (sigfillset(&all), sigprocmask(SIG_BLOCK, &all, &none));
#define pause() (!read(open(GATE, O_RDONLY), &all, 1), sigsuspend(&none))
"""


def hold_until_recorded(gate, least_bytes):
    """Keep each trial that reads the FIFO `gate` alive until its sites are in its recording."""

    def serve():
        while True:
            with gate.open("w"):
                trials = gate.parent.glob("cache/memwhy/bisect/*/trial-*")
                trial = max(trials, key=lambda path: int(path.name.removeprefix("trial-")))
                wait_for_process(
                    trial, lambda p: len(p.sites) and p.sites.low[-1].sum() > least_bytes
                )
                # The next writer must not meet this trial's reader.
                gate.unlink()
                os.mkfifo(gate)

    os.mkfifo(gate)
    threading.Thread(target=serve, daemon=True).start()


def test_an_unused_handle_among_64_commits_of_which_some_do_not_build(repository, tmp_path):
    server = ALLOCATES_FIRST + (PROGRAMS / "server.cc").read_text()
    # The sites in the answer come from the culprit and its neighbour.
    hold_until_recorded(tmp_path / "gate40", least_bytes=30e6)
    hold_until_recorded(tmp_path / "gate41", least_bytes=200e6)

    def source(n):
        lines = ["\n" * n, f'#define GATE "{tmp_path}/gate{n}"']
        if n >= 41:
            lines.append("#define UNUSED_HANDLE")
        if n in (7, 8, 30, 31, 32, 47, 55):
            lines.append("#error broken")
        return "\n".join([*lines, server])

    commits = [commit(repository, f"change {n}", {"server.cc": source(n)}) for n in range(64)]
    (repository / "server.cc").write_text("work in progress")
    before = snapshot(repository)
    result = bisect(
        repository.parent,
        *("git", "--good", commits[0], "--bad", "main", "--for", "0.5s"),
        *("--build", "c++ -O1 -g server.cc -o server", "--", "./server"),
        cwd=repository,
    )
    assert (culprits(result), result["direction"]) == ([("commit", commits[41])], "introduced")
    assert result["is_confirmed"]
    assert len(result["trials"]) <= 12
    assert "skipped" in [trial["outcome"] for trial in result["trials"]]
    assert "create_sparse_handle()" in functions(result["sites"][0])
    assert snapshot(repository) == before


def test_a_commit_on_a_merged_branch(repository):
    (first,) = history(repository, [1])
    git(repository, "checkout", "-qb", "topic")
    *_, culprit, _ = history(repository, [2, 90, 91])
    git(repository, "checkout", "-q", "main")
    commit(repository, "elsewhere", {"notes": "text"})
    git(repository, "merge", "-q", "--no-edit", "topic")
    assert culprits(search(repository, first, "HEAD")) == [("commit", culprit)]


def test_a_newer_good_commit_means_a_fix(repository):
    commits = history(repository, [90, 90, 1, 1])
    result = search(repository, commits[-1], commits[0])
    assert (result["direction"], culprits(result)) == ("fixed", [("commit", commits[2])])


def test_skips_that_hide_the_culprit_give_a_range(repository):
    commits = history(repository, [1, 1, None, None, 90, 90])
    result = search(repository, commits[0], commits[-1])
    assert result["is_range"]
    assert culprits(result) == [("commit", each) for each in commits[2:5]]


def test_a_trial_halfway_between_the_ends_is_repeated_and_only_partly_blamed(repository):
    commits = history(repository, [1, 50, 100])
    result = search(repository, commits[0], commits[-1])
    assert [trial["value"] for trial in result["trials"]].count(commits[1]) == 3
    assert culprits(result) == [("commit", commits[1])]
    assert "the rest has another cause" in result["summary"]


@pytest.mark.parametrize(
    ("sizes", "words"), [([9, 9, 9], "do not differ"), ([90, 9, 9], "swapped")]
)
def test_ends_that_do_not_differ_stop_the_search(repository, sizes, words):
    commits = history(repository, sizes)
    result = search(repository, commits[0], commits[-1])
    assert (result["culprits"], result["direction"], len(result["trials"])) == ([], None, 2)
    assert words in result["summary"]


def test_ctrl_c_cleans_up_and_the_same_command_resumes(repository, tmp_path):
    commits = history(repository, [1, 1, 90, 90])
    starts = tmp_path / "starts"
    (repository / "job.py").write_text(
        "import library, os, time\n"
        f"print(os.getpid(), file=open({str(starts)!r}, 'a'), flush=True)\n"
        f"if len(open({str(starts)!r}).readlines()) == 3: time.sleep(200)"
    )
    ends = ["--good", commits[0], "--bad", commits[-1]]
    command = [MEMWHY, "bisect", "git", *ends, "--json", "--", sys.executable, "job.py"]
    options = {"cwd": repository, "env": settings(tmp_path), "text": True}
    first = subprocess.Popen(command, stderr=subprocess.PIPE, **options)
    wait_for(lambda: starts.exists() and len(starts.read_text().split()) == 3)
    first.send_signal(signal.SIGINT)
    assert "resumes" in first.communicate()[1]
    assert first.returncode == 130
    wait_for(lambda: not is_running(int(starts.read_text().split()[-1])))
    assert not list(tmp_path.glob("cache/memwhy/bisect/*/scratch"))
    result = json.loads(subprocess.check_output(command, **options))
    assert culprits(result) == [("commit", commits[2])]
    assert len(starts.read_text().split()) == len(result["trials"]) + 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--good", "v9", "--bad", "HEAD", "--", "true"], "'v9' is not a commit"),
        (["--good", "HEAD", "--bad", "main", "--", "true"], "the same commit"),
        (["--good", "HEAD~", "--bad", "HEAD"], "no command"),
        (["--good", "HEAD~", "--bad", "HEAD", "python"], "put `--` before"),
        (["--good", "HEAD~", "--bad", "HEAD", "--", "pyhton"], "command not found"),
        (["--good", "HEAD~", "--bad", "HEAD", "--build", "false", "--", "true"], "build failed"),
    ],
)
def test_bad_use_is_named(repository, tmp_path, arguments, words):
    history(repository, [1, 1])
    done = memwhy("bisect", "git", *arguments, cwd=repository, env=settings(tmp_path))
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr.splitlines()[-1]
