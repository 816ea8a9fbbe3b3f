"""One process of the job, and what is known of it so far."""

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
from memwhy.record.processes.image import Image
from memwhy.store import records

MAX_TITLES = 12  # a server may put each request in its title


# Masking is slow, and sibling processes mostly have the same command line.
_masked = functools.lru_cache(maxsize=4)(mask_command)


class DeviceUse(NamedTuple):
    """The last reading of one CUDA device. The extremes are since the reading before."""

    used_bytes: int
    least_bytes: int
    most_bytes: int
    reserved_bytes: int


@dataclass(eq=False)
class Member:
    handle: proc.Handle
    stat: proc.Stat
    info: records.ProcessRecord
    parent: "Member | None"
    # Until it has lived long enough to be kept, its writes wait here.
    backlog: list[Callable[[], None]] | None = field(default_factory=list)
    written_info: records.ProcessRecord | None = None
    memory: proc.Memory | None = None
    raw_memory: proc.Memory | None = None  # with the tracer's own
    smaps: Smaps | None = None
    image: Image | None = None
    program_started_ns: int = 0  # on the wall clock: its code was loaded no earlier. 0 if unknown
    environment: dict[str, str] = field(default_factory=dict)
    own_pid: int = 0
    status_name: bytes = b""
    peak_rss_bytes: int = 0
    peak_seen_bytes: int = 0  # by a reading, or by the last record of a peak
    has_told_peak: bool = False  # its tracer does as it exits
    exit_status: int | None = None
    exit_s: float | None = None
    refusal: records.RefusalRecord | None = None
    was_found_running: bool = False
    has_window: bool = False
    opened_gpus: set[int] = field(default_factory=set)
    # Each by the number that the process knows a CUDA device by.
    devices: dict[int, DeviceUse] = field(default_factory=dict)
    device_counters: dict[int, DeviceCounter] = field(default_factory=dict)
    devices_with_storages: set[int] = field(default_factory=set)  # which a walk can find
    devices_read_s: float = 0
    gpu_host_bytes: int = 0  # that a GPU's driver holds for it, outside its RSS
    has_had_children: bool = False
    has_new_kin: bool = False  # a fork since its last smaps has changed its share of their pages
    address_limit_bytes: int | None = None
    interpreter: str | None = None
    cpu_ms: int = -1  # at the last reading
    freezer_files: tuple[str, ...] | None = None  # looked up when it is first seen idle
    smaps_cost_s: float = 0
    swept: tuple[float, int, int] = (-1e9, 0, 0)  # time, faults and RSS at the last smaps
    _raw_command: list[str] = field(default_factory=list)

    @property
    def key(self) -> int:
        return self.info.key

    @property
    def is_kept(self) -> bool:
        return self.backlog is None

    @property
    def first_command(self) -> list[str]:
        """Redis overwrites its arguments before they can be read, so the tracer keeps a copy."""
        return (self.image and self.image.first_command) or self._raw_command

    def write(self, action: Callable[[], None]) -> None:
        if self.backlog is None:
            action()
        else:
            self.backlog.append(action)

    def add_gap(self, gap: str) -> None:
        if gap not in self.info.gaps:
            self.info.gaps = [*self.info.gaps, gap]

    def drop_image(self) -> None:
        if self.image:
            self.image.table.close()
            remove_table(self.image.table.path)
        self.image = None

    def _read_command(self, is_new_program: bool) -> None:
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
        info = self.info
        info.executable = proc.text(os.fsencode(self.handle.link("exe") or ""))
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
        """Read who the process is. Returns whether it has run another program since."""
        stat = proc.read_stat(self.handle.pid)
        if stat is None or stat.start_ticks != self.stat.start_ticks or stat.state in "ZX":
            return False
        has_execed = stat.image != self.stat.image or stat.is_fork != self.stat.is_fork
        has_execed &= bool(self.handle.command())  # an ending process loses both
        if has_execed and self.stat.is_fork:
            self.peak_rss_bytes = self.peak_seen_bytes = 0  # that was its parent's memory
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

    def _split(self, raw: proc.Memory) -> proc.Memory:
        """The last smaps say how much of the sum is not anonymous."""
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

    def _with_huge_pages(self, memory: proc.Memory) -> proc.Memory:
        """`status` does not say whose they are. Until smaps do, they pass for shared, as private
        ones would be counted in every process."""
        private = min(memory.huge, self.smaps.huge_private) if self.smaps else 0
        if private and self.smaps and not self.smaps.has_shared_huge:
            private = memory.huge
        return memory._replace(
            anonymous=memory.anonymous + private, shared=memory.shared + memory.huge - private
        )

    def _without_tracer(
        self, raw: proc.Memory, image: Image, tables_are_shared: bool
    ) -> proc.Memory:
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
        return proc.Memory(  # `_replace` takes three times as long, and this runs at every poll
            max(0, raw.anonymous - promoted_bytes),
            raw.file if tables_are_shared else max(0, raw.file - table_bytes),
            max(0, raw.shared - table_bytes) if tables_are_shared else raw.shared,
            raw.swapped,
            raw.virtual,
            raw.threads,
            max(0, raw.peak_rss - promoted_bytes - table_bytes),
            raw.peak_virtual,
            raw.huge,
        )

    def read_memory(self, tables_are_shared: bool) -> proc.Memory | None:
        """The process's memory without the tracer's own."""
        raw = memory = self.handle.memory()
        if raw is None or memory is None:
            return None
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
        """The path that started this Python. Unlike the executable, it leads to its venv."""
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
    try:
        os.unlink(path)
    except OSError:
        pass
