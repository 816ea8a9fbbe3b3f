"""Checks that a program's heap is read the same under any allocator."""

import pytest

from memwhy.holders.contents import contents_of
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.paths import name_of
from support import MIB
from support.keepers import keeper

DEBIANS = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"]
ROUNDS = 6


def sizes_of(contents):
    """In MiB a round, by the holder's name or else its state."""
    holders = contents["holders"] if isinstance(contents, dict) else map(vars, contents.holders)
    return {
        each["path"][0] if each["state"] == "kept" else each["state"]: (
            (each.get("gained_bytes") or each["retained_bytes"]) / MIB / ROUNDS
        )
        for each in reversed([*holders])
    }


def check_sizes(sizes):
    """Of mixed_heap.cc."""
    assert sizes["frames"] == pytest.approx(6, rel=0.15)
    assert sizes["sessions"] == pytest.approx(5.2, rel=0.2)
    assert sizes["lost"] == pytest.approx(2, rel=0.35)


def check_mixed_heap(*command):
    with keeper(*command) as job:
        for _ in range(ROUNDS):
            job.leak()
        contents = contents_of(job.pid)
        check_sizes(sizes_of(contents))
        assert contents.unplaced_bytes < 0.08 * contents.live_bytes
        assert contents.live_bytes == pytest.approx(ROUNDS * 13.5 * MIB, rel=0.1)
        grown = {(each.state, each.path[0] if each.path else "") for each in job.holders()}
        assert {("kept", "sessions"), ("kept", "frames"), ("lost", "")} <= grown
    # The chain's newest links are in slabs that the census has not seen.
    with keeper(*command, "chain") as job:
        job.leak()
        with Inquiry(job.pid) as inquiry:
            look = inquiry.census()
            links = [each.address for each in look.heap.sample(20, None) if each.size_bytes == 48]
            job.leak()
            paths = look.paths(links).values()
    assert {(path.state, name_of(path.steps[:1])) for path in paths} == {("kept", "chain")}
