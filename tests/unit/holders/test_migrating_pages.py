"""`pagemap` shows a page that is being migrated as swapped. Migration cannot be held up from user
space, so these tests stand in for its first answers."""

import ctypes
import os

import pytest

from memwhy.holders.sources.process import LiveProcess, _PageState
from memwhy.probes.pagemap import PAGE_BYTES


@pytest.mark.parametrize(("swapped_reads", "swapped_pages"), [(3, 0), (10**6, 1)])
def test_a_page_is_swapped_only_if_it_stays_so(monkeypatch, swapped_reads, swapped_pages):
    block = ctypes.create_string_buffer(b"x" * 2 * PAGE_BYTES)
    page = -(-ctypes.addressof(block) // PAGE_BYTES) * PAGE_BYTES
    memory, copy = LiveProcess.open(os.getpid()), bytearray(PAGE_BYTES)
    answers, real = (bytes([_PageState.SWAPPED]) for _ in range(swapped_reads)), memory._states_now
    monkeypatch.setattr(memory, "_states_now", lambda *place: next(answers, None) or real(*place))
    assert memory.read_anonymous(page, memoryview(copy)) == swapped_pages
    assert copy.count(b"x") == (0 if swapped_pages else PAGE_BYTES)
    memory.close()
