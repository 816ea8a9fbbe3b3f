import os
import pty
import signal
import subprocess

from support import MEMWHY, memwhy

LEAK = """
    import select, sys, memwhy
    kept = []
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        kept.append(b"x" * 1_000_000)
        memwhy.mark("step")
"""


def test_a_pipe_gets_each_new_verdict_and_then_the_report(start, finish, script, tmp_path):
    supervisor = start(*script(LEAK))
    command = [MEMWHY, "report", "--live", tmp_path / "recording"]
    viewer = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    next(line for line in viewer.stdout if line.startswith("PROBLEM"))
    finish(supervisor, "\n")
    rest = viewer.stdout.read()
    assert (viewer.wait(), "\x1b" in rest) == (0, False)
    assert "job.py:4" in rest


def test_a_terminal_is_redrawn_and_ctrl_c_leaves_the_job_alone(start, finish, script, tmp_path):
    supervisor = start(*script(LEAK))
    screen, terminal = pty.openpty()
    viewer = subprocess.Popen(
        [MEMWHY, "report", "--live", tmp_path / "recording"],
        stdout=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "50"},
    )
    os.close(terminal)
    shown = b""
    while b"job.py:4" not in shown:
        shown += os.read(screen, 65536)
    viewer.send_signal(signal.SIGINT)
    while b"Recorded in" not in shown:
        shown += os.read(screen, 65536)
    assert (viewer.wait(), supervisor.poll()) == (0, None)
    assert b"\x1b[?1049h" in shown
    assert b"\x1b[?1049l" in shown
    finish(supervisor, "\n")


def test_one_line_when_the_limit_is_near(start, finish, script):
    supervisor = start(*script(LEAK), flags=["--limit", "30M"])
    assert "of the 30 MiB limit is in use" in supervisor.stderr.readline()
    assert "limit is in use" not in finish(supervisor, "\n").stderr


def test_pasted_text_cannot_be_followed():
    done = memwhy("report", "--live", "-", input="")
    assert (done.returncode, "not pasted text" in done.stderr) == (2, True)
