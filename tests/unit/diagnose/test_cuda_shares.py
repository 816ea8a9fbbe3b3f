"""Matching a process's CUDA devices to physical GPUs, and rejecting implausible allocator
figures."""

import numpy as np
import pytest

from memwhy.diagnose.accounting.cuda import shares_on
from memwhy.holders.device_heap import spread_over
from memwhy.model.gpu import Gpu
from memwhy.model.notes import Note
from memwhy.model.recording import Host, Process
from memwhy.model.series import Readings, Series

TIMES_S = np.arange(5.0)
UUIDS = ["GPU-aaaa-01", "GPU-bbbb-02", "GPU-cccc-03"]


def shares(devices, settings=(), names="AAA", on=(0, 1, 2), reserved=100, driver=400):
    sizes = np.full((len(TIMES_S), 2), float(reserved))
    usage = Readings(("least", "reserved"), TIMES_S, TIMES_S, sizes, sizes)
    process = Process(
        *("id", "host", 1, "job", "job", 0, 5),
        settings=dict(settings),
        gauges={f"cuda-{each['index']}": usage for each in devices},
        notes=tuple(Note("cuda-device", 0, each) for each in devices),
    )
    held = {"id": Series.of_points(TIMES_S, np.full(len(TIMES_S), float(driver)))}
    gpus = (
        Gpu("host", uuid, names[n], f"GPU {n}", None, held=held if n in on else {})
        for n, uuid in enumerate(UUIDS)
    )
    return list(shares_on(Host("host", processes=(process,), gpus=tuple(gpus))))


def labels(*arguments, **options):
    return [share.label for share in shares(*arguments, **options)]


TWO = [{"index": 0}, {"index": 1}]


def test_a_devices_uuid_overrides_cuda_visible_devices():
    devices = [{"index": 0, "uuid": "cccc03"}, {"index": 1, "uuid": "aaaa01"}]
    assert labels(devices, {"CUDA_VISIBLE_DEVICES": "0,1"}) == ["GPU 2", "GPU 0"]


def test_a_single_device_is_the_only_gpu_that_the_process_uses():
    assert labels([{"index": 0}], on=[2]) == ["GPU 2"]


@pytest.mark.parametrize("listed", ["2,0", "GPU-cccc, GPU-aaaa-01"])
def test_devices_follow_cuda_visible_devices(listed):
    assert labels(TWO, {"CUDA_VISIBLE_DEVICES": listed}) == ["GPU 2", "GPU 0"]


def test_mixed_gpu_models_are_matched_only_with_cuda_device_order():
    assert labels(TWO, names="ABA") == ["CUDA device 0", "CUDA device 1"]
    assert labels(TWO, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, names="ABA") == ["GPU 0", "GPU 1"]


@pytest.mark.parametrize(("reserved", "is_plausible"), [(390, True), (4000, False)])
def test_an_allocator_cannot_have_far_more_than_the_driver_says(reserved, is_plausible):
    (share,) = shares([{"index": 0}], on=[0], reserved=reserved)
    assert share.is_plausible == is_plausible


def test_samples_of_storages_add_up():
    sizes = {address: 512 * (1 + address % 7) for address in range(5000)} | {9999: 1 << 20}
    samples = spread_over(sizes, 100)
    assert len(samples) <= 101
    assert (9999, 1 << 20, 1 << 20) in samples
    assert sum(x.weight_bytes for x in samples) == pytest.approx(sum(sizes.values()), rel=0.02)
