"""A service's verdict at each moment of its run, as `report --live` and the alerts see it.

The tables are post-GC sizes, as (seconds, MiB), from real services with occasional large requests.
"""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from support.synthetic import MIB, process, readings, recording

from memwhy.diagnose import diagnose
from memwhy.model.series import Readings
from memwhy.model.sites import Frame, Site
from memwhy.store.period import within

TIMES = np.arange(0, 601.0)
PAGES = Site("reservation", (Frame("v8::base::OS::Allocate", library="/bin/node", address=1),))


def reports(job, every_s=30):
    whole = recording(job)
    ends_s = range(30, int(job.end_s) + 1, every_s)
    return [diagnose(replace(within(whole, 0, end_s), period=None)) for end_s in ends_s]


def story(job):
    return [verdict for verdict, _ in groupby(each.verdict for each in reports(job))]


def after_each(table):
    """Return the number of GCs so far, what the last one left, and its age, at each time."""
    times_s, sizes = np.array(table).T
    last = np.searchsorted(times_s, TIMES, "right") - 1
    return last + 1, sizes[last], TIMES - times_s[last]


def go(table):
    count, marked, age_s = after_each(table)
    columns = {"used": marked + age_s / 2, "marked": marked, "goal": 2 * marked, "limit": 0}
    gauge = readings(Readings, TIMES, **columns, collections=count)
    return process(250, times=TIMES, facts={"runtime": "go"}, gauges={"go": gauge})


def node(table):
    sizes = after_each(table)[1]
    return process(400, {PAGES: sizes}, times=TIMES, executable="/bin/node")


def jvm(table, old_collections_s=()):
    count, old, age_s = after_each(table)
    counters = {"used": old + age_s, "old_used": old, "committed": 380, "maximum": 384}
    counters |= {"collections": count, "full_collections": 0, "survivors": 0}
    counters |= {"old_collections": np.searchsorted(old_collections_s, TIMES, "right") + 0 * old}
    return process(450, {}, times=TIMES, jvm=counters, libraries=("/jdk/libjvm.so",))


def test_what_was_loaded_is_not_extrapolated_past_the_last_gc():
    loading = [(0, 3), (1, 6), (2, 12), (3, 25), (4, 51)]
    serving = [(33, 91), (141, 63), (182, 80), (290, 64), (332, 64), (394, 64), (414, 99)]
    serving += [(493, 84), (516, 86), (528, 79)]
    assert story(go(loading + serving)) == ["inconclusive", "healthy"]


def test_gcs_during_large_requests_do_not_undo_level_ones():
    sizes = [(0, 58), (40, 160), (135, 65), (150, 70), (160, 65), (200, 90), (285, 68), (300, 110)]
    sizes += [(340, 70), (360, 250), (435, 125), (470, 200), (495, 111), (500, 150), (510, 69)]
    assert story(node([*sizes, (560, 105)])) == ["healthy", "inconclusive", "healthy"]


def test_a_fall_counts_as_a_gc_though_the_heap_then_stays_level():
    assert story(node([(0, 58), (20, 160), (100, 63), (200, 140), (300, 63)]))[-1] == "healthy"


def test_a_heap_that_long_stays_as_its_only_gc_left_it_is_level():
    sizes = [(0, 58), (140, 110), (210, 65), (350, 67), (495, 93)]
    assert story(node(sizes)) == ["healthy", "inconclusive", "healthy"]


def test_pages_that_were_not_compacted_are_no_leak():
    left = [(110, 67), (215, 69), (305, 75), (335, 76), (450, 81), (485, 87), (535, 87), (595, 75)]
    sizes = sorted([(0, 58), *left, *((time_s - 10, 130) for time_s, _ in left)])
    assert "problem" not in story(node(sizes))


def test_a_cycle_that_finds_a_large_request_in_use_shows_no_leak():
    sizes = [(0, 40), (12, 62), (33, 64), (42, 65), (49, 65), (57, 65), (67, 69), (85, 69)]
    sizes += [(139, 70), (173, 97), (174, 120), (176, 120), (179, 127), (184, 145), (187, 125)]
    sizes += [(189, 129), (205, 128), (222, 73), (240, 73), (262, 87), (275, 130), (325, 73)]
    assert "problem" not in story(jvm(sizes, [175, 188, 221, 274, 324]))


def test_promotion_after_the_last_old_gc_is_no_leak():
    sizes = [(0, 60), (30, 84), (55, 100), (85, 111), (115, 137), (220, 137), (325, 155)]
    sizes += [(362, 197), (412, 150), (425, 155), (490, 175), (525, 200), (590, 240)]
    assert "problem" not in story(jvm(sizes, [411]))


def test_promotion_that_has_paused_is_not_doubted_again_by_chance():
    filling = [(time_s, 100 + time_s / 30) for time_s in (0, 12, 25, 42, 80, 120)]
    later = [(200, 104), (280, 104), (310, 108), (360, 111), (420, 115), (480, 117), (560, 122)]
    assert story(jvm(filling + later)) == ["inconclusive", "healthy"]


def test_one_gc_during_a_large_request_does_not_clear_a_steady_rise():
    sizes = [(time_s, 60 + time_s / 40 + 20 * (time_s == 320)) for time_s in range(0, 600, 40)]
    assert {each.verdict for each in reports(jvm(sizes))[1:]} == {"inconclusive"}


@pytest.mark.parametrize("rate", [0.012, 0.05, 0.1])
def test_the_floor_allows_for_a_leak_that_freed_garbage_has_hidden(rate):
    garbage = {time_s: 70 * (time_s < 400) for time_s in range(0, 600, 20)}
    sizes = [(time_s, 60 + rate * time_s + size) for time_s, size in garbage.items()]
    healthy = [each for each in reports(jvm(sizes, [399])) if each.verdict == "healthy"]
    assert min(each.detection_floor_bytes_per_second for each in healthy) > rate * MIB


def simulated(seed, rate):
    """A third of the GCs come during a large request. A cache fills for two minutes."""
    draw = np.random.default_rng(seed)
    times_s = np.append(0, np.cumsum(5 + draw.exponential(40, 40)))
    in_use = draw.uniform(5, 60, len(times_s)) * (draw.random(len(times_s)) < 1 / 3)
    return [*zip(times_s, 60 + np.minimum(times_s / 30, 4) + rate * times_s + in_use, strict=True)]


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_service_settles_and_stays_so(seed):
    verdicts = story(go(simulated(seed, 0)))
    assert "problem" not in verdicts
    assert (verdicts[-1], len(verdicts) <= 4) == ("healthy", True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [0.012, 0.3])
def test_a_leak_is_never_above_the_floor(seed, rate):
    floors = (each.detection_floor_bytes_per_second for each in reports(go(simulated(seed, rate))))
    assert min(filter(None, floors), default=np.inf) > rate * MIB
