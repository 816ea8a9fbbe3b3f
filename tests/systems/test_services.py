"""memwhy beside real services: Prometheus, nginx, PostgreSQL and systemd's own tools."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from support import MEMWHY, MIB, ROOT, needs, wait_for

pytestmark = pytest.mark.systems

EXAMPLES = ROOT / "examples" / "service"
LOAD_S = 45
SERVICE = """
    import collections, sys, time
    recent = collections.deque(maxlen=None if sys.argv[1] == "leaks" else 20)
    while True:
        recent.append(b"x" * 200_000)
        time.sleep(0.05)
"""
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get(port, path="/"):
    with suppress(OSError):
        return fetch(f"http://127.0.0.1:{port}{path}", timeout=10).read()
    return None


@pytest.fixture
def public():
    """A folder that a service's own user can enter, as pytest's cannot be."""
    with tempfile.TemporaryDirectory(prefix="memwhy-test-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_the_example_rule_fires_in_time_and_never_for_the_healthy_twin(start, script, tmp_path):
    needs("prometheus", "promtool")
    ports = {name: free_port() for name in ("leaks", "steady", "prometheus")}
    twins = {
        name: start(
            *script(SERVICE),
            name,
            flags=["-o", name, "--limit", "1G", "--metrics", f"127.0.0.1:{ports[name]}"],
        )
        for name in ("leaks", "steady")
    }
    scrapes = [
        {"job_name": name, "static_configs": [{"targets": [f"127.0.0.1:{ports[name]}"]}]}
        for name in twins
    ]
    (config := tmp_path / "prometheus.yml").write_text(
        json.dumps(
            {
                "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
                "rule_files": [str(EXAMPLES / "alerts.yml")],
                "scrape_configs": scrapes,
            }
        )
    )
    subprocess.run(["promtool", "check", "config", config], check=True)  # and its rules

    def query(expression):
        answer = get(ports["prometheus"], f"/api/v1/query?query={urllib.parse.quote(expression)}")
        return [each["metric"] for each in json.loads(answer)["data"]["result"]] if answer else []

    command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"]
    command.append(f"--web.listen-address=127.0.0.1:{ports['prometheus']}")
    with subprocess.Popen(command) as server:
        try:
            wait_for(lambda: query('ALERTS{alertstate="firing"}'), limit_s=240)
            assert query('sum by (job) (memwhy_memory_bytes{job="leaks"}) < 2^30')
            wait_for(lambda: query('min_over_time(memwhy_verdict{verdict="healthy"}[20s]) == 1'))
            ever = {(each["job"], each["alertname"]) for each in query("max_over_time(ALERTS[1h])")}
        finally:
            server.terminate()
    assert ever == {("leaks", "MemoryWillRunOut"), ("leaks", "MemoryProblem")}
    for name, supervisor in twins.items():
        metrics = get(ports[name], "/metrics")
        subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)
        supervisor.terminate()
        supervisor.communicate()


@pytest.mark.parametrize(
    ("recording", "read_s", "up", "fires"),
    [
        ("1x9 stale", "0+60x9 stale", "1x9 0x30", True),  # memwhy was killed
        ("1x40", "0+60x9 540x30", "1x40", True),  # it hangs, or its metrics file is left behind
        ("1x40", "0+60x40", "1x40", False),
        ("1x8 0 stale", "0+60x9 stale", "1x9 0x30", False),  # its job ended
        ("1x9 stale", "0+60x9 stale", "1x9 stale", False),  # its target was removed
    ],
)
def test_the_rule_for_a_silent_memwhy(tmp_path, recording, read_s, up, fires):
    needs("promtool")
    values = {
        "memwhy_recording": recording,
        "memwhy_last_reading_timestamp_seconds": read_s,
        "up": up,
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": f'{n}{{job="a"}}', "values": v} for n, v in values.items()],
        "promql_expr_test": [
            {
                "expr": 'count(ALERTS{alertname="MemwhyIsSilent", alertstate="firing"})',
                "eval_time": "35m",
                "exp_samples": [{"labels": "{}", "value": 1}] * fires,
            }
        ],
    }
    rules = {"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": [test]}
    (tmp_path / "test.yml").write_text(json.dumps(rules))
    assert (
        subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=False).returncode
        == 0
    )


def test_nginx_is_followed_through_its_change_of_user(start, finish, public):
    needs("nginx", root=True)
    port = free_port()
    folders = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (public / "page").write_bytes(os.urandom(20_000))
    (public / "nginx.conf").write_text(f"""
        user nobody nogroup; worker_processes 2; pid {public}/pid;
        events {{ worker_connections 16384; }}
        http {{
            access_log off; {" ".join(f"{each}_temp_path {public}/{each};" for each in folders)}
            server {{ listen 127.0.0.1:{port}; root {public}; }}
        }}
    """)
    command = ["nginx", "-e", public / "errors", "-c", public / "nginx.conf"]
    supervisor = start(*command, flags=["--follow"])
    try:
        wait_for(lambda: get(port, "/page"))
        deadline = time.monotonic() + LOAD_S
        while time.monotonic() < deadline:
            assert len(get(port, "/page")) == 20_000
    finally:
        supervisor.terminate()
    run = finish(supervisor)
    assert (run.status, run.report["verdict"], run.report["blind_spots"]) == (0, "healthy", [])
    workers = [each for each in run.recording.processes.values() if "worker" in each.label]
    assert [each.traced for each in workers] == [True, True]


def test_postgresql_is_followed_through_its_change_of_user(start, finish, public):
    needs("runuser", root=True)
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    as_nobody = ["runuser", "-u", "nobody", "--"]
    tracer = next(Path(sys.prefix).glob("lib/*/site-packages/memwhy/libmemwhy.so"))
    if subprocess.run([*as_nobody, "test", "-r", tracer], check=False).returncode:
        pytest.skip("memwhy is installed where other users cannot read it")
    shutil.chown(public, "nobody")
    subprocess.run([*as_nobody, programs / "initdb", "-N", public / "db"], cwd=public, check=True)
    options = f"-h '' -k {public} -c fsync=off -c shared_buffers=32MB"
    serve = [programs / "pg_ctl", "-D", public / "db", "-l", public / "log", "-o", options, "start"]
    supervisor = start("env", "-C", public, *as_nobody, *serve, flags=["--follow"])
    bench = [programs / "pgbench", "-h", public, "-U", "nobody"]
    try:
        assert any("server started" in line for line in supervisor.stdout)
        subprocess.run([*bench, "-i", "postgres"], check=True)
        subprocess.run([*bench, "-S", "-c2", "-R500", f"-T{LOAD_S}", "postgres"], check=True)
    finally:
        supervisor.terminate()
    run = finish(supervisor)
    assert (run.status, run.report["verdict"], run.report["blind_spots"]) == (0, "healthy", [])
    lasting = [p for p in run.recording.processes.values() if p.end_s - p.start_s > LOAD_S / 2]
    assert (len(lasting) > 6, all(each.traced for each in lasting)) == (True, True)
    assert run.report["request_bytes"] > 32 * MIB


def test_systemds_own_client_is_relayed_with_its_barrier(start, finish, tmp_path):
    needs("systemd-notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(tmp_path / "notify"))
        manager.settimeout(60)
        supervisor = start("sh", "-c", "systemd-notify --ready", env={"NOTIFY_SOCKET": address})
        assert manager.recv(4096) == b"READY=1"
        text, (fd,), _, _ = socket.recv_fds(manager, 4096, 1)
        os.close(fd)  # which the client waits for
    assert (text, finish(supervisor).status) == (b"BARRIER=1", 0)


def test_systemd_accepts_the_example_unit(tmp_path):
    needs("systemd-analyze")
    text = (EXAMPLES / "shop.service").read_text().replace("/opt/shop/bin/memwhy", MEMWHY)
    (unit := tmp_path / "shop.service").write_text(text)
    said = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, check=True)
    assert b"shop.service" not in said.stderr
