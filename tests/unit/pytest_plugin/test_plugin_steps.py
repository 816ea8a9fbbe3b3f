"""The plugin's decision on whether a test leaks, from simulated samples of its blocks."""

import itertools
import math
import random

import pytest

from memwhy.diagnose.decide import State
from memwhy.pytest_plugin.steps import SAMPLE_BYTES, StepSnapshot, growth_in

STEPS = 30


def snapshots(seed, block_bytes, kept, dropped=lambda step: 0, at_first=0):
    """Each step keeps so many blocks, and frees so many of the oldest."""
    draw, names = random.Random(seed), itertools.count()
    chance = -math.expm1(-block_bytes / SAMPLE_BYTES)
    sample = round(block_bytes / chance), block_bytes

    def blocks(count):
        return [next(names) if draw.random() < chance else None for _ in range(count)]

    live = blocks(at_first)
    for step in range(STEPS + 1):
        yield StepSnapshot({"line": {name: sample for name in live if name is not None}}, 0)
        live = live[dropped(step) :] + blocks(kept(step))


@pytest.mark.parametrize(("block_bytes", "count"), [(100_000, 1), (30_000, 1), (100, 300)])
def test_30_kb_a_step_is_a_leak(block_bytes, count):
    for seed in range(20):
        growth = growth_in([*snapshots(seed, block_bytes, lambda _: count)])
        assert growth.state() is State.LEAKING
        assert growth.rate.mid == pytest.approx(block_bytes * count, rel=0.35)


@pytest.mark.parametrize("turnover", [100, 2000])
def test_a_full_cache_that_turns_over_is_not_growth(turnover):
    for seed in range(20):
        steps = snapshots(seed, 2000, lambda _: turnover, lambda _: turnover, at_first=2000)
        assert growth_in([*steps]) is None


def test_a_cache_that_has_filled_is_not_growth():
    assert growth_in([*snapshots(0, 100_000, lambda step: step < 15)]) is None


def test_growth_that_begins_late_is_not_passed():
    assert growth_in([*snapshots(0, 100_000, lambda step: step > 24)]).state() is State.UNSETTLED


def test_growth_that_no_line_explains():
    growth = growth_in([StepSnapshot({}, step << 20) for step in range(STEPS)])
    assert (growth.rate.mid, growth.lines) == (pytest.approx(1 << 20), {})
