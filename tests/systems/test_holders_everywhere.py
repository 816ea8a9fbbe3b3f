"""Holders on every Python, in Rust, in a real server under load, and in scrambled heaps."""

import http.client
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from support import conda_environment, environment_with, find_python, memwhy, report_of, wait_for
from support.keepers import (
    ENTRIES,
    MADE_NAMES,
    PYTHON_LEAKS,
    SCRIPT,
    check_glibc_heaps,
    check_made_names,
    check_python_leak,
    keeper,
    scramble,
)

from memwhy.holders.contents import contents_of

pytestmark = pytest.mark.systems

SHOP = """
import os

waiters = {}


class Request:
    def __init__(self, environ):
        self.body = environ["PATH_INFO"].encode() * 2000


def application(environ, start_response):
    request = waiters[environ["PATH_INFO"]] = Request(environ)
    if not os.environ["LEAKS"]:
        del waiters[environ["PATH_INFO"]]
    start_response("200 OK", [])
    return [b"%d" % len(request.body)]
"""
REQUESTS_PER_SECOND = 100


@pytest.fixture(scope="module", params=[*(f"3.{minor}" for minor in range(7, 16)), "the system's"])
def python(request):
    if request.param in ("3.14", "3.15"):
        return conda_environment(f"python={request.param}") / "bin" / "python"
    return find_python(request.param) if request.param[0] == "3" else "/usr/bin/python3"


@pytest.mark.parametrize("leak", PYTHON_LEAKS)
def test_every_python_names_every_holder(python, leak):
    check_python_leak(python, leak)


@pytest.mark.parametrize("way", MADE_NAMES)
def test_every_python_keeps_data_out_of_names(python, way):
    check_made_names(python, way)


def test_every_python_keeps_its_allocators_statistics(python, record):
    run = record(python, "-c", "import sys; kept = [*range(10**6)]; sys._debugmallocstats()")
    assert "arenas allocated current" in run.stderr


@pytest.mark.parametrize("version", ["2.28", "2.39"])
def test_the_heaps_of_other_glibcs(build, version):
    root = next(conda_environment(f"sysroot_linux-64={version}").glob("*-linux-gnu/sysroot"))
    loader, libraries = root / "lib64" / "ld-linux-x86-64.so.2", root / "lib64"
    flags = [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-Wl,-I{loader},-rpath,{libraries}"]
    check_glibc_heaps(build("freed.c", *flags))


def test_a_library_whose_program_headers_were_moved(hold):
    python = environment_with("shiboken6") / "python"
    code = "import shiboken6, sys; kept = b'x' * int(5e7); print(flush=True); sys.stdin.read()"
    with keeper(python, "-c", code) as job:
        job.process.stdout.readline()
        assert contents_of(job.pid).holders[0].path[0] == "kept"
    assert "unknown" not in hold(python, "-c", code, least_bytes=4e7).blind_spots


def test_rust_gives_the_static_and_its_length(build):
    program, found = build("keepers.rs"), []
    for way in ("vec", "map", "lost"):
        with keeper(program, way) as job:
            first = job.holders()[0]
            found.append((first.state, first.path[:1], first.entries))
    assert found == [
        ("kept", ("keepers::EVENTS",), ENTRIES),
        ("kept", ("keepers::CACHE",), ENTRIES),
        ("lost", (), None),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_no_heap_breaks_the_walk(seed):
    chance = random.Random(seed)
    with keeper(sys.executable, SCRIPT, chance.choice(sorted(PYTHON_LEAKS))) as job:
        job.leak()
        job.process.send_signal(signal.SIGSTOP)
        # A later round may well wreck the list of modules, and the walk then gives up.
        assert scramble(job.pid, chance, rounds=1, words=30) == 1
        scramble(job.pid, chance, rounds=6, words=1000 * (1 + seed))


def ask(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except OSError as error:
        return repr(error)
    finally:
        connection.close()


@pytest.mark.parametrize("leaks", [True, False])
def test_watch_explains_gunicorn_under_load(tmp_path, leaks):
    (tmp_path / "shop.py").write_text(SHOP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = [environment_with("gunicorn") / "gunicorn", "-w3", f"-bfd://{fd}", "shop"]
        environment = {"LEAKS": "1" * leaks, "HOME": str(tmp_path)}
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, pass_fds=[fd])
    statuses, is_over = [], threading.Event()

    def load():
        start = time.monotonic()
        while not is_over.wait(
            max(0, start + len(statuses) / REQUESTS_PER_SECOND - time.monotonic())
        ):
            statuses.append(ask(port, f"/orders/{len(statuses):08}"))

    client = threading.Thread(target=load)
    client.start()
    try:
        wait_for(lambda: len(statuses) > 3 * REQUESTS_PER_SECOND)
        assert memwhy("watch", "--for", "30s", "-o", tmp_path / "out", server.pid).returncode == 0
    finally:
        is_over.set()
        client.join()
        server.terminate()
        server.wait()
    report = report_of(tmp_path / "out")
    assert set(statuses) == {200}
    assert report["verdict"] == ("problem" if leaks else "healthy")
    if leaks:
        holder = report["findings"][0]["holders"][0]
        assert holder["path"] == ["shop.waiters", "value", "Request", ".body"]
