"""Property tests of the growth estimator, on seeded curves that are bounded or that leak."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic import process, recording

from memwhy.diagnose import diagnose
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.phases import working_life
from memwhy.model.series import Series

SEEDS = st.integers(0, 2**32)


def times(rng):
    """Return uneven sample times from 0 to 1."""
    steps = rng.uniform(0.75, 1, rng.integers(120, 400))
    return np.concatenate([[0], steps.cumsum()]) / steps.sum()


def sawtooth(rng, t, least_teeth=2.2):
    return (t * rng.uniform(least_teeth, 25) + rng.uniform()) % 1


def wander(rng, t):
    """Noise that is pulled back to its mean, as the length of a queue is."""
    values = np.zeros(len(t))
    for index in range(1, len(t)):
        values[index] = 0.85 * values[index - 1] + rng.normal()
    return values


BOUNDED = {
    "flat": lambda rng, t: rng.normal(0, rng.uniform(0, 5), len(t)),
    "fills and stops": lambda rng, t: 100 * np.minimum(t / rng.uniform(0.05, 0.8), 1),
    "approaches a ceiling": lambda rng, t: -100 * np.exp(-t / rng.uniform(0.05, 0.9)),
    "sawtooth": lambda rng, t: 100 * sawtooth(rng, t),
    "warm-up, then sawtooth": lambda rng, t: 80 * np.minimum(t / 0.3, 1) + 50 * sawtooth(rng, t, 4),
    "two rises": lambda rng, t: sum(
        rng.uniform(20, 90) * (t > rng.uniform(0.1, 0.95)) for _ in "ab"
    ),
    "grows and gives back": lambda rng, t: 100 * t * (t < rng.uniform(0.3, 0.75)),
    "wave": lambda rng, t: 40 * np.sin(t * rng.uniform(12, 80) + rng.uniform(0, 7)),
    "wander": lambda rng, t: 5 * wander(rng, t),
    "spikes": lambda rng, t: 100.0 * (rng.uniform(size=len(t)) < 0.05),
}
LEAKS = {
    "steady": lambda rng, t: 100 * t + rng.normal(0, rng.uniform(0, 1), len(t)),
    "after warm-up": lambda rng, t: 500 * np.minimum(t / rng.uniform(0.05, 0.6), 1) + 100 * t,
    "late": lambda rng, t: 100 * np.maximum(0, t - rng.uniform(0.1, 0.6)),
    "in rare steps": lambda rng, t: (
        100 / (n := rng.uniform(5, 12)) * np.floor(n * t + rng.uniform())
    ),
    "beneath a sawtooth": lambda rng, t: 100 * t + 2000 * np.maximum(0, sawtooth(rng, t, 6) - 0.3),
    "beside a new phase": lambda rng, t: 100 * t + 400 * (t > rng.uniform(0.3, 0.9)),
    "then shutdown": lambda rng, t: 100 * t * np.minimum(1, (1 - t) / rng.uniform(0.01, 0.1)),
}


def generate(shape, seed):
    rng = np.random.default_rng(seed)
    t = times(rng)
    return t, 300 + (BOUNDED | LEAKS)[shape](rng, t)


def growing(t, values):
    trend = estimate(Series.of_points(t, values), Work(), noise=1)
    return trend if trend and trend.is_steady else None


@pytest.mark.parametrize("shape", BOUNDED)
def test_bounded_shapes_never_grow(shape):
    assert [seed for seed in range(200) if growing(*generate(shape, seed))] == []


@pytest.mark.parametrize("shape", LEAKS)
def test_leaks_are_found_with_their_rate(shape):
    trends = [growing(*generate(shape, seed)) for seed in range(200)]
    assert sum(trend is None for trend in trends) <= 2
    assert np.median([trend.mid for trend in trends if trend]) == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize(
    "grow",
    [
        lambda rng, t: rng.poisson(np.diff(t, prepend=0) * 400).cumsum() / 4,
        lambda rng, t: 100 * t + (rng.normal(0, 4, len(t)) * np.diff(t, prepend=0) ** 0.5).cumsum(),
        lambda rng, t: 100 * t + rng.normal(0, 0.5, len(t)) + rng.normal(0, 0.2, len(t)).cumsum(),
    ],
    ids=["blocks at random times", "an uneven pace", "an uneven pace and noisy readings"],
)
def test_the_interval_covers_the_true_rate_about_95_times_in_100(grow):
    rngs = [np.random.default_rng(seed) for seed in range(400)]
    trends = [trend for rng in rngs if (trend := growing(t := times(rng), grow(rng, t)))]
    assert len(trends) > 380
    assert 0.91 < np.mean([abs(trend.mid - 100) <= trend.error for trend in trends]) < 0.99


def kinds(*processes):
    findings = diagnose(recording(*processes)).findings
    return sorted((finding.kind, sorted(finding.processes)) for finding in findings)


@given(st.sampled_from([*BOUNDED, *LEAKS]), SEEDS, st.sampled_from([2, 64, 4096]))
def test_stretching_time_changes_no_kind(shape, seed, factor):
    t, values = generate(shape, seed)
    assert kinds(process(values, times=t * 256)) == kinds(process(values, times=t * 256 * factor))


@given(st.sampled_from([*BOUNDED, *LEAKS]), SEEDS, st.integers(1, 20_000))
def test_adding_a_constant_changes_only_whether_growth_matters(shape, seed, constant):
    t, values = generate(shape, seed)
    small, large = (process(values + more, times=t * 60) for more in (0, constant))
    before, after = ([kind for kind, _ in kinds(each)] for each in (small, large))
    ranks = ["healthy", "inconclusive", "problem"]
    was, now = (ranks.index(diagnose(recording(each)).verdict) for each in (small, large))
    assert was >= now
    if was and not now:  # once its growth is harmless, the rest of what it did gets its notes
        after = [kind for kind in after if kind not in ("levelled-off", "spike")]
    assert before == after or (was > now and sorted(before + after) in (["grew"], ["grew", "leak"]))


@given(st.lists(st.sampled_from([*BOUNDED, *LEAKS]), min_size=2, max_size=4), SEEDS, st.randoms())
def test_the_order_of_processes_changes_no_kind(shapes, seed, random):
    series = [generate(shape, seed + index) for index, shape in enumerate(shapes)]
    processes = [process(y, times=t * 60, label=f"p{i}") for i, (t, y) in enumerate(series)]
    assert kinds(*processes) == kinds(*random.sample(processes, len(processes)))


def test_a_shutdown_does_not_hide_a_climb_with_passing_copies():
    times = np.arange(80.0)
    values = (60 + times) * np.where(times % 3 == 1, 1.5, 1)
    values[-4:] = 200, 135, 160, 50
    trend = estimate(Series.of_points(times, values), Work(), 1)
    assert (trend.is_steady, trend.mid) == (True, pytest.approx(1, rel=0.1))


@pytest.mark.parametrize(
    ("base_mib", "verdict"), [(40, "problem"), (400, "inconclusive"), (40_000, "healthy")]
)
def test_a_few_steps_are_judged_by_their_rate_against_the_process_size(base_mib, verdict):
    t = np.linspace(0, 60, 240)
    job = process(base_mib + 10 * np.floor(t / 11), times=t)
    assert diagnose(recording(job)).verdict == verdict


@pytest.mark.parametrize("end_fall", [0.5, 300])
@pytest.mark.parametrize("wiggle", [0, 0.02])
def test_a_level_stretch_before_the_end_is_no_part_of_a_shutdown(wiggle, end_fall):
    times = np.arange(200.0)
    values = 200 + times.clip(max=161)
    values[161] += wiggle
    values[-2:] -= end_fall
    assert working_life(Series.of_points(times, values)).start_s[-1] == 197
