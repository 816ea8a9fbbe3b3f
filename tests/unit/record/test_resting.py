"""Which processes of a large job are spared a reading."""

from memwhy.probes.proc import MemoryCounters
from memwhy.record.collectors.resting import LONGEST_REST_S, Need, Resting
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records
from memwhy.units import MIB

STEADY = MemoryCounters(30 * MIB, MIB, 0, 0, 90 * MIB, 1, 31 * MIB)


def times_read(memory_at, seconds, needs=(Need.CHANGE, Need.REFRESH)):
    """Offer a process a reading each second, and return the times at which it took one."""
    info = records.ProcessRecord(key=1, pid=1, start_ticks=1, start_ms=0)
    process, resting, times_s = TrackedProcess(None, None, info, None), Resting(), []
    for now_s in range(1, seconds + 1):
        process.memory = memory_at(now_s)
        if resting.take_need(process, now_s) in needs:
            times_s.append(now_s)
    return times_s


def test_a_process_that_stays_the_same_is_read_ever_less_often_up_to_a_limit():
    times_s = times_read(lambda _: STEADY, 1000)
    assert 10 <= sum(time_s <= 60 for time_s in times_s) <= 15
    assert times_s[-1] - times_s[-2] == LONGEST_REST_S


def test_a_change_of_size_or_of_threads_is_read_at_once():
    for changed in (STEADY._replace(anonymous=31 * MIB), STEADY._replace(threads=2)):
        assert 501 in times_read(lambda now_s, x=changed: x if now_s > 500 else STEADY, 510)
    assert 501 not in times_read(lambda _: STEADY, 510)


def test_small_gains_add_up():
    times_s = times_read(lambda now_s: STEADY._replace(anonymous=now_s << 10), 600, [Need.CHANGE])
    assert times_s == [1, 258, 515]
