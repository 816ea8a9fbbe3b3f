"""The evidence that ties a death to a limit, and what the finding then says."""

from dataclasses import replace
from signal import SIGKILL

import pytest
from support.synthetic import MIB, T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.diagnose.decide import severity_of
from memwhy.model.recording import Limit, Refusal

CGROUP = Limit("cgroup", 1000 * MIB)


def findings(*processes, **options):
    return diagnose(recording(*processes, **options)).findings


def killed(size, sites=None, **fields):
    return process(size, sites, has_ended=True, status=SIGKILL, **fields)


def refused(size_mib, address_limit_bytes=None):
    refusal = Refusal(60, size_mib * MIB, 100, address_limit_bytes, site(9))
    return process(100, {site(3): 80}, has_ended=True, status=1 << 8, refusal=refusal)


@pytest.mark.parametrize(
    ("kind", "is_sure", "severity"),
    [
        ("out-of-memory", True, "problem"),
        ("unshared-window", True, "problem"),
        ("gpu-hoarding", True, "problem"),
        ("gpu-hoarding", False, "note"),
        ("spike", True, "note"),
    ],
)
def test_only_harm_that_was_seen_is_a_problem(kind, is_sure, severity):
    assert severity_of(kind, is_sure) == severity


@pytest.mark.parametrize(("size", "limits"), [(990, ["cgroup:node"]), (600, [])])
def test_a_kill_that_only_the_host_counted_needs_a_full_cgroup(size, limits):
    """Under cgroup v1, the limit's own cgroup does not count a kill in one below it."""
    usage = {"cgroup_used": size, "cgroup_held": size, "oom_kills": T >= 60}
    assert [each.limit for each in findings(killed(size), limits=[CGROUP], usage=usage)] == limits


@pytest.mark.parametrize(("swap_mib", "deaths"), [(0, 1), (500, 0)])
def test_a_cgroup_that_can_still_swap_did_not_cut_off_the_recording(swap_mib, deaths):
    usage = {"cgroup_used": 990, "cgroup_held": 990, "cgroup_swap_free": swap_mib}
    assert len(findings(process(990), limits=[CGROUP], usage=usage, gaps=("unfinished",))) == deaths


def test_a_request_for_more_than_the_host_has_is_a_fault_in_its_size():
    (death,) = findings(refused(2**21))
    assert death.limit == "host:node"
    assert death.summary.endswith("; job.py:9 asked for it, and 100 MiB was already held.")
    assert "larger than the limit" in death.advice


def test_a_refusal_that_no_limit_explains_is_no_death_at_one():
    assert findings(refused(50)) == ()


def test_the_process_that_grew_is_named_beside_the_victims():
    jump = 300 * (T > 55)
    victims = [killed(340, label=f"rank {number}", group="rank") for number in range(2)]
    grower = process(10 + jump, {site(7): jump}, label="loader")
    usage = {
        "cgroup_used": 690 + jump,
        "cgroup_held": 690 + jump,
        "cgroup_oom_kills": 2 * (T >= 60),
    }
    death = findings(*victims, grower, limits=[CGROUP], usage=usage)[0]
    assert death.summary == (
        "ranks 0-1 were killed by the kernel at the container's 1 GiB limit; rank 0 held 340 MiB, "
        "and loader had lately grown by 300 MiB at job.py:7."
    )
    assert death.advice.startswith("Start with the process that grew")


@pytest.mark.parametrize(
    ("source", "usage", "words"),
    [
        ("cgroup", {"cgroup_used": 900, "cgroup_held": 800}, "the rest is kernel memory"),
        ("cgroup", {"cgroup_used": 100, "cgroup_swap_free": 64}, "may swap out 64 MiB"),
        ("cgroup-high", {"throttle_held": 100, "throttle_events": T / MIB}, "back 60 times"),
    ],
)
def test_a_limit_that_counts_or_acts_unlike_the_others_is_explained(source, usage, words):
    limits = [replace(CGROUP, source=source)]
    report = diagnose(recording(process(100), limits=limits, usage=usage))
    assert words in report.limits[1].explanation
