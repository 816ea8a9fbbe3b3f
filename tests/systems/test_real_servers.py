"""A real server for each runtime that collects its own heap, under two minutes of steady load."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import PROGRAMS, conda_environment, needs

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]
PORT = "8080"  # in a network namespace of the test's own
EXPRESS = f"""
    const rows = () => Array.from({{ length: 500 }}, (_, n) => ({{ n }}));
    require("express")().post("/", (_, answer) => answer.json(rows())).listen({PORT}, "127.0.0.1");
"""


def tomcat(folder):
    needs("java")
    jars = [f"/usr/share/java/tomcat10-{name}.jar" for name in ("embed-core", "annotations-api")]
    if not all(Path(jar).exists() for jar in jars):
        pytest.skip("libtomcat10-java and libtomcat10-embed-java are not installed")
    return "/", "java", "-cp", ":".join(jars), PROGRAMS / "Shop.java", PORT


def express(folder):
    needs("node", "npm")
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, "express"], check=True)
    return "/", "node", "-e", EXPRESS


def etcd(folder):
    program, url = conda_environment("etcd") / "bin" / "etcd", f"http://127.0.0.1:{PORT}"
    return "/v3/kv/range", program, "--listen-client-urls", url, "--advertise-client-urls", url


@pytest.mark.parametrize("server", [tomcat, express, etcd])
def test_it_is_no_problem(record, tmp_path, server):
    load = (sys.executable, PROGRAMS / "steady_load.py", PORT)
    run = record(*load, *server(tmp_path), flags=["--for", "120s"], offline=True)
    assert len(run.stdout.split()) > 1000
    assert run.problems == []
