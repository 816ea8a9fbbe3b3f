"""Other projects' tests give the same results with and without memwhy."""

import subprocess
from xml.etree import ElementTree

import pytest
from support import MEMWHY, environment_with, find_python

pytestmark = [pytest.mark.systems, pytest.mark.timeout(3600)]


def outcomes(command, path):
    subprocess.run([*command, "--junit-xml", path], cwd=path.parent, check=False)
    return {
        (case.get("classname"), case.get("name")): [
            each.tag for each in case if each.tag in ("error", "failure", "skipped")
        ]
        for case in ElementTree.parse(path).iter("testcase")
    }


def assert_same(command, folder, least):
    plain = outcomes(command, folder / "plain.xml")
    assert len(plain) > least
    assert outcomes([MEMWHY, "run", "-o", "out", "--", *command], folder / "traced.xml") == plain
    print(f"{len(plain)} results are the same")


def test_numpy(tmp_path):
    python = environment_with("numpy", "pytest", "hypothesis") / "python"
    # f2py's tests cannot be collected without Meson.
    flags = ["-m", "not slow", "--continue-on-collection-errors", "--tb=no"]
    assert_same([python, "-m", "pytest", "-qq", "--pyargs", "numpy", *flags], tmp_path, 9999)


def test_cpython(tmp_path):
    python = find_python("3.13")
    if subprocess.run([python, "-c", "import test.test_mmap"], check=False).returncode:
        pytest.skip("this Python was installed without its tests")
    parts = ["threading", "subprocess", "mmap", "ctypes", "multiprocessing_fork"]
    assert_same([python, "-m", "test", *(f"test_{part}" for part in parts)], tmp_path, 999)
