"""A service's start-up growth is not a leak, and a leak is tracked across recycled workers."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import MIB, T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.holder import CENSUS_GAUGE
from memwhy.model.notes import Note
from memwhy.model.series import Readings
from memwhy.model.sites import Frame

IMPORTED = replace(site(1), stack=(*site(1).stack, Frame("_load", "<frozen importlib._bootstrap>")))
AUDIT = {
    "state": "kept",
    "path": ["AUDIT"],
    "entries": 20,
    "entries_per_second": 4,
    "has_removals": False,
    "bytes_per_second": 12_000,
}


def stages(**times_s):
    return tuple(Note("lifecycle", time_s, stage) for stage, time_s in times_s.items())


def loading(until_s, line=IMPORTED, **fields):
    loaded = 5 * np.minimum(T, until_s)
    return process(20 + loaded, {line: loaded}, cpu_ms=100 * T, **fields)


def verdict(*processes, **fields):
    return diagnose(recording(*processes, is_live=True, **fields)).verdict


def test_what_a_server_loads_before_it_listens_is_no_problem():
    assert verdict(loading(60)) == "problem"
    assert verdict(loading(57, notes=stages(ready=57))) == "inconclusive"  # 3 s prove nothing
    assert verdict(loading(45, notes=stages(ready=45))) == "healthy"
    assert verdict(loading(45), notes=stages(starting=0, ready=45)) == "healthy"
    assert verdict(loading(45), marks=((45, "request"),)) == "healthy"


def test_growth_that_goes_on_after_start_up_is_a_problem():
    assert verdict(loading(60, notes=stages(ready=30))) == "problem"


def test_a_service_that_has_yet_to_say_that_it_is_ready_is_in_doubt():
    assert verdict(loading(60), notes=stages(starting=0)) == "inconclusive"


def test_a_starting_fork_is_in_doubt_only_if_its_growth_is_imports():
    waiting = {"is_fork": True, "notes": stages(starting=0)}
    assert verdict(loading(60, **waiting)) == "inconclusive"
    assert verdict(loading(60, site(1), **waiting)) == "problem"


def test_growth_is_in_doubt_while_a_server_imports_its_application():
    def importing(*times_s):
        return tuple(Note("loading", at, n % 2 == 0) for n, at in enumerate(times_s))

    assert verdict(loading(60, notes=importing(1))) == "inconclusive"
    assert verdict(loading(60, notes=importing(1, 5, 6, 58))) == "inconclusive"
    assert verdict(loading(60, notes=importing(1, 10))) == "problem"
    assert verdict(loading(5, notes=importing(1))) == "inconclusive"
    assert verdict(loading(5, notes=importing(1, 5))) == "healthy"


@pytest.mark.parametrize("spike_s", [50, 54, 56, 58, 59.5])
def test_the_memory_of_one_request_raises_no_doubt(spike_s):
    sizes = 80 + 60 * ((spike_s <= T) & (spike_s + 2.1 > T))
    assert verdict(process(sizes, cpu_ms=50 * T, notes=stages(ready=1))) == "healthy"


def test_censuses_from_before_a_server_was_ready_give_no_low_floor():
    def floor(ready_s):
        times, rows = np.array([46.0, 50, 58]), np.ones((3, 2))
        gauges = {CENSUS_GAUGE: Readings(("live", "conclusive"), times, times, rows, rows)}
        server = process(80, cpu_ms=50 * T, notes=stages(ready=ready_s), gauges=gauges)
        return diagnose(recording(server, is_live=True)).detection_floor_bytes_per_second

    assert floor(40) < 12_000 < floor(48)


def test_censuses_within_one_large_request_give_no_low_floor():
    def floor(*live_mib):
        times, rows = np.array([41.0, 44, 58]), np.array([[MIB * x, 1] for x in live_mib])
        gauges = {CENSUS_GAUGE: Readings(("live", "conclusive"), times, times, rows, rows)}
        server = process(80, cpu_ms=50 * T, notes=stages(ready=30), gauges=gauges)
        return diagnose(recording(server, is_live=True)).detection_floor_bytes_per_second

    assert floor(60, 60, 60) < 12_000 < floor(78, 75, 60)


@pytest.mark.parametrize(("status", "expected"), [(0, "healthy"), (1, "problem")])
def test_a_services_task_that_has_just_ended_well_is_no_problem(status, expected):
    times = T[(T > 35) & (T < 58)]
    grown = 10 * (times - 35)
    task = process(5 + grown, {site(1): grown}, times=times, has_ended=True, status=status)
    assert verdict(process(20, label="server", cpu_ms=50 * T), task) == expected


def worker(start_s, end_s, holder=AUDIT, **fields):
    """Return a worker whose holder grows all through its life, and is found after 5 s."""
    times = np.linspace(start_s, end_s, 100)
    read = times[times >= start_s + 5]
    lengths = np.stack([4 * (read - start_s), 0 * read], axis=1)
    walked = {"began_ago_s": 2, "ended_ago_s": 0, "holders": [holder], "series": [0]}
    return process(
        200,
        label=f"worker {start_s}",
        group="worker",
        times=times,
        cpu_ms=50 * (times - start_s),
        notes=(Note("holders", start_s + 5, walked),),
        gauges={"entries-0": Readings(("entries", "removed"), read, read, lengths, lengths)},
        **fields,
    )


def generations(count, holder=AUDIT, **fields):
    ended = {"has_ended": True, "status": 0, "is_fork": True} | fields
    earlier = [worker(15 * n, 15 * n + 15, holder, **ended) for n in range(count - 1)]
    return [*earlier, worker(15 * count - 15, 15 * count, holder, is_fork=ended["is_fork"])]


def test_a_leak_is_found_in_workers_that_are_recycled():
    report = diagnose(recording(*generations(4), is_live=True))
    [leak] = (each for each in report.findings if each.severity == "problem")
    assert (leak.holders[0].path, leak.seconds_to_limit) == (("AUDIT",), None)
    assert leak.bytes_per_second == pytest.approx(12_000, rel=0.05)
    assert leak.carried_seconds == pytest.approx(36, rel=0.1)


@pytest.mark.parametrize(
    "workers",
    [
        generations(2),
        generations(4, AUDIT | {"has_removals": True}),
        generations(4, AUDIT | {"capacity": 500}),
        generations(4, AUDIT | {"types": ["frame", "list"]}),  # a task's local variable
        generations(4, is_fork=False),  # a program that runs to its end, again and again
    ],
)
def test_too_few_generations_or_bounded_growth_is_not_a_leak(workers):
    assert verdict(*workers) != "problem"


def test_a_leak_that_one_worker_proved_outlasts_that_worker():
    first = worker(0, 45, has_ended=True, status=0, is_fork=True)
    first = replace(first, notes=(*first.notes, *stages(ready=0)))
    times = np.linspace(45, 60, 30)
    second = process(200, label="worker 45", group="worker", times=times, cpu_ms=times)
    assert verdict(process(30, cpu_ms=T), first, second) == "problem"


def test_the_workers_that_are_counted_stand_for_the_rest():
    def server(each):
        return replace(each, notes=(*each.notes, *stages(ready=1)))

    counted = [server(replace(worker(0, 60), id=f"counted {n}", pid=n + 1)) for n in range(2)]
    others = [server(process(200, label=f"w{n}", group="worker", cpu_ms=T)) for n in range(30)]
    assert verdict(*counted, *others) == "problem"


def test_arenas_that_step_up_in_a_watched_server_raise_no_doubt_if_the_censuses_find_them_free():
    def judged(free_share):
        gained = 3.0 * (T // 14)
        times, rows = T[::20], np.stack([0 * T, 1 + 0 * T, free_share * gained * MIB], 1)[::20]
        census = Readings(("live", "conclusive", "free"), times, times, rows, rows)
        fields = {"notes": stages(ready=1), "gauges": {CENSUS_GAUGE: census}}
        return verdict(process(200 + gained, cpu_ms=50 * T, **fields))

    assert (judged(0.9), judged(0)) == ("healthy", "inconclusive")


def test_the_floor_covers_a_servers_recycled_workers():
    workers = [replace(x, notes=(*x.notes, *stages(ready=x.start_s))) for x in generations(2)]
    master = process(30, cpu_ms=T, times=T / 2)
    report = diagnose(recording(master, *workers, is_live=True))
    assert (report.verdict, report.detection_floor_bytes_per_second > 12_000) == ("healthy", True)


def test_a_clean_exit_on_a_stop_request_does_not_excuse_a_leak():
    def judged(**fields):
        ended = recording(worker(0, 60, has_ended=True, status=0), **fields)
        return diagnose(replace(ended, status=0)).verdict

    assert (judged(), judged(notes=stages(stopping=59))) == ("healthy", "problem")


def test_a_load_that_began_late_and_has_long_been_idle_is_no_proven_leak():
    def judged(until_s):
        worked_s = np.clip(T, 12, until_s) - 12
        return verdict(process(2 + 10 * worked_s, {site(1): 10 * worked_s}, cpu_ms=100 * worked_s))

    assert (judged(28), judged(45)) == ("inconclusive", "problem")


def test_a_watched_servers_title_is_not_offered_as_its_command():
    server = replace(process(80, cpu_ms=T), command=("redis-server *:6379",), traced=False)
    report = diagnose(replace(recording(server), mode="watch"))
    assert any("`memwhy run -- COMMAND`" in each.advice for each in report.blind_spots)
