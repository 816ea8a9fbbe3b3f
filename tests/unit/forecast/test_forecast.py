"""`memwhy forecast`: fitting power laws, predicting from synthetic runs, and refusing bad input."""

from dataclasses import replace

import numpy as np
import pytest
from support import memwhy
from support.synthetic import MIB, T, process, recording, site

from memwhy.comparison.side import Side
from memwhy.errors import MemwhyError
from memwhy.forecast.laws import Points, estimate
from memwhy.forecast.predict import predict
from memwhy.forecast.runs import SmallRun
from memwhy.render.forecast import forecast_sections
from memwhy.render.terminal import plain_text

PART, WHOLE = site(13), site(15)


@pytest.mark.parametrize(
    ("law", "sizes"),
    [
        (lambda x: 500 + 0 * x, [2, 3]),
        (lambda x: 100 * x, [2, 3]),
        (lambda x: 100 * x**2, [2, 3]),
        (lambda x: 100 * (x - 1), [2, 3]),
        (lambda x: 100 * x * (x - 1), [2, 3]),
        (lambda x: 300 + 100 * x, [2, 3]),
        (lambda x: 900 / x, [2, 3]),
        (lambda x: 100 * x**1.4, [2, 4]),
        (lambda x: 300 + 50 * x**2, [1, 2, 4]),
    ],
)
def test_a_law_is_found_through_noise(law, sizes):
    x, draw = np.array(sizes, float), np.random.default_rng(0)
    for _ in range(5):
        y = law(x) * draw.uniform(0.99, 1.01, len(x))
        found = estimate(Points(x, y, 0.02 * y), 16, counts_ranks=True)
        assert found.value == pytest.approx(law(16), rel=0.1)
        assert found.low <= law(16) <= found.high


def held(lines, label="job", base=10):
    sites = {line: np.full_like(T, size) for line, size in lines.items()}
    return process(base + sum(lines.values()), sites, label=label, group="job", is_root=True)


def run(*processes, size=None, status=0):
    return SmallRun("run", Side(replace(recording(*processes), status=status)), size)


def gather(ranks):
    others = [held({PART: 100}, f"rank {n}") for n in range(1, ranks)]
    return run(held({PART: 100, WHOLE: 100 * ranks}, "rank 0"), *others)


def test_a_gather_grows_with_the_ranks():
    forecast = predict([gather(3), gather(2)], "ranks", 64)
    assert forecast.peak_bytes == pytest.approx(64 * 210 * MIB, rel=0.01)
    assert forecast.peak_interval[0] < forecast.peak_bytes < forecast.peak_interval[1]
    assert forecast.peak_bytes < forecast.request_bytes < 1.5 * forecast.peak_bytes
    assert 6510 * MIB < forecast.request_per_rank_bytes < 1.5 * 6510 * MIB
    assert {(each.caller.line, each.exponent) for each in forecast.sites} == {(13, 1), (15, 1)}
    text = " ".join(plain_text(forecast_sections(forecast)).split())
    assert "grows with the ranks (was 200 MiB and 300 MiB)" in text
    assert "Record another run first" in text
    assert "--mem-per-cpu=" in text


def test_a_third_run_narrows_the_range():
    forecast = predict([gather(2), gather(4), gather(8)], "ranks", 16)
    assert forecast.peak_interval[1] < 1.25 * forecast.peak_bytes
    assert forecast.request_bytes > forecast.peak_interval[1]


@pytest.mark.parametrize("power", [2, 3])
def test_two_runs_allow_for_a_steep_part_that_is_still_small(power):
    def mib(size):
        return 0.2 * size + (size / 100) ** power

    forecast = predict([run(held({PART: mib(n)}), size=n) for n in (100, 200)], "size", 10_000)
    assert forecast.peak_interval[0] < mib(10_000) * MIB < forecast.peak_interval[1]
    assert "Record a third run" in forecast.summary


def test_a_line_that_is_small_now_will_dominate():
    runs = [run(held({PART: 400, WHOLE: 10 * n**2}), size=n) for n in (2, 4)]
    forecast = predict(runs, "size", 40)
    assert (forecast.sites[0].caller.line, forecast.sites[0].exponent) == (15, 2)
    assert forecast.peak_bytes == pytest.approx(16410 * MIB, rel=0.01)
    assert forecast.request_per_rank_bytes is None


def sized(*sizes, **options):
    return [run(held({PART: size}), size=2**n, **options) for n, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("runs", "scale", "words"),
    [
        (sized(100, 400, 100), "size", "job.py:13 in work follows no law"),
        (sized(100, 100), "size", "does not change"),
        (sized(100, 200, status=256), "size", "exited with status 1"),
        (sized(100, 200), "ranks", "has no ranks"),
        ([gather(2), gather(2)], "ranks", "too alike"),
        ([replace(gather(n), size=n) for n in (2, 3)], "size", "Vary only one"),
        ([run(held({}, base=100 * n), size=n) for n in (1, 2)], "size", "a third size"),
        ([run(process(50 + 5 * T * n), size=n) for n in (1, 2)], "size", "Cure that first"),
    ],
)
def test_runs_that_support_no_fit_are_refused(runs, scale, words):
    with pytest.raises(MemwhyError, match=words):
        predict(runs, scale, 16)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a --ranks 8", "two or more"),
        ("a b --size 8", "like a=100"),
        ("a=1 b=big --size 8", "'big' is not a size"),
        ("a b --ranks 0", "not a number of ranks"),
    ],
)
def test_bad_use_is_named(arguments, words):
    done = memwhy("forecast", *arguments.split())
    assert (done.returncode, words in done.stderr) == (2, True)
