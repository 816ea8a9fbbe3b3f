"""Records the memory of each GPU, and attributes it to the job's processes or to outsiders.

NVIDIA's cards are read through NVML, in a helper process. Other cards are read from the DRM
statistics in /proc/PID/fdinfo.
"""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping

from memwhy.probes import proc
from memwhy.probes.gpus import drm, gpu
from memwhy.record.collectors.budget import Rounds
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.helpers.nvml_helper import NvmlHelper
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records
from memwhy.store.records import JOB

# The CPU budget, and the least interval, for rounds over the processes' open files.
DESCRIPTORS_SHARE, DESCRIPTORS_S = 0.001, 0.5
# How long `memwhy ps` waits for NVML's first reading.
PS_WAIT_S = 5
# An outsider's memory is written again when it has grown by this factor.
NOTABLE_GROWTH = 1.1
MAX_OUTSIDERS = 1000
# A pid that has matched no process for less than this may be the job's: just started, or just
# ended.
UNKNOWN_MS = 1500
# The kernel gives the host's own pid namespace this fixed inode.
FIRST_PID_NAMESPACE = "pid:[4026531836]"
WITHHELD = -1  # recorded for a figure that the driver does not give
# Every client of a card has a little host memory, which is not worth a line in the report.
LEAST_HOST_BYTES = 64 << 20
# Memory that no listed process explains is reported only above both of these, since the driver's
# own is in no process's figure either.
UNSEEN_BYTES, UNSEEN_SHARE = 256 << 20, 0.05

ProcessFinder = Callable[[int], TrackedProcess | None]


class Gpus(Collector):
    """Writes each GPU's usage, each process's share of it, and the other users of the card."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._writer = context.writer
        self._tree = context.tree
        self._processes = context.tree.members
        self._keep = context.keep
        self._to_ms = context.to_ms
        self._nvml = NvmlHelper() if gpu.has_nvml() else None
        self._has_nodes = gpu.has_nvidia_nodes()
        self._has_own_pids = proc.read_link("/proc/self/ns/pid") != FIRST_PID_NAMESPACE
        self._reads_descriptors = self._has_nodes or os.path.isdir(drm.NODES)
        self._rounds = Rounds(DESCRIPTORS_SHARE, self._visit, self._end_round)
        self._settle_ms = UNKNOWN_MS
        self._devices: dict[str, records.GpuRecord] = {}  # by UUID
        self._minors: dict[int, int | None] = {}  # each NVIDIA GPU's device minor, by its id
        self._clients: dict[int, list[drm.Client]] = {}  # by pid, in this round
        # The job's processes, by a GPU's id and then by the driver's pid for them.
        self._users: dict[int, dict[int, TrackedProcess]] = {}
        self._outsiders: dict[tuple[int, int], int] = {}  # the last recorded size, by GPU and pid
        # By GPU, since when each pid has been listed without being the job's.
        self._unknown: dict[int, dict[int, int]] = {}
        # The time and size of the recent readings of memory that no listed process explains.
        self._remainders: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._unseen_bytes: dict[int, int] = {}

    def _record_of(self, device: gpu.GpuSample) -> records.GpuRecord:
        """Return a GPU's record, writing it first if the GPU is new."""
        if device.uuid not in self._devices:
            record = self._devices[device.uuid] = records.GpuRecord(
                id=len(self._devices),
                uuid=device.uuid,
                name=device.name,
                label=device.label,
                total_bytes=device.total_bytes,
                shows_opening=self._has_nodes or device.is_drm,
                hides_neighbours=self._has_nodes and self._has_own_pids,
            )
            self._writer.fact(record)
            self._writer.declare(record.gauge, ("used", "free", "outside", "unknown"))
            self._writer.declare(record.process_gauge, ("used",))
            if not device.is_drm:
                self._minors[record.id] = device.minor
        return self._devices[device.uuid]

    def _note_opened(self, process: TrackedProcess, minors: set[int | None]) -> None:
        """Record the GPUs that a process has newly opened. A minor number of None may be any
        GPU."""
        for id_, minor in self._minors.items():
            is_open = minor in minors or (minors and (minor is None or None in minors))
            if is_open and id_ not in process.opened_gpus:
                process.opened_gpus.add(id_)
                self._keep(process)
                time_ms = self._to_ms(time.monotonic())
                self._writer.fact(
                    records.GpuOpenedRecord(key=process.key, gpu=id_, time_ms=time_ms)
                )

    def _visit(self, process: TrackedProcess) -> None:
        """Read which GPUs a process has open, and its DRM statistics."""
        if process.exit_s is not None:
            return
        folder = process.handle.folder
        paths = gpu.open_devices(folder)
        minors = gpu.cuda_minors(set(paths.values()))
        # A forked worker has its parent's descriptors, and cannot use them.
        if not (process.info.is_fork and process.parent and process.parent.opened_gpus):
            self._note_opened(process, minors)
        fds = [fd for fd, path in paths.items() if path.startswith(drm.NODES)]
        if clients := list(filter(None, (drm.read_client(f"{folder}/fdinfo/{fd}") for fd in fds))):
            self._clients[process.handle.pid] = clients

    def _end_round(self) -> None:
        """Write the usage of the DRM cards, from the statistics of this round."""
        clients = {pid: self._clients[pid] for pid in self._processes if pid in self._clients}
        self._clients = {}
        host_bytes: Counter[int] = Counter()
        for device in drm.devices(clients):
            sizes = {pid: size or 0 for pid, size in (device.processes or {}).items()}
            host_bytes.update(sizes if device.is_host_memory else {})
            is_slight = device.is_host_memory and sum(sizes.values()) < LEAST_HOST_BYTES
            if device.uuid in self._devices or not is_slight:
                self._write(device, self._to_ms(time.monotonic()), self._processes.get)
        for pid, process in self._processes.items():
            process.gpu_host_bytes = host_bytes[pid]

    def _process_for_nvml(self, pid: int) -> TrackedProcess | None:
        """Return the job's process that NVML means by `pid`. In a container NVML may give the
        host's pids, which can equal ours by chance, so there the process must have a GPU open."""
        process = self._processes.get(pid) or self._processes.get(proc.leader_of(pid) or 0)
        if process and self._has_own_pids and self._has_nodes and not process.opened_gpus:
            self._visit(process)
            return process if process.opened_gpus else None
        return process

    def _outsider_name(self, pid: int, is_settled: bool) -> str | None:
        """Return the name of a process that is certainly not the job's, or else None. `is_settled`
        says that the pid has been listed for too long to be one that just started or ended."""
        stat = proc.read_stat(pid)
        if stat and self._has_own_pids and self._has_nodes:
            is_on_gpu = gpu.cuda_minors(set(gpu.open_devices(f"/proc/{pid}").values()))
            stat = stat if is_on_gpu else None
        if stat:
            return stat.name if is_settled or self._tree.start_ms(stat) < 0 else None
        # Once the driver has listed a pid of the job's, it uses our namespace, and a pid that
        # matches nothing is an outsider's.
        uses_our_pids = self._users or (self._has_nodes and not self._has_own_pids)
        return "a hidden process" if is_settled and uses_our_pids else None

    def _note_outsider(
        self, record: records.GpuRecord, pid: int, name: str, size: int, time_ms: int
    ) -> None:
        """Record an outsider's memory if it is new or has grown notably."""
        before = self._outsiders.get((record.id, pid), 0)
        if size > before * NOTABLE_GROWTH and (before or len(self._outsiders) < MAX_OUTSIDERS):
            self._outsiders[record.id, pid] = size
            self._writer.fact(
                records.GpuOutsiderRecord(
                    gpu=record.id, pid=pid, name=name, size_bytes=size, time_ms=time_ms
                )
            )

    def _write_ours(
        self,
        record: records.GpuRecord,
        sizes: Mapping[int, int | None],
        time_ms: int,
        find: ProcessFinder,
    ) -> set[int]:
        """Write the usage of the job's processes. Return the pids that are the job's, or were until
        they ended."""
        former = self._users.get(record.id, {})
        owners = {pid: process for pid in sizes if (process := find(pid))}
        running = {pid: m for pid, m in former.items() if self._processes.get(m.handle.pid) is m}
        totals = dict.fromkeys(running.values(), 0)
        for pid, process in owners.items():
            size = sizes[pid]
            totals[process] = WITHHELD if size is None else max(0, totals.get(process, 0)) + size
        for process, size in totals.items():
            self._keep(process)
            self._writer.reading(process.key, record.process_gauge, time_ms, [size])
        ours = {pid: process for pid, process in former.items() if pid in sizes} | owners
        if ours or former:
            self._users[record.id] = running | ours
        return set(ours)

    def _unexplained_bytes(
        self, record: records.GpuRecord, device: gpu.GpuSample, time_ms: int
    ) -> int:
        """Return the bytes in use that the listed processes do not explain. NVIDIA's driver leaves
        out processes of other pid namespaces, and for other cards only the job's own are listed."""
        sizes = [*(device.processes or {}).values()]
        if device.used_bytes is None or None in sizes:
            return 0
        # The total and the list are not read at the same instant, so only what lasts counts.
        recent = self._remainders[record.id]
        recent.append((time_ms, max(0, device.used_bytes - sum(filter(None, sizes)))))
        while len(recent) > 1 and time_ms - recent[1][0] >= self._settle_ms:
            recent.popleft()
        size_bytes = min(size for _, size in recent)
        # An older driver lists nobody in a container, and then the rest may be the job's own.
        if not self._users and any(record.id in m.opened_gpus for m in self._processes.values()):
            size_bytes = min(size_bytes, self._unseen_bytes.get(record.id, 0))
        self._unseen_bytes[record.id] = size_bytes
        if size_bytes > max(UNSEEN_BYTES, UNSEEN_SHARE * (device.total_bytes or 0)):
            self._note_outsider(record, records.UNSEEN_PID, "", size_bytes, recent[0][0])
        return size_bytes

    def _write(self, device: gpu.GpuSample, time_ms: int, find: ProcessFinder) -> None:
        """Record one reading of a GPU. `find` maps the driver's pids to the job's processes."""
        record, sizes = self._record_of(device), device.processes
        outside, unknown = 0, WITHHELD
        if sizes is not None:
            others = sizes.keys() - self._write_ours(record, sizes, time_ms, find)
            since = {pid: self._unknown.get(record.id, {}).get(pid, time_ms) for pid in others}
            self._unknown[record.id], unknown = since, 0
            outside = self._unexplained_bytes(record, device, time_ms)
            for pid, since_ms in since.items():
                is_settled = time_ms - since_ms >= self._settle_ms
                if name := self._outsider_name(pid, is_settled):
                    outside += sizes[pid] or 0
                    self._note_outsider(record, pid, name, sizes[pid] or 0, since_ms)
                else:
                    unknown += is_settled
        figures = [WITHHELD if v is None else v for v in (device.used_bytes, device.free_bytes)]
        self._writer.reading(JOB, record.gauge, time_ms, [*figures, outside, unknown])

    def _read_nvml(self, wait_s: float = 0) -> None:
        """Record the readings that the NVML helper has sent."""
        for reading in self._nvml.readings(wait_s) if self._nvml else ():
            for device in reading.devices:
                self._write(device, self._to_ms(reading.time_s), self._process_for_nvml)

    def advance(self, now_s: float) -> float:
        self._read_nvml()
        processes = self._processes.values()
        return (
            self._rounds.advance(now_s, DESCRIPTORS_S, processes, len(processes))
            if self._reads_descriptors
            else 0
        )

    def record_once(self) -> None:
        self._settle_ms = 0
        self._read_nvml(PS_WAIT_S)
        for process in self._processes.values() if self._reads_descriptors else ():
            self._visit(process)
        self._end_round()

    def close(self) -> list[str]:
        if not self._nvml:
            return []
        has_failed = self._nvml.has_failed or self._nvml.is_overdue
        self._nvml.close()
        return ["gpu-failed"] if has_failed else []
