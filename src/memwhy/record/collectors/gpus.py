"""Records GPU memory, and decides whose it is."""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping

from memwhy.probes import proc
from memwhy.probes.gpus import drm, gpu
from memwhy.record.collectors.budget import Rounds
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.helpers.nvml_helper import NvmlHelper
from memwhy.record.processes.member import Member
from memwhy.store import records
from memwhy.store.records import JOB

DESCRIPTORS_SHARE, DESCRIPTORS_S = 0.001, 0.5
ONE_LOOK_WAIT_S = 5
# Another process's memory is written again when it has grown by this factor.
NOTABLE_GROWTH = 1.1
MAX_OUTSIDERS = 1000
# A pid that matches nothing for less than this may be ours: just started, or just ended.
UNKNOWN_MS = 1500
FIRST_PID_NAMESPACE = "pid:[4026531836]"
WITHHELD = -1
# Every client of a card has a little host memory, which is not worth a line in the report.
LEAST_HOST_BYTES = 64 << 20
# The driver's own memory is in no process's figure either, and stays under this.
UNSEEN_BYTES, UNSEEN_SHARE = 256 << 20, 0.05

Finder = Callable[[int], Member | None]


class Gpus(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._writer = context.writer
        self._tree = context.tree
        self._members = context.tree.members
        self._keep = context.keep
        self._to_ms = context.to_ms
        self._nvml = NvmlHelper() if gpu.has_nvml() else None
        self._has_nodes = gpu.has_nvidia_nodes()
        self._has_own_pids = proc.read_link("/proc/self/ns/pid") != FIRST_PID_NAMESPACE
        self._reads_descriptors = self._has_nodes or os.path.isdir(drm.NODES)
        self._rounds = Rounds(DESCRIPTORS_SHARE, self._visit, self._end_round)
        self._patience_ms = UNKNOWN_MS
        self._devices: dict[str, records.GpuRecord] = {}
        self._minors: dict[int, int | None] = {}
        self._clients: dict[int, list[drm.Client]] = {}
        self._users: dict[int, dict[int, Member]] = {}
        self._outsiders: dict[tuple[int, int], int] = {}
        self._unknown: dict[int, dict[int, int]] = {}
        self._remainders: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._unseen_bytes: dict[int, int] = {}

    def _known(self, device: gpu.Device) -> records.GpuRecord:
        if device.uuid not in self._devices:
            known = self._devices[device.uuid] = records.GpuRecord(
                id=len(self._devices),
                uuid=device.uuid,
                name=device.name,
                label=device.label,
                total_bytes=device.total_bytes,
                shows_opening=self._has_nodes or device.is_drm,
                hides_neighbours=self._has_nodes and self._has_own_pids,
            )
            self._writer.fact(known)
            self._writer.declare(known.gauge, ("used", "free", "outside", "unknown"))
            self._writer.declare(known.process_gauge, ("used",))
            if not device.is_drm:
                self._minors[known.id] = device.minor
        return self._devices[device.uuid]

    def _note_opened(self, member: Member, minors: set[int | None]) -> None:
        for id_, minor in self._minors.items():
            is_open = minor in minors or (minors and (minor is None or None in minors))
            if is_open and id_ not in member.opened_gpus:
                member.opened_gpus.add(id_)
                self._keep(member)
                time_ms = self._to_ms(time.monotonic())
                self._writer.fact(records.GpuOpenedRecord(key=member.key, gpu=id_, time_ms=time_ms))

    def _visit(self, member: Member) -> None:
        if member.exit_s is not None:
            return
        folder = member.handle.folder
        paths = gpu.open_devices(folder)
        minors = gpu.cuda_minors(set(paths.values()))
        # A forked worker has its parent's descriptors, and cannot use them.
        if not (member.info.is_fork and member.parent and member.parent.opened_gpus):
            self._note_opened(member, minors)
        fds = [fd for fd, path in paths.items() if path.startswith(drm.NODES)]
        if clients := list(filter(None, (drm.read_client(f"{folder}/fdinfo/{fd}") for fd in fds))):
            self._clients[member.handle.pid] = clients

    def _end_round(self) -> None:
        clients = {pid: self._clients[pid] for pid in self._members if pid in self._clients}
        self._clients = {}
        host_bytes: Counter[int] = Counter()
        for device in drm.devices(clients):
            sizes = {pid: size or 0 for pid, size in (device.processes or {}).items()}
            host_bytes.update(sizes if device.is_host_memory else {})
            is_slight = device.is_host_memory and sum(sizes.values()) < LEAST_HOST_BYTES
            if device.uuid in self._devices or not is_slight:
                self._write(device, self._to_ms(time.monotonic()), self._members.get)
        for pid, member in self._members.items():
            member.gpu_host_bytes = host_bytes[pid]

    def _member_for_nvml(self, pid: int) -> Member | None:
        """In a container NVML may give the host's pids, which can equal ours by chance."""
        member = self._members.get(pid) or self._members.get(proc.leader_of(pid) or 0)
        if member and self._has_own_pids and self._has_nodes and not member.opened_gpus:
            self._visit(member)
            return member if member.opened_gpus else None
        return member

    def _outsider(self, pid: int, is_settled: bool) -> str | None:
        """The name of a process that is certainly not the job's."""
        stat = proc.read_stat(pid)
        if stat and self._has_own_pids and self._has_nodes:
            is_on_gpu = gpu.cuda_minors(set(gpu.open_devices(f"/proc/{pid}").values()))
            stat = stat if is_on_gpu else None
        if stat:
            return stat.name if is_settled or self._tree.start_ms(stat) < 0 else None
        # Once our own pids have been seen in the list, one that matches nothing is not ours.
        is_in_our_terms = self._users or (self._has_nodes and not self._has_own_pids)
        return "a hidden process" if is_settled and is_in_our_terms else None

    def _note_outsider(
        self, known: records.GpuRecord, pid: int, name: str, size: int, ms: int
    ) -> None:
        before = self._outsiders.get((known.id, pid), 0)
        if size > before * NOTABLE_GROWTH and (before or len(self._outsiders) < MAX_OUTSIDERS):
            self._outsiders[known.id, pid] = size
            self._writer.fact(
                records.GpuOutsiderRecord(
                    gpu=known.id, pid=pid, name=name, size_bytes=size, time_ms=ms
                )
            )

    def _write_ours(
        self, known: records.GpuRecord, sizes: Mapping[int, int | None], ms: int, find: Finder
    ) -> set[int]:
        """Returns the pids that are ours, or were until they ended."""
        former = self._users.get(known.id, {})
        owners = {pid: member for pid in sizes if (member := find(pid))}
        running = {pid: m for pid, m in former.items() if self._members.get(m.handle.pid) is m}
        totals = dict.fromkeys(running.values(), 0)
        for pid, member in owners.items():
            size = sizes[pid]
            totals[member] = WITHHELD if size is None else max(0, totals.get(member, 0)) + size
        for member, size in totals.items():
            self._keep(member)
            self._writer.reading(member.key, known.process_gauge, ms, [size])
        ours = {pid: member for pid, member in former.items() if pid in sizes} | owners
        if ours or former:
            self._users[known.id] = running | ours
        return set(ours)

    def _unseen(self, known: records.GpuRecord, device: gpu.Device, ms: int) -> int:
        """What the listed processes do not explain. NVIDIA's driver leaves out those of other pid
        namespaces, and for other cards only the job's own are listed."""
        sizes = [*(device.processes or {}).values()]
        if device.used_bytes is None or None in sizes:
            return 0
        # The total and the list are not read at the same instant, so only what lasts counts.
        recent = self._remainders[known.id]
        recent.append((ms, max(0, device.used_bytes - sum(filter(None, sizes)))))
        while len(recent) > 1 and ms - recent[1][0] >= self._patience_ms:
            recent.popleft()
        size_bytes = min(size for _, size in recent)
        # An older driver lists nobody in a container, and then the rest may be the job's own.
        if not self._users and any(known.id in m.opened_gpus for m in self._members.values()):
            size_bytes = min(size_bytes, self._unseen_bytes.get(known.id, 0))
        self._unseen_bytes[known.id] = size_bytes
        if size_bytes > max(UNSEEN_BYTES, UNSEEN_SHARE * (device.total_bytes or 0)):
            self._note_outsider(known, records.UNSEEN_PID, "", size_bytes, recent[0][0])
        return size_bytes

    def _write(self, device: gpu.Device, ms: int, find: Finder) -> None:
        known, sizes = self._known(device), device.processes
        outside, unknown = 0, WITHHELD
        if sizes is not None:
            others = sizes.keys() - self._write_ours(known, sizes, ms, find)
            since = {pid: self._unknown.get(known.id, {}).get(pid, ms) for pid in others}
            self._unknown[known.id], unknown = since, 0
            outside = self._unseen(known, device, ms)
            for pid, since_ms in since.items():
                is_settled = ms - since_ms >= self._patience_ms
                if name := self._outsider(pid, is_settled):
                    outside += sizes[pid] or 0
                    self._note_outsider(known, pid, name, sizes[pid] or 0, since_ms)
                else:
                    unknown += is_settled
        figures = [WITHHELD if v is None else v for v in (device.used_bytes, device.free_bytes)]
        self._writer.reading(JOB, known.gauge, ms, [*figures, outside, unknown])

    def _hear(self, wait_s: float = 0) -> None:
        for reading in self._nvml.readings(wait_s) if self._nvml else ():
            for device in reading.devices:
                self._write(device, self._to_ms(reading.time_s), self._member_for_nvml)

    def advance(self, now_s: float) -> float:
        self._hear()
        members = self._members.values()
        return (
            self._rounds.advance(now_s, DESCRIPTORS_S, members, len(members))
            if self._reads_descriptors
            else 0
        )

    def look_once(self) -> None:
        self._patience_ms = 0
        self._hear(ONE_LOOK_WAIT_S)
        for member in self._members.values() if self._reads_descriptors else ():
            self._visit(member)
        self._end_round()

    def close(self) -> list[str]:
        if not self._nvml:
            return []
        has_failed = self._nvml.has_failed or self._nvml.is_overdue
        self._nvml.close()
        return ["gpu-failed"] * has_failed
