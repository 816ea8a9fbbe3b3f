"""Records what each process has in use on its CUDA devices, and which lines allocated it.

The totals of a framework's allocator are read from the process's memory, so `memwhy watch` has them
too. The tracer adds the extremes between two readings, the allocation sites, and each *refusal*: an
allocation that failed for lack of device memory.
"""

import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from memwhy import device as notes
from memwhy.holders.objects import device_counters
from memwhy.holders.objects.device_counters import GpuAllocatorTotals
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory, Unreadable
from memwhy.probes.tracer import devices, table
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.image import TracedImage
from memwhy.record.processes.tracked_process import DeviceUse, TrackedProcess
from memwhy.store.ageing.spans import Shares

# A device may come into use at any time, so the search for counters is repeated after this share
# of the process's age.
SEARCH_AGE_SHARE = 0.1
# A peak is written again when it has risen by this factor, and at the end.
NOTABLE_PEAK_FACTOR = 1.25
# A job may catch a refusal at every step. After this many notes, only the last one is written.
MOST_REFUSALS = 16


@dataclass
class _State:
    """What is known and recorded of one process. Each dict is by the device's number."""

    allocator: int | None = None  # the address of PyTorch's caching allocator
    search_due_s: float = 0
    devices: dict[int, notes.Device] = field(default_factory=dict)
    allocator_peaks: dict[int, int] = field(default_factory=dict)
    written_peaks: dict[int, int] = field(default_factory=dict)
    refusals: dict[int, int] = field(default_factory=dict)  # how many there were at the last note
    refusal_notes: int = 0


class Tensors(Collector):
    """Writes the usage, sites, peak and refusals of each process's CUDA devices."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._states: dict[TrackedProcess, _State] = {}
        self._declared: set[int] = set()

    def _find_counters(self, process: TrackedProcess, state: _State, memory: Memory) -> None:
        """Search the process for PyTorch's per-device counters, if a search is due."""
        now_s = self.context.now_ms() / 1000
        if now_s < state.search_due_s:
            return
        state.search_due_s = now_s + SEARCH_AGE_SHARE * (now_s - process.info.start_ms / 1000)
        memory.refresh()
        if state.allocator is None:
            (libraries := Libraries(memory)).refresh()
            state.allocator = device_counters.pytorch_allocator(libraries)
        if state.allocator:
            found = device_counters.pytorch_counters(memory, state.allocator)
            process.device_counters |= {each.device: each for each in found}

    def _read_counters(
        self, process: TrackedProcess, state: _State, has_pytorch: bool
    ) -> dict[int, GpuAllocatorTotals]:
        """Return the allocator's own totals, by device."""
        if not (self.context.may_read and (has_pytorch or process.device_counters)):
            return {}
        try:
            with closing(self.context.memory_of(process)) as memory:
                if has_pytorch:
                    self._find_counters(process, state, memory)
                found = {index: x.read(memory) for index, x in process.device_counters.items()}
        except Unreadable:
            return {}
        return {index: totals for index, totals in found.items() if totals}

    def _describe(self, process: TrackedProcess, state: _State, device: notes.Device) -> None:
        """Record that a process uses a device, unless that is recorded already."""
        if device.index not in self._declared:
            self._declared.add(device.index)
            self.context.writer.declare(notes.USAGE_GAUGE.format(device.index), notes.USAGE_COLUMNS)
        if device.framework == notes.PYTORCH:
            process.devices_with_storages.add(device.index)
        if state.devices.get(device.index) != device:
            state.devices[device.index] = device
            self.context.keep(process)
            self.context.note(process, notes.DEVICE, device)

    def _write(
        self, process: TrackedProcess, index: int, use: DeviceUse, interval_bytes: int
    ) -> None:
        """Record a reading. `interval_bytes` is the tracer's mean distance between samples, or
        0."""
        process.devices[index], process.devices_read_s = use, self.context.now_ms() / 1000
        self.context.reading(process, notes.USAGE_GAUGE.format(index), (*use, interval_bytes))

    def _write_untraced(
        self, process: TrackedProcess, state: _State, index: int, totals: GpuAllocatorTotals
    ) -> None:
        """Record a device from its allocator's totals alone. If the allocator's peak has changed
        since the last reading, it was reached in between."""
        framework = process.device_counters[index].framework
        self._describe(process, state, notes.Device(index=index, framework=framework))
        is_new = totals.peak_bytes != state.allocator_peaks.get(index, totals.peak_bytes)
        state.allocator_peaks[index], used_bytes = totals.peak_bytes, totals.used_bytes
        most_bytes = totals.peak_bytes if is_new else used_bytes
        use = DeviceUse(used_bytes, used_bytes, most_bytes, totals.reserved_bytes)
        self._write(process, index, use, 0)

    def _note_refusal(
        self,
        process: TrackedProcess,
        index: int,
        device: devices.DeviceEntry,
        sites: Iterable[table.TableSite],
    ) -> None:
        """Record the latest refusal: the site that asked comes first, then those that held
        memory."""
        image = process.image
        asking = [each for each in sites if each.slot == device.refused_site]
        if not (image and (first := image.site_ids_of(asking))):
            return
        held = image.device_totals({each: each.refusal_bytes for each in sites})
        order = list(dict.fromkeys([*first, *held]))
        body = notes.DeviceRefusal(
            index=index,
            ago_s=time.monotonic() - device.refusal_ns / 1e9,
            count=device.refusals,
            size_bytes=min(device.refused_bytes, table.MAX_BYTES),
            used_bytes=device.refusal_used_bytes,
            reserved_bytes=device.refusal_reserved_bytes if device.has_totals else None,
            site_bytes=tuple(int(held.get(each, (0, 0))[0]) for each in order),
        )
        self.context.note(process, notes.DEVICE_REFUSAL, body, order)
        self.context.wants_verdict = True

    def _note_peak(
        self,
        process: TrackedProcess,
        image: TracedImage,
        index: int,
        size_bytes: int,
        sites: Iterable[table.TableSite],
    ) -> None:
        """Record what each site held at the device's peak."""
        held = image.device_totals({each: each.peak_bytes for each in sites})
        sizes = tuple(int(size) for size, _ in held.values())
        body = notes.DevicePeak(index=index, used_bytes=size_bytes, site_bytes=sizes)
        self.context.note(process, notes.DEVICE_PEAK, body, [*held])

    def _note_moments(
        self,
        process: TrackedProcess,
        index: int,
        device: devices.DeviceEntry,
        sites: list[table.TableSite],
    ) -> None:
        """Record a new refusal or a notably higher peak, if there is one."""
        state, is_last = self._states[process], process.exit_s is not None
        has_room = is_last or state.refusal_notes < MOST_REFUSALS
        if device.refusals > state.refusals.get(index, 0) and has_room:
            state.refusals[index] = device.refusals
            state.refusal_notes += 1
            self._note_refusal(process, index, device, sites)
        factor = 1 if is_last else NOTABLE_PEAK_FACTOR
        if process.image and device.peak_bytes > factor * state.written_peaks.get(index, 0):
            state.written_peaks[index] = device.peak_bytes
            self._note_peak(process, process.image, index, device.peak_bytes, sites)

    def _write_traced(
        self, process: TrackedProcess, image: TracedImage, totals: dict[int, GpuAllocatorTotals]
    ) -> set[int]:
        """Record the devices in the tracer's table. Return the numbers of those whose allocators
        the tracer follows."""
        if not (header := image.read_header()):
            return set()
        found = devices.take_devices(image.table, header.device_mask)
        raw, live, followed = image.table.raw_sites(header), Shares(), set()
        for index, device in found.items():
            sites = image.table.device_sites(raw, index, device.peak_epoch)
            has_tensors = any(x.kind == notes.TENSOR_SITES.format(index) for x in sites)
            live |= image.device_totals({each: each.live_bytes for each in sites})
            self._note_moments(process, index, device, sites)
            if index in process.device_counters and not (device.has_totals or has_tensors):
                continue  # the tracer has seen only direct CUDA calls, not that allocator's
            followed.add(index)
            described = notes.Device(
                index=index,
                framework=notes.PYTORCH if device.has_totals or has_tensors else None,
                uuid=device.uuid.hex() if any(device.uuid) else None,
                is_traced=True,
            )
            self._describe(process, self._states[process], described)
            # `empty_cache` reports nothing, so the tracer's figure for the reserve goes stale.
            reserved_bytes = device.reserved_bytes if device.has_totals else notes.UNKNOWN
            reserved_bytes = totals[index].reserved_bytes if index in totals else reserved_bytes
            use = DeviceUse(
                device.used_bytes, device.least_bytes, device.most_bytes, reserved_bytes
            )
            self._write(process, index, use, devices.interval_bytes(image.table))
        now_ms = self.context.now_ms()
        process.write(
            partial(self.context.writer.shares, process.key, notes.SITES_GAUGE, now_ms, live)
        )
        return followed

    def visit(self, process: TrackedProcess) -> None:
        image, libraries = process.image, process.smaps.libraries if process.smaps else ()
        is_traced = bool(image and image.header and image.header.device_mask)
        has_pytorch = any(device_counters.PYTORCH_LIBRARY in path for path in libraries)
        # A forked worker has a copy of its parent's counters, and cannot use the device.
        is_copy = process.info.is_fork and process.parent and process.parent.devices
        if not (is_traced or has_pytorch or process.device_counters) or is_copy:
            return
        state = self._states.setdefault(process, _State())
        is_alive = process.exit_s is None
        totals = self._read_counters(process, state, has_pytorch) if is_alive else {}
        followed = self._write_traced(process, image, totals) if image and is_traced else set()
        for index in totals.keys() - followed:
            self._write_untraced(process, state, index, totals[index])

    def note_end(self, process: TrackedProcess) -> None:
        if process.image:
            process.image.read_header()
        self.visit(process)
        self.note_exec(process)

    def note_exec(self, process: TrackedProcess) -> None:
        self._states.pop(process, None)
        process.devices, process.device_counters, process.devices_with_storages = {}, {}, set()
