"""A real JVM, with no flag and no agent."""

import shutil
import subprocess
import zipfile

import pytest
from support import CASES, MIB, functions
from support.languages import java_keeper, source_of

from memwhy import runtimes


@pytest.fixture
def rounds(record, tmp_path):
    if not shutil.which("javac"):
        pytest.skip("no JDK is installed")
    subprocess.run(["sh", CASES / "jvm" / "build.sh", tmp_path], check=True)
    options = ["-Xmx256m", "-cp", ".", "-Djava.library.path=."]
    return lambda mode, *more: record("java", *options, *more, "Rounds", mode, "24")


@pytest.mark.parametrize(
    ("mode", "memory", "function", "part"),
    [
        ("direct", "heap", "Unsafe_AllocateMemory0", "java-direct"),
        ("jni-shmem", "shared", "Java_Rounds_pinHostBuffer", "shared"),
    ],
)
def test_native_leaks(rounds, mode, memory, function, part):
    run = rounds(mode)
    (leak,) = run.problems
    assert (leak["kind"], leak["memory"]) == ("leak", memory)
    assert function in functions(leak["sites"][0])
    assert ("memwhy run --jfr -- java" in leak["advice"]) == (mode == "direct")
    parts = run.report["processes"][0]["memory"]
    assert 70 * MIB < parts[part] < 125 * MIB
    assert 10 * MIB < parts["java-heap"] <= 256 * MIB
    assert parts["java-metaspace"] > 0 < parts["stack"]


def test_flight_recorder_names_the_line_and_the_field_and_no_value(start, finish, tmp_path):
    """With the default folder, which is moved before the JVM's file is read."""
    command = [*java_keeper(tmp_path, "java", "-Xmx160m"), "heap", 18]
    run = finish(start(*command, flags=["--jfr"], output=()))
    (run.folder,) = tmp_path.glob("memwhy-*")
    (leak,) = run.problems
    assert (leak["memory"], source_of(run.report, leak)) == ("java-heap", "java-heap")
    caller, holder = leak["sites"][0]["caller"], leak["holders"][0]
    assert (caller["file"], caller["line"]) == ("Keeper.java", 28)
    assert (holder["path"], holder["container_type"]) == (["Keeper.SESSIONS"], "HashMap")
    assert "secret" not in str(run.root.facts)
    assert not [*run.folder.rglob("*.jfr")]


@pytest.mark.parametrize(
    ("mode", "options", "source"),
    [
        ("local", "-XX:+UseShenandoahGC", "java-heap"),
        ("huge", "-XX:+UseParallelGC -Xmn16m", "java-heap"),
        ("classes", "-XX:MaxMetaspaceSize=12m", "java-metaspace"),
        ("direct", "-XX:MaxDirectMemorySize=24m", "java-direct"),
    ],
)
def test_a_death_names_its_limit(record, tmp_path, mode, options, source):
    run = record(*java_keeper(tmp_path, "java", "-Xmx32m", *options.split()), mode, 60)
    death, limits = run.problems[0], {x["source"]: x["value"] for x in run.report["limits"]}
    assert (death["kind"], source_of(run.report, death)) == ("out-of-memory", source)
    assert limits["java-heap"] == 32 * MIB


def test_an_error_that_costs_only_a_thread(record, tmp_path):
    run = record(*java_keeper(tmp_path, "java", "-Xmx32m"), "survived", 3)
    (finding,) = run.problems
    assert (run.status, finding["kind"], finding["victims"]) == (0, "out-of-memory", [])


def test_a_native_method_is_named_with_its_jar(record, tmp_path, rounds):
    jar = tmp_path / "rounds-1.2.jar"
    with zipfile.ZipFile(jar, "w") as packed:
        packed.write(tmp_path / "Rounds.class", "Rounds.class")
    run = record("java", "-Xmx64m", "-cp", jar, "-Djava.library.path=.", "Rounds", "jni-shmem", 3)
    site = next(each for each in run.root.sites.sites if each.kind == "shared" and each.owner)
    assert "`Rounds.pinHostBuffer` of rounds 1.2" in runtimes.advice_for(run.root, [site])
    assert runtimes.packages_of(run.root)["rounds.jar"] == "1.2"


def test_zgc_is_no_leak_and_its_heap_counts_once(rounds):
    report = rounds("clean", "-XX:+UseZGC").report
    assert report["verdict"] == "healthy"
    assert report["peak_bytes"] < 400 * MIB
    assert not [each for each in report["findings"] if each["kind"] == "spike"]
