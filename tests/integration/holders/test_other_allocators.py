"""Holders under jemalloc, tcmalloc and mimalloc, preloaded or built into a library."""

import sys

import pytest
from support import MIB, find_library
from support.allocators import DEBIANS, check_mixed_heap
from support.keepers import PYTHON_LEAKS, SCRIPT, keeper

from memwhy.holders.contents import contents_of
from memwhy.model.allocators import advice_on_allocators

OWN_ALLOCATOR = """
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
int main(void) {
    void *pool = mmap(0, 60 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(pool, 1, 60 << 20);
    while (getchar() != EOF)
        puts(""), fflush(stdout);
}
"""


@pytest.mark.parametrize("library", DEBIANS)
def test_a_native_heap_is_read_as_under_glibc(library, build):
    check_mixed_heap("env", f"LD_PRELOAD={find_library(library)}", build("mixed_heap.cc", "-O1"))


@pytest.mark.parametrize("library", DEBIANS)
@pytest.mark.parametrize("leak", ["global_dict", "missed_decref"])
def test_pythons_holders_are_named_with_every_object_in_the_allocator(library, leak):
    preloaded = "env", f"LD_PRELOAD={find_library(library)}", "PYTHONMALLOC=malloc"
    with keeper(*preloaded, sys.executable, SCRIPT, leak) as job:
        first = job.holders()[0]
    assert (first.state, " > ".join(first.path)) == PYTHON_LEAKS[leak][:2]


@pytest.mark.parametrize("pool", ["mimalloc", "jemalloc"])
def test_arrows_own_pool_has_holders(pool):
    code = (
        "import pyarrow as pa\n"
        "column, parts = pa.repeat(1.5, 10 << 20), [pa.repeat(1, 5000) for _ in range(1000)]\n"
        "input(); input('\\n')"
    )
    with keeper("env", f"ARROW_DEFAULT_MEMORY_POOL={pool}", sys.executable, "-c", code) as job:
        job.leak()
        found = [
            (each.path[0], each.retained_bytes / MIB) for each in contents_of(job.pid).holders[:2]
        ]
    assert found == [("column", pytest.approx(80, rel=0.1)), ("parts", pytest.approx(39, rel=0.15))]


def test_an_allocator_of_the_programs_own_is_a_blind_spot_that_names_no_other(build, tmp_path):
    (tmp_path / "own.c").write_text(OWN_ALLOCATOR)
    with keeper(build(tmp_path / "own.c")) as job:
        job.leak()
        contents = contents_of(job.pid)
    (spot,) = contents.blind_spots
    assert contents.unplaced_bytes == pytest.approx(60 * MIB, rel=0.02)
    assert "60 MiB" in spot.summary
    assert "run once without" not in spot.advice


def test_advice_to_do_without_an_allocator_names_the_one_that_is_loaded():
    advice = advice_on_allocators(["/lib/libc.so.6", "/opt/lib/libtcmalloc.so.9"])
    assert "run once without tcmalloc" in advice
    assert "jemalloc" not in advice
