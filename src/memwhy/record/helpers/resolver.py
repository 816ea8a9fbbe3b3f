"""Writes a recording's symbols file: the names of native frames, the package that owns each file,
and each Python's installed packages.

This can take seconds and hundreds of MiB, and it parses files that may be malformed. So it runs in
batches, each in a short-lived helper process with a low priority.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from memwhy.probes import runtimes
from memwhy.probes.code import origins
from memwhy.record.launch import oom_score, spawn
from memwhy.store import layout, records

# Batches are spaced so that, once the run is under way, they take this share of a core at most.
CPU_SHARE = 0.001
LEAST_PAUSE_S = 1.0
# With less memory free than this, a batch waits for the job to end.
LEAST_FREE_BYTES = 96 << 20
# DWARF is read only where that is quick, and its index fits the memory that is free many times.
MAX_DWARF_BYTES = 64 << 20
MEMORY_PER_DWARF_BYTE = 40


class Interpreter(msgspec.Struct, frozen=True):
    """A Python whose installed packages are to be listed. `extra_folders` is its PYTHONPATH."""

    path: str
    version: str | None
    extra_folders: tuple[str, ...]


class Batch(msgspec.Struct):
    """The work of one helper process."""

    folder: str = ""
    free_bytes: int = 0
    is_retry: bool = False
    frames: list[tuple[records.FrameRecord, int]] = []  # each with a pid that has it
    python_files: list[str] = []
    interpreters: list[Interpreter] = []
    archives: dict[int, list[str]] = {}  # by pid, for the processes of `frames`


class Resolver:
    """The recorder's side: queues what is to be resolved, and runs one batch at a time."""

    def __init__(self, folder: str) -> None:
        self.has_failed = False
        self._folder = folder
        self._batch = Batch()
        self._running = Batch()
        self._asked: set[object] = set()
        self._archives: dict[int, list[str]] = {}
        self._pid: int | None = None
        self._due_s = 0.0

    def _is_new(self, question: object) -> bool:
        is_new = question not in self._asked
        self._asked.add(question)
        return is_new

    def ask_about_frame(self, frame: records.FrameRecord, pid: int) -> None:
        """Queue a native frame for its name, or a Python frame's file for its package."""
        if frame.address is not None:
            self._batch.frames.append((frame, pid))
        elif frame.origin in (origins.PACKAGE, origins.USER) and self._is_new(frame.file):
            self._batch.python_files.append(frame.file)

    def ask_about_interpreter(self, interpreter: Interpreter) -> None:
        if self._is_new(interpreter):
            self._batch.interpreters.append(interpreter)

    def note_archives(self, pid: int, paths: Iterable[str]) -> None:
        """Note the packages, such as jars, that may have brought the process's native libraries."""
        self._archives[pid] = sorted(paths)

    def _retry(self) -> None:
        """Queue a failed batch once more, without DWARF, which is the likeliest cause of a crash or
        a kill."""
        failed = self._running
        self.has_failed |= failed.is_retry
        if not failed.is_retry:
            self._batch.is_retry = True
            self._batch.frames += failed.frames
            self._batch.python_files += failed.python_files
            self._batch.interpreters += failed.interpreters

    def _reap(self, now_s: float, options: int) -> None:
        """Collect the helper if it has exited, and schedule the next. `options` are those of
        wait4."""
        if self._pid is None:
            return
        pid, status, usage = os.wait4(self._pid, options)
        if pid:
            self._pid = None
            if status:
                self._retry()
            # The pause is at most the run's age: early on, a kill must not find the names
            # unwritten. Later they rarely change.
            pause_s = min((usage.ru_utime + usage.ru_stime) / CPU_SHARE, now_s)
            self._due_s = now_s + max(LEAST_PAUSE_S, pause_s)

    def _start(self, free_bytes: int) -> None:
        """Start a helper on the queued work, if there is any."""
        batch, self._batch = self._batch, Batch()
        if batch == self._batch:
            return
        batch.folder, batch.free_bytes = self._folder, 0 if batch.is_retry else free_bytes
        batch.archives = {
            pid: self._archives[pid] for _, pid in batch.frames if pid in self._archives
        }
        self._running = batch
        try:
            reading, writing = os.pipe()
            self._pid = spawn.start_helper(__name__, descriptors={0: reading})
            os.close(reading)
            with open(writing, "wb") as pipe:
                pipe.write(msgspec.msgpack.encode(batch))
        except OSError:
            self.has_failed = True

    def advance(self, now_s: float, free_bytes: int) -> None:
        """Start the next batch if it is due and there is memory for it. Never waits for one to
        end."""
        self._reap(now_s, os.WNOHANG)
        is_due = now_s >= max(self._due_s, LEAST_PAUSE_S)
        if self._pid is None and is_due and free_bytes >= LEAST_FREE_BYTES:
            self._start(free_bytes)

    def wait(self) -> None:
        """Block until no batch is running."""
        self._reap(0, 0)

    def move_to(self, folder: str) -> None:
        self._folder = folder

    def finish(self, free_bytes: int) -> None:
        """Resolve all that is queued, and wait for it."""
        self.wait()
        self._start(free_bytes)
        self.wait()


def _packaged(path: str, name: str, version: str) -> records.OwnerRecord:
    return records.OwnerRecord(file=path, origin=origins.PACKAGE, package=name, version=version)


def _owner(path: str, origin: str) -> records.OwnerRecord:
    """Return the record of the package that a file belongs to."""
    from memwhy.probes.code import packages

    is_neutral = origin in (origins.INTERPRETER, origins.RUNTIME, origins.STANDARD)
    package = None if is_neutral else packages.owner_of(path)
    return _packaged(path, *package) if package else records.OwnerRecord(file=path, origin=origin)


def _source_lines(places: set[tuple[str, int]], built_ns: int) -> Iterator[records.Record]:
    """Yield the text at each file and line of a binary that was built at `built_ns`."""
    from memwhy.probes.code import sources

    for file, line in places:
        if text := sources.native_line(file, line, built_ns):
            yield records.SourceLineRecord(file=file, line=line, text=text)


def _symbols(frames: list[tuple[records.FrameRecord, int]], batch: Batch) -> list[records.Record]:
    """Return the records that name these frames, which are all in one binary."""
    from memwhy.probes.code import symbols

    first, pid = frames[0]
    # The interpreter's frames are folded away, and its DWARF is the costliest of all.
    is_shown = first.origin not in (origins.INTERPRETER, origins.RUNTIME)
    affordable_bytes = min(MAX_DWARF_BYTES, batch.free_bytes // MEMORY_PER_DWARF_BYTE)
    dwarf_bytes = affordable_bytes if is_shown else 0
    paths = [first.file, f"/proc/{pid}/root{first.file}"]
    if first.build_id:
        paths.append(f"/proc/{pid}/exe")  # the file may have been deleted, or rebuilt
    addresses = [frame.address or 0 for frame, _ in frames]
    calls, built_ns = symbols.resolve(paths, first.build_id, addresses, dwarf_bytes)
    found: list[records.Record] = [
        records.SymbolRecord(frame=frame.id, calls=calls[frame.address])
        for frame, _ in frames
        if frame.address in calls
    ]
    if first.origin == origins.USER:
        places = {(x, line) for each in calls.values() for _, x, line in each if x and line}
        found += _source_lines(places, built_ns)
    names = (name for each in calls.values() for name, *_ in each)
    if pid in batch.archives and (package := runtimes.package_of(names, batch.archives[pid])):
        found.append(_packaged(first.file, *package))
    return found


def _environment(interpreter: Interpreter) -> records.EnvironmentRecord:
    """Return the record of a Python's installed packages."""
    from memwhy.probes.code import packages

    pip, conda = packages.installed_for(
        interpreter.path, interpreter.version, list(interpreter.extra_folders)
    )
    return records.EnvironmentRecord(
        interpreter=interpreter.path, version=interpreter.version, pip=pip, conda=conda
    )


def main() -> None:
    """Resolve the batch on stdin, and append the results to the symbols file."""
    from memwhy.store.blocks import BlockWriter

    batch = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Batch)
    os.nice(5)
    oom_score.prefer_as_victim()
    binaries = defaultdict(list)
    for frame, pid in batch.frames:
        binaries[frame.file, frame.build_id].append((frame, pid))
    output = BlockWriter(os.path.join(batch.folder, layout.SYMBOLS))
    owners = [_owner(path, origins.of_python_file(path)) for path in batch.python_files]
    output.write(owners + [_owner(path, origins.of_binary(path)) for path, _ in binaries])
    output.write([_environment(interpreter) for interpreter in batch.interpreters])
    for frames in binaries.values():
        output.write(_symbols(frames, batch))
