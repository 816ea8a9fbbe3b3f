"""Measuring a table's spans, of which only a few change between readings."""

import ctypes
import mmap
import os
import struct
from contextlib import closing

import pytest

from memwhy.probes import pagemap, proc
from memwhy.probes.tracer import table
from memwhy.record.processes.residency import Residency

SPAN_BYTES, COUNT, SLOT = 16 * pagemap.PAGE_BYTES, 40, 3
HEADER = table.Header._make([0] * len(table.Header._fields))
SITES = [table.TableSite(SLOT, 1, "block", 1, 1, 1, 0, 0, 0, 0, 0)]


@pytest.fixture
def memory():
    with mmap.mmap(-1, COUNT * SPAN_BYTES, mmap.MAP_PRIVATE) as mapping:
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
        yield mapping


@pytest.fixture
def residency():
    with closing(proc.Handle(os.getpid())) as handle:
        yield Residency(handle)


def spans_of(memory, births):
    """Return a table's bytes for consecutive blocks of `memory`. A birth of 0 is a free slot."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return b"".join(
        struct.pack("<5Q4xH2x", born and start + n * SPAN_BYTES, *[SPAN_BYTES] * 2, born, 0, SLOT)
        for n, born in enumerate(births)
    )


def touch(memory, first, count):
    memory[first * SPAN_BYTES : (first + count) * SPAN_BYTES] = b"x" * count * SPAN_BYTES


def test_the_untouched_share_follows_blocks_that_fill_and_go(memory, residency):
    touch(memory, 0, 30)
    assert residency.measure(HEADER, SITES, spans_of(memory, [1] * 40)) == {SLOT: 10 / 40}
    touch(memory, 30, 5)
    assert residency.measure(HEADER, SITES, spans_of(memory, [1] * 40)) == {SLOT: 5 / 40}
    raw = spans_of(memory, [0] * 20 + [1] * 19)
    assert residency.measure(HEADER, SITES, raw) == {SLOT: 4 / 19}
    assert [each.missing_bytes for each in residency.now(table.spans_in(raw))] == [SPAN_BYTES] * 4


def test_a_new_block_at_a_full_ones_address_is_measured(memory, residency):
    touch(memory, 0, COUNT)
    assert residency.measure(HEADER, SITES, spans_of(memory, [1] * COUNT)) == {}
    memory.madvise(mmap.MADV_DONTNEED, 17 * SPAN_BYTES, SPAN_BYTES)
    raw = spans_of(memory, [2 if n == 17 else 1 for n in range(COUNT)])
    assert residency.measure(HEADER, SITES, raw) == {SLOT: 1 / COUNT}


def test_a_span_that_is_newer_than_its_site_waits_for_the_next_reading(memory, residency):
    raw = spans_of(memory, [1])
    assert residency.measure(HEADER, [], raw) == {}
    assert residency.measure(HEADER, SITES, raw) == {SLOT: 1}
