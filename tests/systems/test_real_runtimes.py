"""Every JVM and collector, Node, Go and Dask that docs/support.md lists."""

import pytest
from support import MIB, PROGRAMS, conda_environment, environment_with, functions, needs
from support.languages import go_program, java_keeper, source_of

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
    run = record(*jvm("-Xmx240m"), "heap", 35)
    # These do not publish what a collection left, so a run this short may be inconclusive.
    if request.node.callspec.id.endswith(("Shenandoah", "11-Z")):
        assert run.report["verdict"] != "healthy"
        return
    (leak,) = run.problems
    assert (leak["kind"], leak["memory"]) == ("leak", "java-heap")
    if request.node.callspec.id.endswith("Generational"):  # it seldom collects the old generation
        low, high = leak["rate_interval"]
        assert 0 < low < 50 * 100_000 < high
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
