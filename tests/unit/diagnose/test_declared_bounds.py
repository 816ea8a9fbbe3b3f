"""A bound that a server declares, or that the user allows, caps that account and no other."""

import pytest
from support.synthetic import MIB, T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.model.notes import Note
from memwhy.model.recording import Limit
from memwhy.probes.runtimes.probe import Target
from memwhy.probes.runtimes.servers import ServerBound


def declared(tmp_path, command, files=None):
    """`tmp_path` stands for the process's folder in /proc, and for its working directory."""
    (tmp_path / "cwd").symlink_to(tmp_path)
    (tmp_path / "root").symlink_to("/")
    for name, text in (files or {}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    target = Target(str(tmp_path), (), command.split(), {}, None, 1, None)
    fact = ServerBound.find(target).facts.get("declared-bound")
    return fact and int(fact.split()[-1])


@pytest.mark.parametrize(
    ("command", "files", "size_bytes"),
    [
        ("/usr/bin/redis-server --maxmemory 64mb --maxmemory-samples 5", {}, 64 * MIB),
        ("valkey-server --maxmemory 2G", {}, 2_000_000_000),
        ("redis-server --maxmemory-policy allkeys-lru", {}, None),
        ("redis-server r.conf", {"r.conf": "\ufeffMaxMemory '1GB'\r\n# maxmemory 5\r\n"}, 1 << 30),
        ("redis-server r.conf --maxmemory 0", {"r.conf": "maxmemory 1gb"}, None),
        ("redis-server r.conf", {"r.conf": "maxmemory 1\ninclude b", "b": "maxmemory 9k"}, 9000),
        ("redis-server r.conf", {"r.conf": "include r.conf"}, None),
        ("redis-server missing.conf", {}, None),
        ("memcached -u nobody -M", {}, 64 * MIB),
        ("memcached -m1024", {}, 1024 * MIB),
        ("memcached --memory-limit=8", {}, 8 * MIB),
        ("postgres -c shared_buffers=2GB", {"postgresql.conf": "shared_buffers = 1MB"}, 2 << 30),
        ("postgres -D .", {"postgresql.conf": "shared_buffers = 128\t# min 128kB"}, MIB),
        (
            "postgres",
            {
                "postgresql.conf": "shared_buffers=1MB",
                "postgresql.auto.conf": "shared_buffers='3MB'",
            },
            3 * MIB,
        ),
        ("mongod --wiredTigerCacheSizeGB 0.25", {}, 256 * MIB),
        ("mongod -f m.yml", {"m.yml": "storage:\n  engineConfig:\n    cacheSizeGB: 2\n"}, 2 << 30),
        ("mysqld --innodb-buffer-pool-size=5M", {}, 5 * MIB),
        (
            "mariadbd --defaults-file=my.cnf",
            {"my.cnf": "!includedir d/", "d/a.cnf": "[mysqld]\ninnodb_buffer_pool_size = 1G"},
            1 << 30,
        ),
    ],
)
def test_settings_as_each_server_reads_them(tmp_path, command, files, size_bytes):
    assert declared(tmp_path, command, files) == size_bytes


@pytest.mark.parametrize("place", ["*:6379", "127.0.0.1:6379 [cluster]", "unixsocket:/run/r.sock"])
def test_a_title_in_place_of_the_arguments_leaves_the_bound_unread(tmp_path, place):
    target = Target(str(tmp_path), (), [f"/usr/bin/redis-server {place}"], {}, None, 1, None)
    assert ServerBound.find(target).facts == {"unread-bound": "maxmemory"}


def redis(maxmemory_mib, **options):
    facts = {"declared-bound": f"maxmemory anonymous {maxmemory_mib * MIB}"}
    server = process(5 + 2 * T, label="redis-server", cpu_ms=50 * T, facts=facts)
    return diagnose(recording(server, **options))


def test_a_server_that_fills_its_bound_is_healthy_unless_a_limit_comes_first():
    report = redis(500)
    [note] = report.findings
    assert (report.verdict, note.kind) == ("healthy", "filling-reserve")
    assert note.ceiling_bytes == pytest.approx(505 * MIB, rel=0.02)
    assert redis(500, limits=[Limit("user", 300 * MIB)]).verdict == "problem"


def test_a_bound_that_has_been_outgrown_bounds_nothing():
    [leak] = redis(50).findings
    assert (leak.severity, "Set `maxmemory`" in leak.advice) == ("problem", False)


def test_a_server_whose_bound_could_not_be_read_is_not_called_a_leak():
    facts = {"unread-bound": "maxmemory"}
    server = process(5 + 2 * T, label="redis-server", cpu_ms=50 * T, facts=facts)
    report = diagnose(recording(server))
    assert (report.verdict, "--allow" in report.findings[0].advice) == ("inconclusive", True)


def service(allowed):
    def holder(name, rate):
        kept = {"state": "kept", "path": [name], "container_type": "dict"}
        return kept | {"bytes_per_second": rate * MIB, "retained_bytes": 57 * rate * MIB}

    holders = [holder("shop.CACHE", 4), holder("shop.AUDIT", 1)]
    walk = Note("holders", 58, {"began_ago_s": 3, "ended_ago_s": 1, "holders": holders})
    job = process(20 + 5 * T, {site(1): 4 * T, site(2): T}, cpu_ms=50 * T, notes=(walk,))
    sizes = {name: size * MIB for name, size in allowed.items()}
    return diagnose(recording(job).allowing(sizes))


@pytest.mark.parametrize(
    ("allowed", "blamed"),
    [
        ({}, ["shop.CACHE"]),
        ({"CACHE": 1000}, ["shop.AUDIT"]),
        ({"shop.CACHE": 1000, "AUDIT": 1000}, []),
        ({"job": 1000}, []),
        ({"job": 200}, ["shop.CACHE"]),
    ],
)
def test_an_allowance_excuses_only_what_it_names(allowed, blamed):
    report = service(allowed)
    problems = [each for each in report.findings if each.severity == "problem"]
    assert [each.holders[0].path[0] for each in problems] == blamed
    assert not any("--allow" in each.summary for each in report.blind_spots)


def test_an_allowance_that_names_nothing_says_so():
    assert any("`CAHCE`" in each.summary for each in service({"CAHCE": 1000}).blind_spots)
