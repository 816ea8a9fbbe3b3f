import os
import re
import subprocess
import sys

import pytest

TESTS = """
import logging
import warnings
import pytest

kept = []

@pytest.mark.memwhy
def test_leak():
    kept.append(bytearray(300))

@pytest.fixture
def rows():
    return []

@pytest.mark.memwhy(repeat=100, max_peak="100M")
def test_clean(rows):
    assert not rows
    rows.append(b"x" * 2_000_000)

@pytest.mark.memwhy(repeat=3000)
def test_chatty():
    print("hello")
    logging.getLogger().warning("x" * 200)

@pytest.mark.memwhy(repeat=14, max_peak="20M")
def test_peak():
    big = b"x" * 80_000_000

@pytest.mark.memwhy
def test_wrong():
    assert 1 + 1 == 3

@pytest.mark.memwhy
def test_absent():
    pytest.skip("no database")

@pytest.mark.memwhy(max_peak="lots")
def test_misused():
    pass

@pytest.mark.memwhy(repeat=30)
def test_short_and_keeping():
    kept.append(bytes(100_000))

recent = __import__("collections").deque(maxlen=200)

@pytest.mark.memwhy(repeat=14)
def test_bounded():
    recent.append(bytes(100_000))

history = []

@pytest.mark.memwhy(repeat=14)
def test_twins():
    recent.append(bytes(100_000))
    history.append(recent[-1])

def test_unmarked():
    import sys
    assert not {"numpy", "rich", "memwhy.store", "memwhy.pytest_plugin.outer"} & set(sys.modules)
"""
# As if the tracer had found no room for its table.
HIDES_TABLE = """
import glob, os
for path in glob.glob(f"{os.environ.get('MEMWHY_TABLES', 'none')}/{os.getpid()}.*"):
    os.unlink(path)
"""


@pytest.fixture
def run_test(tmp_path):
    def run_test(*arguments):
        (tmp_path / "test_job.py").write_text(TESTS)
        command = [sys.executable, "-m", "pytest", "-rs", "--strict-markers", *arguments]
        # The inner pytest would load this environment's other plugins too.
        env = os.environ | {
            "PYTEST_ADDOPTS": "-p no:hypothesispytest -p no:anyio -p no:timeout -p no:rerunfailures"
        }
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        return done.returncode, " ".join(done.stdout.split())

    return run_test


def test_a_leak_fails_with_its_line(run_test):
    status, text = run_test("-k", "leak")
    assert status == 1
    assert "test_job.py:10 in test_leak kept.append(bytearray(300))" in text
    assert "each time the test runs" in text


def test_a_short_test_that_keeps_a_little(run_test):
    status, text = run_test("-k", "keeping")
    assert status == 1
    assert re.search(r"LEAK (9\d|10\d) KiB more is kept each time", text), text
    assert re.search(r"Kept by \S*kept, a list \(", text), text


def test_a_bounded_container_does_not_excuse_what_an_unbounded_one_keeps_too(run_test):
    status, text = run_test("-k", "twins")
    assert (status, bool(re.search(r"Kept by \S*history", text))) == (1, True), text


def test_a_test_that_cannot_be_traced_does_not_pass(run_test, tmp_path):
    (tmp_path / "conftest.py").write_text(HIDES_TABLE)
    status, text = run_test("-k", "clean")
    assert (status, "INCONCLUSIVE The test could not be traced" in text) == (1, True)


def test_clean_tests_pass(run_test):
    status, text = run_test("-k", "clean or chatty or bounded", "-n", "1")
    assert status == 0, text
    assert "3 passed" in text


def test_a_peak_over_the_limit_fails_with_its_line(run_test):
    status, text = run_test("-k", "peak")
    assert status == 1
    assert "over its limit of 20 MiB" in text
    assert "big = " in text


def test_failures_skips_and_misuse_are_passed_on(run_test):
    _, text = run_test("-k", "wrong or absent or misused")
    assert "2 failed, 1 skipped" in text
    assert "assert (1 + 1) == 3" in text
    assert "no database" in text
    assert "'lots' is not a size" in text


def test_it_loads_nothing_when_no_test_is_marked(tmp_path):
    (tmp_path / "test_plain.py").write_text("def " + TESTS.rpartition("def ")[2])
    subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"], cwd=tmp_path, check=True
    )
