"""`memwhy bisect package` and `bisect env`, on wheels and conda packages that the tests make."""

import os
import shutil
import subprocess
import sys

import pytest
from support import CASES, case_environment, memwhy
from support.bisecting import (
    bisect,
    conda_channel,
    culprits,
    holding,
    settings,
    snapshot,
    venv,
    wheel,
)

SIZES = {"1.0": 1, "1.1": 1, "1.2rc1": 80, "1.2": 1, "1.3": 80, "1.4": 80, "1.10": 1, "2.0": 1}


@pytest.fixture
def releases(tmp_path):
    for version, size in SIZES.items():
        wheel(tmp_path, "thing", version, holding(size))
    (tmp_path / "job.py").write_text("import thing")
    prefix = venv(tmp_path, "env", "thing==1.4")
    return settings(tmp_path, PATH=f"{prefix}/bin:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("bounds", "direction", "version"),
    [
        (["--good", "1.0", "--bad", "1.4"], "introduced", "1.3"),
        (["--good", "2", "--bad", "1.3"], "fixed", "1.10"),
        (["--good", "1.0"], "introduced", "1.3"),
        ([], "fixed", "1.10"),
    ],
)
def test_the_release_at_fault(tmp_path, releases, bounds, direction, version):
    before = snapshot(tmp_path / "env")
    result = bisect(tmp_path, "package", "Thing", *bounds, "--", "python", "job.py", env=releases)
    assert (result["direction"], culprits(result)) == (direction, [("thing", version)])
    assert "1.2rc1" not in [trial["value"] for trial in result["trials"]]
    assert snapshot(tmp_path / "env") == before


def test_an_index_from_pips_own_file_with_a_yanked_release(tmp_path, releases):
    (page := tmp_path / "simple" / "thing").mkdir(parents=True)
    links = (
        f'<a href="{path.as_uri()}"{" data-yanked" if "-1.3-" in path.name else ""}>{path.name}</a>'
        for path in (tmp_path / "wheels").iterdir()
    )
    (page / "index.html").write_text(f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>")
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {page.parent.as_uri()}\n")
    env = {k: v for k, v in releases.items() if not k.startswith("PIP_")}
    env |= {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "XDG_CONFIG_DIRS": str(tmp_path)}
    command = ["--", "env/bin/python", "job.py"]
    result = bisect(
        tmp_path, "package", "thing", "--good", "1.1", "--bad", "1.4", *command, env=env
    )
    assert (culprits(result), result["is_range"]) == ([("thing", "1.3")], False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["package", "thnig"], "no release of 'thnig'"),
        (["package", "thing==1"], "not the name of a package"),
        (["package", "thing", "--good", "1.5"], "has no release 1.5"),
        (["package", "thing", "--good", "old"], "'old' is not a version"),
        (["env", "env", "missing"], "'missing' is not a virtual or conda environment"),
        (["env", "env", "./env/"], "one environment"),
    ],
)
def test_bad_use_is_named_before_any_trial(tmp_path, releases, arguments, words):
    command = ["--", "python", "-c", "open('ran', 'w')"]
    done = memwhy("bisect", *arguments, *command, cwd=tmp_path, env=releases)
    assert done.returncode == 2
    assert words in done.stderr
    assert not (tmp_path / "ran").exists()


def test_two_packages_that_are_at_fault_only_together(tmp_path):
    for name in "abcde":
        for version in (1, 2):
            needs = [f"a=={version}"] if name == "c" else []
            wheel(tmp_path, name, version, f"version = {version}", needs)
    venv(tmp_path, "good", *(f"{name}==1" for name in "abcd"))
    bad = venv(tmp_path, "bad", *(f"{name}==2" for name in "abcde"))
    (next(bad.glob("lib/*/site-packages")) / "by_hand.py").write_text("")
    (tmp_path / "job.py").write_text(
        "import a, b, c, d\nassert a.version == c.version\n"
        f"if b.version == d.version == 2: {holding(80)}"
    )
    shutil.rmtree(tmp_path / "wheels")
    before = snapshot(tmp_path / "good"), snapshot(bad)
    result = bisect(tmp_path, "env", "good", "bad", "--", "python", "job.py")
    assert (culprits(result), result["is_range"]) == ([("b", "2"), ("d", "2")], False)
    assert "skipped" not in [trial["outcome"] for trial in result["trials"]]
    assert [each["name"] for each in result["untested"]] == ["by_hand.py"]
    assert (snapshot(tmp_path / "good"), snapshot(bad)) == before


def test_a_cause_that_cannot_be_swapped_blames_no_package(tmp_path):
    for version in (1, 2):
        wheel(tmp_path, "a", version, f"version = {version}")
    venv(tmp_path, "good", "a==1")
    site = next(venv(tmp_path, "bad", "a==2").glob("lib/*/site-packages"))
    (site / "sitecustomize.py").write_text(holding(80))
    result = bisect(tmp_path, "env", "good", "bad", "--", "python", "-c", "import a")
    assert result["culprits"] == []
    assert [each["name"] for each in result["untested"]] == ["sitecustomize.py"]


def test_conda_environments(tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    packages = {
        ("table", v): holding(size) for v, size in {"1": 1, "2": 1, "3": 80, "4": 80}.items()
    }
    packages |= {(name, v): v for name in ("other", "base", "loader") for v in "12"}
    depends = {("table", "4"): ["base >=2,<3.0a0"], ("table", "1"): ["base"]}
    channel = conda_channel(tmp_path, packages, depends | {("loader", "1"): ["table <4"]})
    env = settings(tmp_path, MAMBA_ROOT_PREFIX=f"{tmp_path}/mamba", HOME=str(tmp_path))
    for name, table, rest in [("good", 1, 1), ("bad", 4, 2)]:
        specs = [f"table={table}", *(f"{each}={rest}" for each in ("other", "base", "loader"))]
        create = ["micromamba", "create", "-qy", "-n", name, "--override-channels", "-c", channel]
        subprocess.run([*create, *specs], env=env, check=True)
    before = snapshot(tmp_path / "mamba" / "envs")
    job = f'cd "$CONDA_PREFIX/share" && echo >> other && exec {sys.executable} table'
    command = ["--", "sh", "-c", job]
    result = bisect(tmp_path, "env", "good", "bad", *command, env=env)
    assert (culprits(result), result["is_range"]) == ([("table", "4")], False)
    mixtures = [trial["value"] for trial in result["trials"] if "table" in trial["value"]]
    assert all("base" in each and "loader" in each for each in mixtures)
    assert snapshot(tmp_path / "mamba" / "envs") == before
    env["CONDA_PREFIX"] = f"{tmp_path}/mamba/envs/bad"
    result = bisect(tmp_path, "package", "table", "--good", "1", *command, env=env)
    assert culprits(result) == [("table", "3")]


@pytest.mark.systems
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("good", "direction", "version"),
    [("1.14.6", "introduced", "1.16.0"), ("1.21.6", "fixed", "1.16.1")],
)
def test_the_numpy_release_behind_the_mpi_leak(tmp_path, good, direction, version):
    prefix = case_environment("mpi-allreduce:leaky")
    env = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    job = ["mpiexec", "-n", "2", "python", CASES / "mpi-allreduce" / "quick_job.py"]
    result = bisect(
        tmp_path, "package", "numpy", "--good", good, "--bad", "1.16.0", "--", *job, env=env
    )
    assert (result["direction"], culprits(result)) == (direction, [("numpy", version)])
