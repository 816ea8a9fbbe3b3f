"""Whether `compare` calls each problem of the first run cured, not cured, or undecided."""

import pytest
from support.synthetic import T, process, recording, site

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare

LINE = site(7)


def side(rate, times=T):
    """`rate` is in MiB a second."""
    leaked = rate * times
    return Side(recording(process(50 + leaked, {LINE: leaked}, times=times, cpu_ms=100 * times)))


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        (side(0), "cured"),
        (side(1), "not-cured"),
        (side(0.1), "not-cured"),
        (side(0, T / 12), "cannot-tell"),
    ],
)
def test_each_problem_gets_an_answer(after, outcome):
    assert [each.outcome for each in compare(side(1), after).problems] == [outcome]


def test_a_run_whose_floor_is_above_the_leak_cannot_tell():
    [problem] = compare(side(0.05, 20 * T), side(0, T / 4)).problems
    assert (problem.outcome, "would have shown only" in problem.reason) == ("cannot-tell", True)
