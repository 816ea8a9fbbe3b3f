"""A real JVM, with no flag and no agent."""

import shutil
import subprocess

import numpy as np
import pytest
from support import CASES, MIB, functions
from support.synthetic import T, process, recording

from memwhy.diagnose import diagnose
from memwhy.probes.runtimes import jvm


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
    assert "heap dump" not in leak["advice"]
    parts = run.report["processes"][0]["memory"]
    assert 70 * MIB < parts[part] < 125 * MIB
    assert 10 * MIB < parts["java-heap"] <= 256 * MIB
    assert parts["java-metaspace"] > 0 < parts["stack"]


def test_a_java_heap_leak(rounds):
    (leak,) = rounds("heap").problems
    assert (leak["memory"], leak["limit"].partition(":")[0]) == ("java-heap", "java-heap")
    assert "--jfr" in leak["advice"]


def test_zgc_is_no_leak_and_its_heap_counts_once(rounds):
    report = rounds("clean", "-XX:+UseZGC").report
    assert report["verdict"] == "healthy"
    assert report["peak_bytes"] < 400 * MIB


def test_javacpps_own_cap_is_mentioned():
    job = process(20 + 5 * T, libraries=("/cache/libjnijavacpp.so",))
    assert "maxPhysicalBytes" in diagnose(recording(job)).findings[0].advice


@pytest.mark.parametrize("data", [b"", jvm.MAGIC + b"\xff" * 100, jvm.MAGIC + b"\x7f" * 100])
def test_counters_that_are_not_counters(data):
    assert jvm.parse(data) is None


def old_generation(live, garbage_rate, collected_s):
    """It is counted at each young collection, and loses its garbage at the given times."""
    seen_s = T // 3.4 * 3.4
    cleared_s = np.array([0, *collected_s])
    since_s = seen_s - cleared_s[np.searchsorted(cleared_s, seen_s, "right") - 1]
    old = 30 + np.interp(seen_s, T, live) + garbage_rate * since_s
    counters = {"used": old, "old_used": old, "committed": 900, "maximum": 1000}
    return diagnose(recording(process(900, {}, jvm=counters)))


@pytest.mark.parametrize("collected_s", range(30, 55, 3))
def test_a_late_collection_hides_no_leak_and_makes_none(collected_s):
    (leak,) = old_generation(2 * T, 0.9, [collected_s]).findings
    assert (leak.memory, leak.bytes_per_second) == ("java-heap", pytest.approx(2 * MIB, rel=0.3))
    assert old_generation(10 * np.minimum(T, 20), 0.9, [collected_s]).verdict == "healthy"
