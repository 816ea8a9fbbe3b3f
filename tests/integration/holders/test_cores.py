"""`report` and `compare` on core files, which `gcore` takes from real processes."""

import gzip
import json
import lzma
import random
import shutil
import subprocess
import sys
from pathlib import Path

import lz4.frame
import pytest
import zstandard
from support import PROGRAMS, find_library, memwhy, memwhy_inline
from support.allocators import ROUNDS, check_sizes, sizes_of
from support.cores import read_damaged, take_core
from support.keepers import SCRIPT, keeper

from memwhy.holders.contents import contents_of
from memwhy.holders.sources.core import CoreFile


def process_in(*arguments):
    done = memwhy_inline(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["processes"][0]


def text_of(*arguments):
    done = memwhy_inline(*arguments)
    return " ".join((done.stdout + done.stderr).split())


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("built") / "server"
    subprocess.run(["c++", "-O1", "-pthread", PROGRAMS / "mixed_heap.cc", "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def small(program, tmp_path_factory):
    """The core of a process that has done one round, with one heap for all threads."""
    with keeper("env", "MALLOC_ARENA_MAX=1", program) as job:
        job.leak()
        return take_core(job.pid, tmp_path_factory.mktemp("cores") / "small")


@pytest.mark.parametrize("library", [None, "libjemalloc.so.2"])
def test_cores_of_a_native_process_say_what_filled_it_and_what_grew(library, program, tmp_path):
    with keeper("env", f"LD_PRELOAD={find_library(library) if library else ''}", program) as job:
        for name in ("early", "late"):
            for _ in range(ROUNDS):
                job.leak()
            take_core(job.pid, tmp_path / name)
            if name == "early":
                alive = contents_of(job.pid)
    found = process_in("report", tmp_path / "early")
    assert (found["pid"], found["name"], found["rss_bytes"]) == (job.pid, "server", None)
    assert found["holders"][0]["path"] == list(alive.holders[0].path)
    check_sizes(sizes_of(found))
    assert ["all zeros" in each["summary"] for each in found["blind_spots"]] == [True]
    check_sizes(sizes_of(process_in("compare", tmp_path / "early", tmp_path / "late")))
    assert "No holder grew" in text_of("compare", tmp_path / "late", tmp_path / "early")


def test_cores_of_a_python_give_the_holder_that_it_had_alive(tmp_path):
    with keeper(sys.executable, SCRIPT, "instance_attribute") as job:
        for name in ("early", "late"):
            for _ in range(20):
                job.leak()
            take_core(job.pid, tmp_path / name)
        alive = contents_of(job.pid).holders[0]
    first = process_in("report", tmp_path / "late")["holders"][0]
    assert (first["path"], first["entries"]) == (list(alive.path), alive.entries)
    assert first["retained_bytes"] == pytest.approx(alive.retained_bytes, rel=0.05)
    change = process_in("compare", tmp_path / "early", tmp_path / "late")
    assert change["holders"][0]["path"][0] == "service.sessions"
    assert {each["name"]: each["count"] for each in change["types"]}["Request"] == alive.entries / 2
    assert "hunter2" not in json.dumps(change) + text_of("report", tmp_path / "late")
    refusal = text_of("report", tmp_path / "late", "--root", tmp_path)
    assert f"it needs {Path(sys.executable).resolve()} (missing)" in refusal


@pytest.mark.parametrize("module", [zstandard, lz4.frame, lzma, gzip])
def test_a_compressed_core_gives_the_same(module, small, tmp_path):
    (tmp_path / "packed").write_bytes(module.compress(small.read_bytes()))
    plain, packed = (process_in("report", each) for each in (small, tmp_path / "packed"))
    assert packed | {"core": None} == plain | {"core": None}


def test_a_new_process_loads_all_that_a_core_needs(small):
    for command in (["report", small], ["compare", small, small]):
        assert memwhy(*command).stdout == memwhy_inline(*command).stdout != ""


def test_files_are_taken_from_the_root_and_must_be_the_same_build(small, program, tmp_path):
    core = CoreFile(str(small))
    for path in {Path(each.path) for each in core.index.files}:
        (tmp_path / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / path.relative_to("/"))
    core.close()
    assert "sessions" in sizes_of(process_in("report", small, "--root", tmp_path))
    shutil.copy(shutil.which("true"), tmp_path / program.relative_to("/"))
    found = process_in("report", small, "--root", tmp_path)
    assert f"{program} (another build)" in found["blind_spots"][0]["summary"]
    assert "lost" not in sizes_of(found)


def test_what_cannot_be_done_with_a_core_is_refused_by_name(small, tmp_path):
    (tmp_path / "cut").write_bytes(small.read_bytes()[:100_000])
    assert "cut short" in text_of("report", tmp_path / "cut")
    assert "--html is for a recording" in text_of("report", small, "--html", tmp_path / "page")
    assert "goes only with other core files" in text_of("compare", small, tmp_path)
    assert "--root is for a core file" in text_of("report", tmp_path, "--root", tmp_path)


def test_a_damaged_core_gets_a_result_or_an_error(small, tmp_path):
    whole, chance = small.read_bytes(), random.Random(1)
    results = [read_damaged(whole, tmp_path / "damaged", chance) for _ in range(20)]
    assert any(results)
    assert not all(results)
