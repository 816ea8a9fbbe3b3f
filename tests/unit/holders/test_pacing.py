"""Tests how long a walk pauses when its reads collide with the job's `mmap` calls."""

import pytest

from memwhy.holders.sources.pacing import pause_s


@pytest.mark.parametrize("collisions", [0, 1, 3])
def test_a_job_that_seldom_maps_is_read_at_full_speed(collisions):
    assert pause_s(wall_s=0.0005, cpu_s=0.0004, collisions=collisions) == 0


def test_a_job_that_only_maps_runs_undisturbed_nine_tenths_of_the_time():
    assert pause_s(wall_s=0.003, cpu_s=0.001, collisions=200) == pytest.approx(9 * 0.003)


def test_a_few_collisions_in_a_long_interval_cost_a_short_pause():
    assert 0 < pause_s(wall_s=0.05, cpu_s=0.0498, collisions=5) < 0.005


def test_waiting_for_a_core_costs_a_pause_only_after_a_collision():
    assert pause_s(wall_s=0.011, cpu_s=0.001, collisions=1) == pytest.approx(9 * 0.01)
    assert pause_s(wall_s=0.011, cpu_s=0.001, collisions=0) == 0


def test_waits_between_two_walks_are_not_taken_for_collisions():
    assert pause_s(wall_s=30, cpu_s=0.1, collisions=500) == 0
