"""The recordings in benchmarks/corpus get the right reports, and their detection floors hold."""

import runpy

import pytest
from support import ROOT

from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.job import Job
from memwhy.sources import load

REPLAY = runpy.run_path(str(ROOT / "benchmarks" / "replay.py"))
CORPUS = REPLAY["recordings_in"](REPLAY["CORPUS"])


@pytest.mark.parametrize("kept", CORPUS, ids=lambda kept: kept.name)
def test_the_report_is_right(kept):
    assert REPLAY["faults"](kept) == []


def test_leaks_at_twice_the_floor_show():
    verdicts = [verdict for kept in CORPUS for verdict in REPLAY["planted_verdicts"](kept)]
    assert len(verdicts) >= 20
    assert verdicts.count("healthy") <= 0.05 * len(verdicts)


@pytest.mark.parametrize("kept", CORPUS[::4], ids=lambda kept: kept.name)
def test_a_processs_accounts_add_up_to_one_of_its_readings(kept):
    job = Job(load([str(kept / "recording")]))
    accounts = diagnose_job(job, explains=True).accounts
    for process in (each for each in job.processes if each.rss):
        total_bytes = sum(each.bytes for each in accounts if each.process == process.id)
        assert abs(process.rss.low - total_bytes).min() < 100
