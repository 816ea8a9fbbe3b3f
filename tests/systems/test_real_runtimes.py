"""Every JVM and collector, Node, Go and Dask that docs/support.md lists."""

import json
import os
import signal
import subprocess

import pytest
from support import (
    MIB,
    PROGRAMS,
    conda_environment,
    environment_with,
    functions,
    needs,
    wait_for_process,
)
from support.languages import go_program, java_keeper, place_of, report_text, source_of

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]
COLLECTORS = ("Serial", "Parallel", "G1", "Z", "Shenandoah")
JVMS = [
    *((jdk, name) for jdk in (11, 17, 21, 25) for name in COLLECTORS),
    (21, "Z -XX:+ZGenerational"),
]
JVMS.remove((11, "Shenandoah"))  # conda-forge's build lacks it


@pytest.fixture(params=JVMS, ids=lambda each: f"{each[0]}-{each[1]}".replace(" -XX:+Z", "-"))
def jvm(request, tmp_path):
    jdk, collector = request.param
    name, *more = collector.split()
    java = conda_environment(f"openjdk={jdk}") / "bin" / "java"
    options = ["-XX:+UnlockExperimentalVMOptions", f"-XX:+Use{name}GC", *more]
    return lambda *own: java_keeper(tmp_path, java, *options, *own)


def test_a_jvm_that_leaks(record, jvm, request):
    # Parallel collects its old generation only when that is full.
    run = record(*jvm("-Xmx240m"), "heap", 39 if "Parallel" in request.node.callspec.id else 35)
    # These do not publish what a collection left, so a run this short may be inconclusive.
    if request.node.callspec.id.endswith(("Shenandoah", "11-Z")):
        assert run.report["verdict"] != "healthy"
        return
    (leak,) = run.problems
    assert (leak["kind"], leak["memory"]) == ("leak", "java-heap")
    if request.node.callspec.id.endswith("Generational"):  # it seldom collects the old generation
        low, high = leak["rate_interval"]
        assert low < 50 * 100_000 < high
    else:
        assert 2 * MIB < leak["bytes_per_second"] < 8 * MIB


def test_a_jvm_that_fails_for_another_reason(record, jvm):
    run = record(*jvm("-Xmx64m"), "clean", 20, 1)
    assert (run.status, run.problems, run.report["ending"]["how"]) == (1, [], "failed")


@pytest.mark.parametrize(
    ("mode", "option", "source"),
    [
        ("local", "-Xmx64m", "java-heap"),
        ("classes", "-XX:MaxMetaspaceSize=20m", "java-metaspace"),
    ],
)
def test_a_jvm_that_dies(record, jvm, mode, option, source):
    run = record(*jvm("-Xmx200m", option), mode, 60)
    assert "OutOfMemoryError" in run.stderr
    assert run.problems[0]["kind"] == "out-of-memory"
    assert source_of(run.report, run.problems[0]) == source


@pytest.mark.parametrize("jdk", [11, 17, 21, 25])
def test_flight_recorder_on_each_jdk(record, tmp_path, jdk):
    java = conda_environment(f"openjdk={jdk}") / "bin" / "java"
    (leak,) = record(*java_keeper(tmp_path, java, "-Xmx200m"), "heap", 20, flags=["--jfr"]).problems
    assert leak["holders"][0]["path"] == ["Keeper.SESSIONS"]
    assert leak["sites"][0]["caller"]["line"] == 28


def has_paths(process):
    return "SESSIONS" in process.facts.get("java-old-objects", "")


@pytest.fixture(params=[11, 17, 21, 25])
def keeper(request, tmp_path):
    java = conda_environment(f"openjdk={request.param}") / "bin" / "java"
    return java_keeper(tmp_path, java, "-Xmx900m")


def test_a_jvm_that_is_killed_has_named_its_field(start, finish, tmp_path, keeper):
    job = start(*keeper, "heap", 150, flags=["--jfr"])
    named = wait_for_process(tmp_path / "recording", lambda p: has_paths(p) and p.end_s > 25)
    os.kill(named.pid, signal.SIGKILL)
    run = finish(job)
    assert run.problems[0]["holders"][0]["path"] == ["Keeper.SESSIONS"]
    assert "`--jfr` paused" in str(run.report["blind_spots"])


def test_watch_attaches_and_leaves_no_recording_on(service, watch, finish, tmp_path, keeper):
    job = service(*keeper, "heap", 150)
    watcher = watch(job.pid, "--jfr")
    wait_for_process(tmp_path / "recording", lambda p: has_paths(p) and p.end_s > 25)
    watcher.send_signal(signal.SIGINT)
    assert finish(watcher).problems[0]["holders"][0]["path"] == ["Keeper.SESSIONS"]
    check = subprocess.check_output([keeper[0].with_name("jcmd"), str(job.pid), "JFR.check"])
    assert b"No available recordings" in check


@pytest.mark.parametrize(("mode", "line"), [("direct", 30), ("deflaters", 48)])
def test_native_memory_gets_its_java_line(record, keeper, mode, line):
    (leak,) = record(*keeper, mode, 60, flags=["--jfr"]).problems
    assert place_of(leak) == ("Keeper.java", line)


def test_a_native_method_of_the_jdk(record, tmp_path):
    (leak,) = record(*java_keeper(tmp_path, "java", "-Xmx32m"), "deflaters", 20).problems
    assert "`java.util.zip.Deflater.init`" in leak["advice"]


@pytest.fixture(params=["node", "nodejs"], ids=["installed", "newest"])
def node(request):
    if request.param == "node":
        needs("node")
        return "node"
    return conda_environment("nodejs") / "bin" / "node"


@pytest.mark.parametrize(("mode", "memory"), [("objects", "node-heap"), ("buffers", "heap")])
def test_node_leaks(record, node, mode, memory):
    (leak,) = record(node, PROGRAMS / "keeper.js", mode, 60).problems
    assert (leak["kind"], leak["memory"]) == ("leak", memory)
    assert "--heapsnapshot-signal" in leak["advice"]


@pytest.mark.parametrize("mode", ["main", "worker", "clean"])
def test_heap_prof(record, node, mode):
    run = record(node, PROGRAMS / "hoarder.js", mode, 25, flags=["--heap-prof"])
    if mode == "clean":
        assert run.report["verdict"] == "healthy"
    else:
        (leak,) = run.problems
        assert (leak["memory"], place_of(leak)) == ("node-heap", ("hoarder.js", 8))
        assert MIB < leak["bytes_per_second"] < 5 * MIB  # 4 MB/s, if its timer keeps up


def test_heap_snapshots(node, tmp_path):
    subprocess.run([node, PROGRAMS / "snapshots.js"], cwd=tmp_path, check=True)
    holders = json.loads(report_text("--json", *tmp_path.glob("*.heapsnapshot")))["holders"]
    names = [each["path"][0] for each in holders]
    assert names == ["sessions", "byUser", "globalThis.audit.entries"]


@pytest.fixture(params=["oldest", "newest"])
def go(request, monkeypatch):
    monkeypatch.setenv("CGO_ENABLED", "1")
    monkeypatch.setenv("CC", "gcc")
    return conda_environment("go-nocgo") / "bin" / "go" if request.param == "newest" else "go"


@pytest.mark.parametrize(
    "flags",
    [
        ["-ldflags="],
        ["-ldflags=-s -w"],
        ["-buildmode=pie", "-ldflags=-linkmode=internal"],
        ["-buildmode=pie", "-trimpath", "-ldflags=-s -w -linkmode=external"],
    ],
    ids=["default", "stripped", "pie", "external-pie"],
)
@pytest.mark.parametrize(("mode", "line"), [("goroutines", 44), ("profiled", 48)])
def test_gos_line(record, tmp_path, go, flags, mode, line):
    (leak,) = record(go_program(tmp_path, "waiters", *flags, go=go), mode, 20).problems
    assert (leak["memory"], place_of(leak)) == ("go-heap", ("waiters.go", line))


def test_go_whose_linker_turned_the_profile_off(record, tmp_path, go):
    (leak,) = record(go_program(tmp_path, "waiters", go=go), "unprofiled", 20).problems
    assert ("runtime.MemProfileRate" in leak["advice"], leak["sites"]) == (True, [])


def test_goroutines_that_end(record, tmp_path, go):
    run = record(go_program(tmp_path, "waiters", go=go), "pool", 20)
    assert run.report["verdict"] == "healthy"


def test_go_with_a_layout_that_is_not_known(record, tmp_path):
    program = go_program(tmp_path, "waiters")
    program.write_bytes(program.read_bytes().replace(b"\0\x0catomicstatus", b"\0\x0catomicstatuz"))
    assert "a way that memwhy does not know" in str(
        record(program, "pool", 6).report["blind_spots"]
    )


@pytest.mark.parametrize("option", ["--max-heap-size=64", "--max-old-space-size-percentage=0.3"])
def test_the_newest_node_at_its_other_limits(record, option):
    node = conda_environment("nodejs") / "bin" / "node"
    run = record("sh", "-c", f"ulimit -c 0; exec {node} {option} {PROGRAMS}/keeper.js objects 120")
    death = run.problems[0]
    assert (death["kind"], source_of(run.report, death)) == ("out-of-memory", "node-heap")
    assert f"`{option.partition('=')[0]}`" in death["summary"]


def test_node_that_does_not_leak(record, node):
    assert record(node, PROGRAMS / "keeper.js", "clean", 45).problems == []


@pytest.mark.parametrize("is_newest", [False, True])
@pytest.mark.parametrize(("mode", "verdict"), [("keep", "problem"), ("clean", "healthy")])
def test_go_stripped(record, tmp_path, is_newest, mode, verdict):
    go = conda_environment("go-nocgo") / "bin" / "go" if is_newest else "go"
    run = record(go_program(tmp_path, "keeper", "-ldflags=-s -w", go=go), mode, 25)
    assert run.report["verdict"] == verdict
    assert len(run.root.gauges["go"]) > 10


def test_go_whose_memory_may_not_be_read(record, tmp_path):
    run = record(go_program(tmp_path, "keeper"), "keep", 45, flags=["--no-holders"])
    assert "go" not in run.root.gauges
    assert [leak["memory"] for leak in run.problems] == ["go-heap"]


def test_a_leak_through_cgo(record, tmp_path):
    (leak,) = record(go_program(tmp_path, "cgo_leak")).problems
    assert any("Cfunc__Cmalloc" in name for name in functions(leak["sites"][0]))
    assert "`C.CString`" in leak["advice"]


@pytest.mark.parametrize(
    ("share", "method"), [(0.95, "spawn"), (0.7, "spawn"), (0.95, "fork"), (0.7, "forkserver")]
)
def test_dasks_nanny(record, share, method):
    python = environment_with("dask", "distributed") / "python"
    run = record(
        python,
        PROGRAMS / "dask_tasks.py",
        share,
        offline=True,
        env={"DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": method},
    )
    death = run.problems[0]
    assert (death["kind"], source_of(run.report, death)) == ("out-of-memory", "dask")
    assert f"at {share:.0%} of the worker's limit (300 MiB" in death["summary"]
    assert (death["sites"][0]["caller"]["function"], death["sites"][0]["caller"]["line"]) == (
        "fill",
        13,
    )
