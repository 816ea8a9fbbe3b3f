"""--on-problem and --metrics: verdicts while the job runs."""

import json
import os
import signal
import socket
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import MEMWHY, MIB, is_running, memwhy, wait_for

# Its marks give a verdict in a few seconds. It leaks only as fast as it is allowed to run.
LEAKS = """
    import memwhy, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("checkpoint", len(kept) * 500_000)))
    kept = []
    while len(kept) < 1000:
        kept.append(b"x" * 500_000)
        memwhy.mark("step")
        time.sleep(0.08)
"""


def samples(text):
    families = text_string_to_metric_families(text)
    return {
        (each.name, *(v for k, v in each.labels.items() if k != "service")): each.value
        for family in families
        for each in family.samples
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_leaking_job_gets_its_hook_and_checkpoints_before_the_limit(record, script, tmp_path):
    hook = (
        "cp m.prom $MEMWHY_EVENT.prom; cat >$MEMWHY_EVENT.json; echo $MEMWHY_EVENT >>events;"
        "test $MEMWHY_EVENT = problem || kill -USR1 $MEMWHY_PID"
    )
    flags = ["--limit", "180M", "--hold", "0s", "--on-problem", hook, "--metrics", "m.prom"]
    run = record(*script(LEAKS), "$(touch injected)", flags=flags)
    assert (run.status, int(run.stdout.split()[1]) < 160 * MIB) == (0, True)
    assert sorted((tmp_path / "events").read_text().split()) == ["limit", "problem"]
    assert (run.stderr.count("memwhy: PROBLEM"), len(run.labels)) == (1, 1)
    assert not (tmp_path / "injected").exists()
    (leak,) = (
        each
        for each in json.loads((tmp_path / "problem.json").read_text())["findings"]
        if each["severity"] == "problem"
    )
    assert leak["kind"] == "leak"
    then = samples((tmp_path / "problem.prom").read_text())
    assert (then["memwhy_verdict", "problem"], then["memwhy_recording",]) == (1, 1)
    assert 0 < then["memwhy_seconds_to_limit",] < 600
    assert 0 < then["memwhy_growth_bytes_per_second",] < 10 * MIB
    assert then["memwhy_memory_bytes", "traced"] > 4 * MIB
    assert samples((tmp_path / "m.prom").read_text())["memwhy_recording",] == 0


def test_a_hook_that_floods_and_hangs_harms_nothing(start, finish, script, tmp_path):
    port = free_port()
    hook = "(sleep 100 & echo $! >orphan); echo $$ >hook; exec yes"
    flags = ["--hold", "0s", "--on-problem", hook, "--metrics", f"127.0.0.1:{port}"]
    with (tmp_path / "stderr").open("w") as stderr:
        supervisor = start(*script(LEAKS), flags=flags, stderr=stderr)
    hook_pid = int(wait_for(lambda: (path := tmp_path / "hook").exists() and path.read_text()))
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def read_s():
            found = samples(opener.open(f"http://127.0.0.1:{port}/metrics").read().decode())
            assert found["memwhy_verdict", "problem"] == 1
            return found["memwhy_last_reading_timestamp_seconds",]

        first_s = read_s()
        wait_for(lambda: read_s() > first_s)
        supervisor.send_signal(signal.SIGUSR1)
        run = finish(supervisor)
        assert (run.status, len(run.labels), is_running(hook_pid)) == (0, 1, True)
        assert (tmp_path / "stderr").stat().st_size < MIB
        socket.create_server(("127.0.0.1", port)).close()
    finally:
        os.killpg(hook_pid, signal.SIGKILL)


STOPS_LEAKING = """
    import os, time
    kept = []
    while not os.path.exists("resolved"):
        kept.clear() if os.path.exists("problem") else kept.append(b"x" * 200_000)
        sum(range(20_000))
        time.sleep(0.05)
"""


def test_a_page_and_its_end_have_the_same_id(record, script, tmp_path):
    hook = 'echo "$MEMWHY_PAGE" >>$MEMWHY_EVENT'
    flags = ["--for", "120s", "--hold", "2s", "--on-problem", hook, "--on-resolved", hook]
    run = record(*script(STOPS_LEAKING), flags=flags)
    [page], [end] = ((tmp_path / name).read_text().split() for name in ("problem", "resolved"))
    assert (page, run.stderr.count("memwhy: RESOLVED")) == (end, 1)


def test_a_problem_that_has_not_lasted_sets_off_nothing(start, finish, script, tmp_path):
    supervisor = start(*script(LEAKS), flags=["--on-problem", "touch paged", "--metrics", "m.prom"])
    metrics = tmp_path / "m.prom"
    wait_for(lambda: metrics.exists() and samples(metrics.read_text())["memwhy_verdict", "problem"])
    supervisor.terminate()
    assert (finish(supervisor).report["verdict"], (tmp_path / "paged").exists()) == (
        "problem",
        False,
    )


def test_watch_gives_verdicts_too(script, tmp_path):
    with subprocess.Popen(script(LEAKS), cwd=tmp_path, stdout=subprocess.DEVNULL) as job:
        hook = "cat >report.json; kill -USR1 $MEMWHY_PID; exit 7"
        flags = ["--hold", "0s", "--on-problem", hook, "--metrics", "m.prom"]
        watch = memwhy("watch", "-o", "out", *flags, job.pid, cwd=tmp_path, timeout=120)
        job.kill()
    assert (watch.returncode, "failed with status 7" in watch.stderr) == (0, True)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "problem"
    assert samples((tmp_path / "m.prom").read_text())["memwhy_recording",] == 0


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("notes.txt", "holds something else"),
        ("nowhere/m.prom", "folder is missing"),
        (".", "not a plain file"),
        ("9464", "HOST:PORT"),
        ("127.0.0.1:{port}", "already in use"),
        ("", "is empty"),
    ],
)
def test_a_bad_place_for_metrics_is_refused_before_the_job_starts(tmp_path, target, cause):
    (tmp_path / "notes.txt").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        target = target.format(port=taken.getsockname()[1])
        command = [MEMWHY, "run", "--metrics", target, "--", "touch", "ran"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr.count("\n"), cause in run.stderr) == (2, 1, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]
