"""Joining the log's spans and the tails' readings into one table for each subject."""

import numpy as np
import pytest

from memwhy.model.series import Readings
from memwhy.model.sites import Site
from memwhy.store import rows
from memwhy.store.records import Row, ShareRow


@pytest.mark.parametrize(
    ("stored", "chosen"),
    [
        ([(0, 2), (0, 0), (1, 1), (2, 2)], [1, 2, 3]),  # the tails have all of the span
        ([(0, 2), (2, 2), (3, 3)], [0, 2]),  # they have only its end
        ([(0, 3), (0, 1), (2, 2), (3, 3)], [1, 2, 3]),  # a tail begins with its first part
        ([(5, 5), (5, 5), (1, 1)], [2, 1]),
        ([(4, 3)], []),
    ],
)
def test_each_moment_is_in_the_finest_row_that_loses_nothing(stored, chosen):
    assert rows.without_overlaps(*np.array(stored, float).T).tolist() == chosen


def test_malformed_readings_are_dropped_and_huge_values_are_kept():
    gauge = rows.ReadingRows()
    gauge.add([Row(1, 0, 9, [1, 2], [3, 4]), Row(2, 0, 0, [7, 7]), Row(1, 10, 10, [5])])
    gauge.add([Row(1, 20, 29, [5, 6], [7]), Row(1, 30, 30, [2**64 - 1, 8])])
    table = gauge.take(1, Readings, ["a", "b"], offset_s=1)
    assert table.start_s.tolist() == [1, 1.03]
    assert table.low.tolist() == [[1, 2], [2.0**64, 8]]
    assert table.high.tolist() == [[3, 4], [2.0**64, 8]]
    assert list(gauge.subjects) == [2]


@pytest.mark.parametrize("other_id", [2, 2**32 - 1])
def test_each_site_gets_a_column_and_impossible_sizes_become_zero(other_id):
    def row(time_ms, ids, sizes):
        arrays = np.array(ids, "<u4").tobytes(), np.array(sizes, "<f4").tobytes()
        return ShareRow(1, time_ms, time_ms, *arrays)

    gauge = rows.SiteRows()
    gauge.add([row(0, [1], [5]), row(1, [1], [5, 5]), row(2, [other_id, 1], [7, np.nan])])
    table = gauge.take(1, lambda id_: Site("block", name=str(id_)), offset_s=0)
    assert [site.name for site in table.sites] == ["1", str(other_id)]
    assert table.start_s.tolist() == [0, 0.002]
    assert table.low.tolist() == table.high.tolist() == table.reserved.tolist() == [[5, 0], [0, 7]]
