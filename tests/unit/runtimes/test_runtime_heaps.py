"""How garbage-collected heaps and descriptors are judged, on recordings made from formulas."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import MIB, process, readings, recording

from memwhy.diagnose import diagnose
from memwhy.model.series import Readings

HOUR = np.linspace(0, 3600, 901)
JVM = ("/jdk/libjvm.so",)


def jvm(old, old_collections=0, times=HOUR, anonymous=500, **fields):
    """It makes a young collection every 40 s."""
    young = times // 40
    old = np.interp(young * 40, times, old)
    counters = {"used": old + times % 40, "old_used": old, "committed": 900, "maximum": 1000}
    counters |= {"collections": young, "full_collections": old_collections}
    counters |= {"old_collections": old_collections, "survivors": 0}
    return process(anonymous, {}, times=times, jvm=counters, libraries=JVM, **fields)


def counted(job, live):
    counts = np.log2(HOUR / 4 + 1) * 3 // 1
    sizes = np.interp(HOUR[np.searchsorted(counts, counts)], HOUR, live)
    gauge = readings(Readings, HOUR, live=sizes, counts=counts / MIB)
    return replace(job, gauges={"jvm-live": gauge}, facts={"java-jfr": "asked"})


@pytest.mark.parametrize("mib_an_hour", [10, 86, 700])
def test_promotion_with_no_old_gc_is_neither_a_leak_nor_healthy(mib_an_hour):
    report = diagnose(recording(jvm(60 + mib_an_hour * HOUR / 3600)))
    assert report.verdict == "inconclusive"
    (spot,) = (x for x in report.blind_spots if "the most that can be leaking" in x.summary)
    assert "`memwhy watch --jfr 1`" in spot.advice


def test_a_finished_job_is_asked_for_more_work_and_not_for_a_longer_recording():
    job = jvm(60 + HOUR / 10, status=0, has_ended=True, is_root=True)
    report = diagnose(replace(recording(job), status=0))
    (spot,) = (x for x in report.blind_spots if "the most that can be leaking" in x.summary)
    assert "give it enough work" in spot.advice


def test_growth_that_survives_old_gcs_is_a_leak():
    (leak,) = diagnose(recording(jvm(60 + HOUR / 10, HOUR // 900))).findings
    assert (leak.memory, leak.severity) == ("java-heap", "problem")


def test_promotion_in_bursts_is_healthy_only_above_all_of_it():
    report = diagnose(recording(jvm(60 + 90 * (HOUR > 500) + 50 * (HOUR > 2000))))
    assert report.verdict == "healthy"
    assert report.detection_floor_bytes_per_second > 140 * MIB / 3600


@pytest.mark.parametrize(("rate", "verdict"), [(0, "healthy"), (1 / 30, "problem")])
def test_counts_of_live_objects_override_promoted_sizes(rate, verdict):
    job = counted(jvm(60 + HOUR / 10), 60 + rate * HOUR)
    assert diagnose(recording(job)).verdict == verdict


def test_a_gc_at_shutdown_does_not_hide_a_leak():
    job = jvm(60 + HOUR / 10, has_ended=True, status=0)
    live = np.where(HOUR < 3590, 60 + HOUR / 10, 3)
    gauge = readings(Readings, HOUR, live=live, counts=(HOUR + 8) // 100 / MIB)
    assert diagnose(recording(replace(job, gauges={"jvm-live": gauge}))).verdict == "problem"


@pytest.mark.parametrize("seed", range(8))
def test_collections_during_large_requests_are_no_leak_at_any_time(seed):
    cycles = (HOUR // 160).astype(int)
    in_use = np.random.default_rng(seed).exponential(15, cycles[-1] + 1)[cycles]
    old = 75 + in_use + (HOUR % 160) * 0.7
    for end in range(150, len(HOUR), 50):
        job = jvm(old[:end], cycles[:end], HOUR[:end])
        assert diagnose(recording(job)).verdict != "problem"


@pytest.mark.parametrize(("mib", "memories"), [(600, []), (9000, ["heap"])])
def test_growth_that_a_heap_which_was_not_located_could_hold(mib, memories):
    job = jvm(60 + 0 * HOUR, anonymous=950 + mib * HOUR / 3600)
    findings = diagnose(recording(job)).findings
    assert [each.memory for each in findings if each.severity == "problem"] == memories


def with_descriptors(counts, anonymous=50, limit=1024):
    columns = {"open": counts, "sockets": counts - 5, "files": 5, "pipes": 0, "limit": limit}
    gauge = readings(Readings, HOUR, **{name: each / MIB for name, each in columns.items()})
    job = process(anonymous, {}, times=HOUR, gauges={"descriptors": gauge})
    return diagnose(recording(job))


def test_closing_them_at_exit_does_not_hide_descriptors_that_reached_their_limit():
    counts = np.where(HOUR[-1] > HOUR, np.minimum(24 + HOUR / 2, 1024), 5)
    (leak,) = with_descriptors(counts).findings
    assert "have reached `ulimit -n`" in leak.summary


def test_sockets_that_pile_up_are_a_leak():
    (leak,) = with_descriptors(24 + HOUR / 12).findings
    assert (leak.kind, leak.memory, leak.severity) == ("leak", "descriptors", "problem")
    assert leak.seconds_to_limit == pytest.approx(700 * 12, rel=0.02)
    assert "open sockets pile up" in leak.summary
    assert "`ulimit -n` (1,024)" in leak.summary


@pytest.mark.parametrize(
    "counts", [np.minimum(20 + HOUR, 500), 300 + 250 * np.sin(HOUR / 100), 20 + HOUR / 100]
)
def test_a_pool_a_wave_and_a_few_more_are_no_leak(counts):
    assert with_descriptors(counts).verdict == "healthy"


def test_sockets_that_have_only_just_begun_to_pile_up_are_in_doubt():
    (grew,) = with_descriptors(24 + 2 * (HOUR - HOUR[-1] + 130).clip(0)).findings
    assert (grew.kind, grew.severity) == ("grew", "note")
    assert "The count rises but only for the last" in grew.summary


def test_leaked_sockets_are_reported_with_a_memory_leak():
    (leak,) = with_descriptors(24 + HOUR / 12, anonymous=50 + HOUR).findings
    assert (leak.memory, "open sockets pile up" in leak.advice) == ("heap", True)


def test_a_leak_goes_on_in_eden_once_the_old_generation_is_full():
    live, count = 60 + HOUR / 10, HOUR // 40
    full = (count - 50).clip(0)
    counters = {"used": live, "old_used": np.minimum(live, 260), "old_maximum": 260, "survivors": 0}
    counters |= {"committed": 450, "maximum": 450, "collections": count}
    counters |= {"full_collections": full, "old_collections": full}
    job = process(500, {}, times=HOUR, jvm=counters, libraries=JVM)
    (leak,) = diagnose(recording(job)).findings
    assert (leak.memory, leak.severity) == ("java-heap", "problem")
