"""One process of the job: its identity, its latest memory readings, and the recorder's notes on
it."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from memwhy.holders.objects.device_counters import DeviceCounter
from memwhy.masking.commands import mask_command
from memwhy.probes import proc, settings
from memwhy.probes.code import origins
from memwhy.probes.smaps import Smaps
from memwhy.probes.tracer import table
from memwhy.record.processes.image import TracedImage
from memwhy.store import records

MAX_TITLES = 12  # the most process titles that are kept: a server may set one for each request


# Masking is slow, and sibling processes mostly have the same command line.
_masked = functools.lru_cache(maxsize=4)(mask_command)


def _as_text(name: str) -> str:
    """Escape the bytes of a path or an argument that are not UTF-8."""
    return proc.text(os.fsencode(name))


class DeviceUse(NamedTuple):
    """The last reading of one CUDA device. The extremes are since the reading before."""

    used_bytes: int
    least_bytes: int
    most_bytes: int
    reserved_bytes: int


@dataclass(eq=False)
class TrackedProcess:
    """A process that the recorder follows, from its discovery to its end.

    `info` is its record. A process is *kept* once it is known to get records of its own: see
    service/retention.py.
    """

    handle: proc.Handle
    stat: proc.Stat
    info: records.ProcessRecord
    parent: "TrackedProcess | None"
    # Its writes wait here until it is kept, and then this is None.
    backlog: list[Callable[[], None]] | None = field(default_factory=list)
    written_info: records.ProcessRecord | None = None  # `info`, as last written
    memory: proc.MemoryCounters | None = None  # at the last poll, without the tracer's own memory
    raw_memory: proc.MemoryCounters | None = None  # the same, as the kernel gave it
    smaps: Smaps | None = None
    image: TracedImage | None = None  # the reader of its tracer's table
    program_started_ns: int = 0  # on the wall clock: its code was loaded no earlier. 0 if unknown
    environment: dict[str, str] = field(default_factory=dict)
    own_pid: int = 0  # in its own pid namespace
    status_name: bytes = b""  # the Name line of `status`, at the last poll
    peak_rss_bytes: int = 0
    peak_seen_bytes: int = 0  # the largest RSS in any reading or record of a peak
    has_reported_peak: bool = False  # whether its tracer reported the peak at exit
    exit_status: int | None = None
    exit_s: float | None = None
    refusal: records.RefusalRecord | None = None  # its last failed allocation
    was_found_running: bool = False  # it is older than the recording
    is_ready: bool = False  # it is a server that has finished starting up
    has_window: bool = False  # it has allocated an MPI shared-memory window
    opened_gpus: set[int] = field(default_factory=set)
    # These three go by the number that the process knows a CUDA device by.
    devices: dict[int, DeviceUse] = field(default_factory=dict)
    device_counters: dict[int, DeviceCounter] = field(default_factory=dict)
    devices_with_storages: set[int] = field(default_factory=set)  # whose tensors a walk can find
    devices_read_s: float = 0
    gpu_host_bytes: int = 0  # host memory that a GPU's driver holds for it, outside its RSS
    has_had_children: bool = False
    has_outdated_pss: bool = False  # a fork in its family has outdated the PSS of its last smaps
    address_limit_bytes: int | None = None
    interpreter: str | None = None  # the path of its Python, if it runs one
    cpu_ms: int = -1  # at the last reading
    freezer_files: tuple[str, ...] | None = None  # looked up when it is first seen idle
    smaps_cost_s: float = 0  # the CPU time that its last smaps took to read
    at_last_smaps: tuple[float, int, int] = (-1e9, 0, 0)  # time, page faults and RSS
    _raw_command: list[str] = field(default_factory=list)

    @classmethod
    def ended(cls, info: records.ProcessRecord, status: int, end_s: float) -> "TrackedProcess":
        """Return a process that ended before it was seen, so that /proc has nothing on it."""
        handle = proc.Handle(info.pid, has_ended=True)
        return cls(handle, proc.ENDED, info, parent=None, exit_status=status, exit_s=end_s)

    @property
    def key(self) -> int:
        """The id of the process in the recording. Unlike a pid, it is never reused."""
        return self.info.key

    @property
    def is_kept(self) -> bool:
        return self.backlog is None

    @property
    def first_command(self) -> list[str]:
        """The original, unmasked command. Redis overwrites its arguments before they can be read,
        so the tracer's copy is preferred."""
        return (self.image and self.image.first_command) or self._raw_command

    def write(self, action: Callable[[], None]) -> None:
        """Run a write now if the process is kept, or else hold it back until it is."""
        if self.backlog is None:
            action()
        else:
            self.backlog.append(action)

    def add_gap(self, gap: str) -> None:
        """Note the code of something that cannot be recorded of this process."""
        if gap not in self.info.gaps:
            self.info.gaps = [*self.info.gaps, gap]

    def drop_image(self) -> None:
        """Close and delete the tracer's table, if there is one."""
        if self.image:
            self.image.table.close()
            remove_table(self.image.table.path)
        self.image = None

    def _read_command(self, is_new_program: bool) -> None:
        """Read the command line. If it has changed without an exec, it is a process title."""
        command = self.handle.command()
        if not command or command == self._raw_command:
            return
        self._raw_command = command
        words = list(_masked(tuple(command)))
        title = " ".join(words).strip()
        if is_new_program or not self.info.command:
            self.info.command, self.info.titles = words, []
        elif title not in self.info.titles and len(self.info.titles) < MAX_TITLES:
            self.info.titles = [*self.info.titles, title]

    def _read_program(self) -> None:
        """Read the executable's path and the environment."""
        info = self.info
        info.executable = _as_text(self.handle.link("exe") or "")
        # A forked child's copy may have been overwritten by its parent's process title.
        if info.is_fork and self.parent:
            environment = self.parent.environment
        else:
            environment = self.handle.environment() or {}
        if environment or not self.environment:
            self.environment = environment
            info.launcher = settings.launcher_settings(environment)
            info.settings = settings.memory_settings(environment)

    def identify(self, is_first: bool = False) -> bool:
        """Read the process's name, command and environment into `info`. Return whether it has
        called exec since the last time."""
        stat = proc.read_stat(self.handle.pid)
        if stat is None or stat.start_ticks != self.stat.start_ticks or stat.state in "ZX":
            return False
        has_execed = stat.image != self.stat.image or stat.is_fork != self.stat.is_fork
        # An exiting process also changes, but has no command.
        has_execed = has_execed and bool(self.handle.command())
        if has_execed and self.stat.is_fork:
            # The peak so far was its parent's memory.
            self.peak_rss_bytes = self.peak_seen_bytes = 0
        self.stat = stat
        self.info.name = stat.name
        self.info.is_fork = stat.is_fork
        if has_execed:
            self.smaps = None
            self.info.python, self.info.interpreter, self.info.gaps = None, None, []
            self._raw_command = []
        if is_first or has_execed or not self.environment:
            self._read_program()
        self._read_command(has_execed)
        if is_first or has_execed:
            is_copy = stat.is_fork and self.parent
            self.interpreter = (
                self.parent.interpreter if self.parent and is_copy else self._find_interpreter()
            )
        return has_execed

    def identify_by_table(self) -> None:
        """Take the command from the tracer's table, and the peak too if that is not known."""
        if self.image:
            self.info.command = list(_masked(tuple(map(_as_text, self.first_command))))
            self.info.name = os.path.basename("".join(self.info.command[:1]))
            self.peak_rss_bytes = self.peak_rss_bytes or self.image.least_peak_bytes()

    def _split(self, raw: proc.MemoryCounters) -> proc.MemoryCounters:
        """Split a bare RSS, which is all that some kernels give, into anonymous, file and shared
        memory by the last smaps."""
        self.add_gap("coarse-kernel")
        if not self.smaps:
            return raw
        rss = max(0, raw.rss - self.smaps.table_bytes)
        file = min(rss, self.smaps.mapped_bytes(is_shared_memory=False))
        shared = min(rss - file, self.smaps.mapped_bytes(is_shared_memory=True))
        peak_rss = max(0, raw.peak_rss - self.smaps.table_bytes)
        return raw._replace(
            anonymous=rss - file - shared, file=file, shared=shared, peak_rss=peak_rss
        )

    def _with_huge_pages(self, memory: proc.MemoryCounters) -> proc.MemoryCounters:
        """Add hugetlb pages to the counters. `status` does not say whether they are private. Until
        smaps do, they count as shared, since private ones would be added up over every process."""
        private = min(memory.huge, self.smaps.huge_private) if self.smaps else 0
        if private and self.smaps and not self.smaps.has_shared_huge:
            private = memory.huge
        return memory._replace(
            anonymous=memory.anonymous + private, shared=memory.shared + memory.huge - private
        )

    def _without_tracer(
        self, raw: proc.MemoryCounters, image: TracedImage, tables_are_shared: bool
    ) -> proc.MemoryCounters:
        """Subtract the tracer's table, and the extra size of the Python objects that it samples."""
        header, before = image.header, self.raw_memory
        # The table can only have grown if the RSS counter that it is charged to has changed.
        is_same_size = before and (
            raw.shared == before.shared if tables_are_shared else raw.file == before.file
        )
        if not (header and is_same_size):
            header = image.read_header()
        if not header:
            return raw
        table_bytes = header.own_bytes
        promoted_bytes = header.promoted_objects * table.PROMOTED_OBJECT_BYTES
        # This runs at every poll, and `_replace` is slow.
        return proc.MemoryCounters(
            max(0, raw.anonymous - promoted_bytes),
            raw.file if tables_are_shared else max(0, raw.file - table_bytes),
            max(0, raw.shared - table_bytes) if tables_are_shared else raw.shared,
            raw.swapped,
            raw.virtual,
            raw.threads,
            max(0, raw.peak_rss - promoted_bytes - table_bytes),
            raw.huge,
        )

    def read_memory(self, tables_are_shared: bool) -> proc.MemoryCounters | None:
        """Read and return the memory counters, without the tracer's own memory. Return None if the
        process has ended. `tables_are_shared` says that tables are on a tmpfs, and so count as
        shared memory and not as files."""
        raw = self.handle.memory()
        if raw is None:
            return None
        memory = raw
        if not raw.is_split:
            memory = self._split(raw)
        elif self.image:
            memory = self._without_tracer(raw, self.image, tables_are_shared)
        if raw.huge:
            memory = self._with_huge_pages(memory)
        self.raw_memory, self.memory, rss_bytes = raw, memory, memory.rss
        self.peak_seen_bytes = max(self.peak_seen_bytes, rss_bytes)
        self.peak_rss_bytes = max(self.peak_rss_bytes, memory.peak_rss, rss_bytes)
        return memory

    def _find_interpreter(self) -> str | None:
        """Return the path that started this Python, or None for any other program. Unlike the
        executable, that path leads to the virtual environment."""
        if origins.of_binary(self.info.executable) != origins.INTERPRETER:
            return None
        typed = self.info.command[0] if self.info.command else ""
        if "/" in typed:
            path: str | None = os.path.join(self.handle.link("cwd") or "/", typed)
        else:
            import shutil  # only here, since it loads the compression libraries

            path = shutil.which(typed, path=self.environment.get("PATH"))
        with suppress(OSError):
            if path and os.path.samefile(path, self.info.executable):
                return os.path.normpath(path)
        return self.info.executable


def remove_table(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
