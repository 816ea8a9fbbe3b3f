"""Harmless slow growth does not hide a larger rise or spike, and a cure suits its container's
limit."""

import numpy as np
import pytest
from support.synthetic import MIB, T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.diagnose.findings.gpu.gpu_cures import frameworks_of
from memwhy.model.notes import Note
from memwhy.model.sites import Frame, Site

CACHE, CREEP = site(22), site(40)


def findings(sites, **fields):
    job = process(20 + sum(sites.values()), sites, cpu_ms=500 * T, **fields)
    report = diagnose(recording(job))
    return report.verdict, {finding.kind: finding for finding in report.findings}


def test_a_harmless_creep_does_not_hide_the_rise_before_it():
    verdict, found = findings({CACHE: 40 * T.clip(max=20), CREEP: 0.1 * T})
    assert (verdict, list(found)) == ("healthy", ["levelled-off", "leak"])
    rise = found["levelled-off"]
    assert [each.sites[0].caller.line for each in found.values()] == [22, 40]
    assert rise.summary.endswith("and then slowed to a creep.")
    assert rise.ceiling_bytes is None
    assert "no leak" not in rise.advice


def test_a_creep_that_is_the_whole_rise_has_not_levelled_off():
    verdict, found = findings({CACHE: 4000 + 0 * T, CREEP: 0.3 * T})
    assert (verdict, list(found)) == ("healthy", ["leak"])


def test_a_harmless_creep_does_not_hide_a_spike():
    burst = 500 * (np.abs(T - 10) < 0.5)
    verdict, found = findings({CACHE: 800 + burst, CREEP: 0.1 * T})
    assert (verdict, list(found)) == ("healthy", ["spike", "leak"])


@pytest.mark.parametrize(
    ("capacity", "entries_per_second", "package", "cure"),
    [
        (None, 10, None, "give it a limit"),
        (1500, None, None, "not on their size"),
        (1500, 10, None, "not on their size"),
        (1500, None, "yarl", "not on their size"),
        (2000, None, None, "not on their size"),
        (2000, 10, None, "so this is no leak"),
    ],
)
def test_only_a_container_with_no_limit_is_told_to_get_one(
    capacity, entries_per_second, package, cure
):
    held = {
        "state": "kept",
        "path": ["tile"],
        "container_type": "functools.lru_cache",
        "bytes_per_second": 5 * MIB,
        "entries": 1500,
        "entries_per_second": entries_per_second,
        "capacity": capacity,
        "package": package,
    }
    walk = Note("holders", 58, {"began_ago_s": 3, "ended_ago_s": 1, "holders": [held]})
    (finding,) = findings({CACHE: 5 * T}, notes=(walk,))[1].values()
    assert cure in finding.advice


def test_cudas_own_header_is_not_the_users_line():
    header = Frame("cudaMalloc<float>", "/opt/cuda/include/cuda_runtime.h", 879, "job", 1, "user")
    own = Frame("serve()", "/src/job.cu", 5, "job", 2, "user")
    assert Site("block", (header, own)).caller is own


def test_a_folder_that_is_called_torch_is_not_pytorch():
    def frameworks(library):
        return frameworks_of(process(100, libraries=(f"/opt/torch/lib/site-packages/{library}",)))

    assert (frameworks("cupy/core.so"), frameworks("torch/_C.so")) == ([], ["PyTorch"])
