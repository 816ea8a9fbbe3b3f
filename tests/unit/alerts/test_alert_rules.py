"""Tests of which verdicts set off an alert, of the metrics, and of how often verdicts are given."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import MIB, process, recording, site

from memwhy.alerts.events import Events
from memwhy.alerts.incidents import Incidents
from memwhy.alerts.live_status import live_status_of
from memwhy.alerts.metrics import Metrics
from memwhy.alerts.monitor import pause_s, quiet_pause_s
from memwhy.model.recording import Limit


def status(until_s, **sizes):
    """Each size is a function of time, in MiB, under a limit of 1,000."""
    times = np.linspace(0, until_s, 200)
    processes = [
        process(size(times), {site(1): size(times) - 10}, label=name, group=name[0], times=times)
        for name, size in sizes.items()
    ]
    return live_status_of(recording(*processes, limits=[Limit("user", 1000 * MIB)], is_live=True))


def leak(times):
    return 20 + 2 * times


def names(events, found, now_s=0):
    return [event.name for event in events.of(found, now_s)]


def test_a_leak_alerts_once_and_again_near_the_limit():
    events = Events(Incidents(hold_s=0, pages_again=False))
    told = [names(events, status(age_s, a=leak), age_s) for age_s in (5, 30, 60, 445, 470)]
    assert told == [[], ["problem"], [], ["limit"], []]


def test_a_steady_job_near_its_limit_sets_off_nothing():
    events = Events(Incidents(hold_s=0, pages_again=False))
    for age_s in (3, 6, 60):
        assert names(events, status(age_s, a=lambda times: 950 + 0 * times)) == []


def test_a_job_that_fills_its_limit_before_any_verdict_alerts():
    events = Events(Incidents(hold_s=0, pages_again=False))
    told = [names(events, status(age_s, a=lambda t: 20 + 150 * t)) for age_s in (5, 6)]
    assert told == [[], ["limit"]]


def test_metrics_leave_out_what_is_unknown():
    def values(found):
        (metrics := Metrics("", None)).publish(found)
        return {each.name: [s.value for s in each.samples] for each in metrics.collect()}

    early = values(status(5, a=leak))
    assert early["memwhy_seconds_to_limit"] == early["memwhy_growth_bytes_per_second"] == []
    steady = values(status(60, a=lambda times: 100 + 0 * times))
    assert steady["memwhy_seconds_to_limit"] == [float("inf")]
    assert sum(steady["memwhy_memory_bytes"]) == 100 * MIB
    leaking = status(60, a=leak)
    assert values(leaking)["memwhy_seconds_to_limit"] == [pytest.approx(430, rel=0.05)]
    assert values(replace(leaking, running=frozenset()))["memwhy_growth_bytes_per_second"] == [0]


def test_metrics_are_written_without_loading_openssl(tmp_path):
    code = """
import sys
from memwhy.alerts.no_tls import without_openssl
with without_openssl():
    from memwhy.alerts.metrics import Metrics
Metrics(sys.argv[1], None).publish(None)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.prom"], text=True)
    assert not {"_ssl", "_hashlib"} & {*loaded.split()}
    assert 'memwhy_recording{service="a"} 1.0' in (tmp_path / "a.prom").read_text()


def test_verdicts_take_a_fixed_share_of_a_core_unless_a_limit_approaches():
    month_s = 30 * 86400
    assert pause_s(month_s, 0.05, None) == 10
    assert pause_s(month_s, 2, None) == 200
    assert pause_s(month_s, 0.2, 30) == 5
    assert pause_s(month_s, 2, 30) == 20


def test_verdicts_on_a_quiet_job_are_rarer_unless_the_hold_is_short():
    month_s = 30 * 86400
    assert quiet_pause_s(month_s, 0.08, None, hold_s=300) == 40
    assert quiet_pause_s(month_s, 0.08, 60, hold_s=300) == 10
    assert quiet_pause_s(month_s, 0.08, None, hold_s=10) == 2
