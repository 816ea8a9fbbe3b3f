"""Growth that is measured per marked step, and not by the clock."""

import numpy as np
import pytest

from memwhy.diagnose.estimate import Work, estimate
from memwhy.model.series import Series


@pytest.mark.parametrize("first_count_s", [0, 0.5])
def test_a_leak_per_step_is_found_from_its_start_even_if_steps_are_first_read_late(first_count_s):
    """Each step takes longer than the last, so by the clock only the end looks steady."""
    times_s = np.arange(0, 100, 0.5)
    steps = np.floor(10 * np.sqrt(times_s))
    counts = Series.of_points(times_s, steps).between(first_count_s, np.inf)
    size = Series.of_points(times_s, 100 + 5 * steps)
    rate = estimate(size, Work(steps=counts), noise=1)
    assert rate.is_steady
    assert rate.onset_s < 5
