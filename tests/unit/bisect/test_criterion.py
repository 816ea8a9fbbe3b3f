"""What a search takes "bad" to mean, given its two ends."""

from support.synthetic import T, process, recording

from memwhy.bisect.criterion import learn
from memwhy.comparison.side import Side


def side(level_mib, spike_mib=0):
    return Side(recording(process(level_mib + spike_mib * ((T > 20) & (T < 24)), {})))


def test_a_higher_peak_is_followed_by_the_peak_whatever_level_a_trial_ends_at():
    criterion = learn(side(100, 200), side(100, 600))
    assert criterion.text == "the job's peak nearer to 700 MiB than to 300 MiB"
    assert [round(criterion.position(each)[0]) for each in (side(280), side(50, 650))] == [0, 1]


def test_ends_that_do_not_differ_give_nothing_to_search_for():
    assert learn(side(100, 200), side(100, 200)) is None
