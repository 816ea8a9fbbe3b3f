"""Matches each process's use of a CUDA device with the driver's readings of a physical GPU.

A process numbers its devices in its own way, and its framework's allocator has its own figures.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from memwhy import device as notes
from memwhy.holder import SNAPSHOT, Snapshot, topic_on
from memwhy.model.gauges import CudaUsage
from memwhy.model.gpu import Gpu
from memwhy.model.notes import Note, notes_on
from memwhy.model.recording import Host, Process
from memwhy.model.series import Series
from memwhy.model.sites import Site

# The allocator and the driver are read at different moments, so they agree only this well.
AGREEMENT_FACTOR = 1.5


def _sum_by_site(sites: Sequence[Site], sizes: Sequence[int]) -> dict[Site, float]:
    totals: dict[Site, float] = defaultdict(float)
    for site, size in zip(sites, sizes, strict=False):
        totals[site] += size
    return {site: size for site, size in totals.items() if size}


@dataclass(frozen=True, eq=False)
class CudaShare:
    """One process's use of one CUDA device."""

    process: Process
    device: notes.Device
    gpu: Gpu | None  # None if the driver does not list the GPU, or the match is ambiguous

    @property
    def label(self) -> str:
        return self.gpu.label if self.gpu else f"CUDA device {self.device.index}"

    @cached_property
    def usage(self) -> CudaUsage:
        """The allocator's readings, from when its totals were first found.

        Earlier ones count its whole reserve as in use, so they are dropped if there are later ones.
        """
        usage = self.process.gauge(notes.USAGE_GAUGE.format(self.device.index), CudaUsage)
        kept = usage.reserved.low >= 0
        arrays = {n: v[kept] for n, v in vars(usage).items() if kept.any() and n != "names"}
        return replace(usage, **arrays)

    @property
    def reserved(self) -> Series:
        """The bytes that the allocator has reserved. Empty if it does not say."""
        return self.usage.reserved.known()

    @property
    def driver(self) -> Series:
        """The process's size on the GPU according to the driver. Empty if that is withheld."""
        return self.gpu.held.get(self.process.id, Series()) if self.gpu else Series()

    @property
    def is_plausible(self) -> bool:
        """False if the allocator mostly claims far more than the driver says the process has."""
        own = self.reserved or self.usage.least
        if not (own and self.driver):
            return True
        seen = own.between(self.driver.start_s[0], self.driver.end_s[-1])
        theirs = np.interp(seen.start_s, self.driver.start_s, self.driver.high)
        return 2 * int(np.sum(seen.low > AGREEMENT_FACTOR * theirs)) <= len(seen)

    def columns(self, kind: str) -> list[int]:
        """Return this device's columns in `device_sites`, for `TENSOR_SITES` or `DIRECT_SITES`."""
        return self.process.device_sites.columns(kind.format(self.device.index))

    def held_at_peak(self) -> dict[Site, float]:
        """Return the bytes by site at the peak.

        The tracer's record is used if it is of this peak. If that lies outside the period or is out
        of date, the largest reading is used.
        """
        found = notes_on(self.process.notes, notes.DEVICE_PEAK, notes.DevicePeak)
        most, sites = self.usage.most, self.process.device_sites
        for note in found:
            if note.body.index == self.device.index and note.body.used_bytes == most.peak:
                return _sum_by_site(note.sites, note.body.site_bytes)
        columns = self.columns(notes.TENSOR_SITES) + self.columns(notes.DIRECT_SITES)
        row = int(np.argmax(sites.series(columns).high)) if columns else 0
        return {sites.sites[x]: float(sites.high[row, x]) for x in columns if sites.high[row, x]}

    def last_refusal(self) -> tuple[Note[notes.DeviceRefusal], dict[Site, float]] | None:
        """Return the last failed allocation, if any, with the bytes by site at that moment."""
        process = self.process
        for note in notes_on(reversed(process.notes), notes.DEVICE_REFUSAL, notes.DeviceRefusal):
            is_inside = process.start_s <= note.time_s - note.body.ago_s <= process.end_s + 1
            if note.body.index == self.device.index and note.sites and is_inside:
                return note, _sum_by_site(note.sites, note.body.site_bytes)
        return None

    def snapshots(self) -> list[Note[Snapshot]]:
        """Return the snapshots of the tensors and their holders, oldest first."""
        return [*notes_on(self.process.notes, topic_on(SNAPSHOT, self.device.index), Snapshot)]

    def snapshot(self) -> Note[Snapshot] | None:
        """Return the snapshot that found the most."""
        return max(self.snapshots(), key=lambda note: note.body.size_bytes, default=None)


def _uuid_digits(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-").replace("-", "")


def _by_settings(index: int, process: Process, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that a device index may mean, given the process's CUDA variables.

    CUDA puts the fastest device first, and those of one model in the order of their bus ids, which
    is NVML's order.
    """
    listed = process.settings.get("CUDA_VISIBLE_DEVICES")
    names = [*map(str, range(len(gpus)))] if listed is None else listed.replace(" ", "").split(",")
    name = "".join(names[index : index + 1])
    if not name.isdecimal():
        return [
            gpu for gpu in gpus if name and _uuid_digits(gpu.uuid).startswith(_uuid_digits(name))
        ]
    is_by_bus = process.settings.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    is_in_order = is_by_bus or len({gpu.name for gpu in gpus}) == 1
    return [gpu for gpu in gpus if is_in_order and gpu.label == f"GPU {name}"]


def _gpu_of(device: notes.Device, process: Process, gpus: Sequence[Gpu], count: int) -> Gpu | None:
    """Identify a device by its UUID, by being the only one in use, or by the process's variables.

    `count` is how many devices the process uses. Returns None if no test gives exactly one GPU.
    """
    used = [gpu for gpu in gpus if process.id in gpu.held] or gpus
    candidates = (
        [gpu for gpu in gpus if _uuid_digits(gpu.uuid) == device.uuid],
        used if count == 1 else [],
        [gpu for gpu in _by_settings(device.index, process, gpus) if gpu in used],
    )
    return next((each[0] for each in candidates if len(each) == 1), None)


def shares_on(host: Host) -> Iterator[CudaShare]:
    """Yield each process's use of each CUDA device on a host."""
    for process in host.processes:
        found = notes_on(process.notes, notes.DEVICE, notes.Device)
        devices = {note.body.index: note.body for note in found}
        for device in devices.values():
            share = CudaShare(process, device, _gpu_of(device, process, host.gpus, len(devices)))
            if share.usage:
                yield share
