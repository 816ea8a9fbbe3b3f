"""When a process's size earns a snapshot of its holders."""

from memwhy.record.collectors.high_water import HighWaterMark


def snapshots_at(sizes, spent_share=0):
    """The sizes that get one, with two readings a second."""
    mark, taken = HighWaterMark(least_bytes=100), []
    for number, size in enumerate(sizes, 1):
        mark.add(size, number / 2)
        if mark.is_due(spent_share):
            mark.note_snapshot()
            taken.append(size)
    return taken


def test_a_rise_that_was_caught_just_short_of_its_top_gets_a_second_snapshot():
    sizes = [50, 970, *[1000] * 20]
    assert snapshots_at(sizes) == [970, 1000]
    assert snapshots_at(sizes, spent_share=0.5) == [970]


def test_slow_growth_gets_a_snapshot_only_for_each_twentieth():
    assert snapshots_at(range(1000, 1120, 2)) == [1000, 1050, 1104]
