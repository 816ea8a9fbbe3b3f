"""Reads facts about processes from /proc.

A process may exit or deny access at any moment. The functions here then return None or an empty
result, so their callers need not handle OSError.
"""

import functools
import os
import re
import struct
import time
from collections.abc import Collection
from typing import NamedTuple

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PF_FORKNOEXEC, PF_KTHREAD = 0x40, 0x200000
CPUCLOCK_SCHED = 2
PT_INTERP = 3
STATUS_BYTES = 16384
READ_BYTES = 65536

_MEMORY = re.compile(
    rb"\nVmSize:\s*(\d+)(?:.*\n)+?VmHWM:\s*(\d+)(?:.*\n)+?RssAnon:\s*(\d+) kB"
    rb"\nRssFile:\s*(\d+) kB\nRssShmem:\s*(\d+)(?:.*\n)+?VmSwap:\s*(\d+) kB"
    rb"(?:\nHugetlbPages:\s*(\d+))?(?:.*\n)+?Threads:\s*(\d+)"
)
_EFFECTIVE_UID = re.compile(rb"\nUid:\t\d+\t(\d+)")
_FIGURES = re.compile(rb"\n(Vm\w+|Threads):\s*(\d+)")


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that memwhy uses."""

    name: str
    state: str
    parent_pid: int
    is_fork: bool  # it has not called exec since it was forked
    is_kernel_thread: bool
    faults: int
    threads: int
    start_ticks: int
    image: int  # a hash of the program's addresses, which changes at an exec
    exit_status: int  # of a zombie
    cpu_ticks: int = 0

    @property
    def has_ended(self) -> bool:
        """Whether the whole process has exited. One whose main thread has exited shows as a zombie
        while its other threads still run."""
        return self.state in "ZX" and self.threads <= 1


# Stands for the `stat` of a process that was never read.
ENDED = Stat("", "X", 0, False, False, 0, 0, 0, 0, 0)


class MemoryCounters(NamedTuple):
    """The memory counters of /proc/PID/status. All are bytes, except `threads`."""

    anonymous: int
    file: int
    shared: int
    swapped: int
    virtual: int
    threads: int
    peak_rss: int
    huge: int = 0  # hugetlb pages, which are in none of the above
    is_split: bool = True  # if false, the whole RSS is counted under `anonymous`

    @property
    def rss(self) -> int:
        return self.anonymous + self.file + self.shared


def text(data: bytes) -> str:
    """Decode bytes from the kernel or the job, with escapes for those that are not UTF-8."""
    return data.decode(errors="backslashreplace")


def read(path: str) -> bytes | None:
    """Return a file's whole content, or None if it cannot be read."""
    try:
        fd = os.open(path, os.O_RDONLY)  # a file object would take twice the system calls
        try:
            return b"".join(iter(lambda: os.read(fd, READ_BYTES), b""))
        finally:
            os.close(fd)
    except OSError:
        return None


def read_smaps(folder: str) -> bytes | None:
    """Return the smaps in a process's /proc folder: None if access is denied, and empty if the
    process exited or called exec during the read.

    In that case the file just stops, with no error. It was whole if it reached the stack, which is
    last but for the kernel's own pages, or if it can still be read from its start.
    """
    try:
        with open(f"{folder}/smaps", "rb", buffering=0) as file:
            data = b"".join(iter(lambda: file.read(READ_BYTES), b""))
            return data if b" [stack]\n" in data or os.pread(file.fileno(), 1, 0) else b""
    except PermissionError:
        return None
    except OSError:
        return b""


def read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def read_stat(pid: int | str) -> Stat | None:
    head, _, rest = (read(f"/proc/{pid}/stat") or b"").rpartition(b") ")
    fields = rest.split()
    if len(fields) < 50:
        return None
    return Stat(
        name=text(head.partition(b"(")[2]),
        state=fields[0].decode(),
        parent_pid=int(fields[1]),
        is_fork=bool(int(fields[6]) & PF_FORKNOEXEC),
        is_kernel_thread=bool(int(fields[6]) & PF_KTHREAD),
        faults=int(fields[7]) + int(fields[9]),
        threads=int(fields[17]),
        start_ticks=int(fields[19]),
        image=hash(tuple(fields[23:26]) if fields[23] != b"0" else read_link(f"/proc/{pid}/exe")),
        exit_status=int(fields[49]),
        cpu_ticks=int(fields[11]) + int(fields[12]),
    )


def leader_of(pid: int) -> int | None:
    """Return the pid of a process, given the id of any of its threads."""
    leader = re.search(rb"\nTgid:\s*(\d+)", read(f"/proc/{pid}/status") or b"")
    return int(leader[1]) if leader else None


def owner_of(pid: int) -> int | None:
    """Return the user that a process runs as."""
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def list_pids() -> dict[int, int]:
    """Return each pid with its folder's inode number, which changes when the pid is reused."""
    with os.scandir("/proc") as entries:
        return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}


def last_pid() -> bytes:
    """Return a token that stays the same for as long as no new process starts."""
    pid = (read("/proc/loadavg") or b"0").split()[-1]
    return os.urandom(8) if pid == b"0" else pid  # gVisor always says 0


def descendants(job: int, ignoring: Collection[int | None]) -> list[int]:
    """Return the running descendants of this process that are no older than the process `job`,
    leaving out `ignoring` and their own descendants."""
    stats = {pid: stat for pid in list_pids() if (stat := read_stat(pid))}
    ours = stats[os.getpid()].start_ticks
    earliest = stats[job].start_ticks if job in stats else ours + 1
    family = [os.getpid()]
    for parent in family:
        family += [
            pid
            for pid, stat in stats.items()
            if stat.parent_pid == parent and pid not in ignoring and stat.start_ticks >= earliest
        ]
    return [pid for pid in family[1:] if not stats[pid].has_ended]


def read_meminfo() -> dict[str, int]:
    """Return the sizes in /proc/meminfo, in bytes."""
    pairs = re.findall(rb"^(\S+):\s*(\d+) kB", read("/proc/meminfo") or b"", re.MULTILINE)
    return {name.decode(): int(kib) << 10 for name, kib in pairs}


@functools.lru_cache(maxsize=4)  # siblings mostly have the same
def _parse_environment(data: bytes) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text(data).split("\0"))
    return {name: value for name, equals, value in pairs if equals}


def _unsplit_memory(status: bytes) -> MemoryCounters | None:
    """Parse a `status` that has only the total RSS, as on gVisor and on Linux before 4.5."""
    found = {name.decode(): int(value) for name, value in _FIGURES.findall(status)}
    if "VmRSS" not in found or not found.get("VmSize"):  # gVisor's zombies have zeros
        return None
    rss, virtual = found["VmRSS"], found["VmSize"]
    kib = (rss, 0, 0, found.get("VmSwap", 0), virtual, found.get("VmHWM", rss))
    anonymous, file, shared, swapped, virtual, peak = (each << 10 for each in kib)
    threads = found.get("Threads", 1)
    return MemoryCounters(anonymous, file, shared, swapped, virtual, threads, peak, is_split=False)


class Handle:
    """Polls one process. Its `status` file is kept open, which is quick to read again, and never
    refers to another process that reuses the pid. With `has_ended`, nothing can be read."""

    def __init__(self, pid: int, has_ended: bool = False) -> None:
        self.pid = pid
        self.folder = f"/proc/{0 if has_ended else pid}"
        self._fd = os.open(os.devnull if has_ended else f"{self.folder}/status", os.O_RDONLY)
        self._status = b""
        self._cpu_ms = 0
        # The memory lines of the last `status` that was parsed, their offset, and the result.
        self._parsed: tuple[bytes, int, MemoryCounters] | None = None

    def close(self) -> None:
        os.close(self._fd)

    def _follow_living_thread(self) -> None:
        """Read through another thread's folder from now on, as the main thread has exited."""
        for thread in os.listdir(f"/proc/{self.pid}/task"):
            folder = f"/proc/{self.pid}/task/{thread}"
            if b"\nVmSize:" in (read(f"{folder}/status") or b""):
                self.folder = folder
                return

    def memory(self) -> MemoryCounters | None:
        """Read the memory counters. Return None if the process has ended."""
        try:
            self._status = os.pread(self._fd, STATUS_BYTES, 0)
            if self._parsed and self._status.startswith(*self._parsed[:2]):
                return self._parsed[2]
            match = _MEMORY.search(self._status)
            if not match and (unsplit := _unsplit_memory(self._status)):
                return unsplit
            if not match and b"\nThreads:\t1\n" not in self._status:
                self._follow_living_thread()
                match = _MEMORY.search(read(f"{self.folder}/status") or b"")
        except OSError:
            return None
        if not match:
            return None
        virtual, peak, anonymous, file, shared, swapped, huge, threads = [
            int(kib) << 10 for kib in match.groups(b"0")
        ]
        memory = MemoryCounters(
            anonymous, file, shared, swapped, virtual, threads >> 10, peak, huge
        )
        self._parsed = match[0] + b"\n", match.start(), memory
        return memory

    def cpu_ms(self) -> int:
        """Return the CPU time of all its threads so far, ended ones included, but not of its
        children."""
        try:
            # What clock_getcpuclockid(3) gives. It is finer than `stat`, and far cheaper.
            self._cpu_ms = time.clock_gettime_ns(~self.pid << 3 | CPUCLOCK_SCHED) // 1_000_000
        except OSError:
            if stat := read_stat(self.pid):
                self._cpu_ms = max(self._cpu_ms, stat.cpu_ticks * 1000 // TICKS_PER_S)
        return self._cpu_ms

    @property
    def name(self) -> bytes:
        """The Name line of `status`, at the last call to `memory`."""
        return self._status[: self._status.find(b"\n")]

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger had stopped it, at the last call to `memory`."""
        return b"\nState:\tT" in self._status or b"\nState:\tt" in self._status

    @property
    def status(self) -> bytes:
        """The `status` file of a living thread, at the last call to `memory` or later."""
        is_first_thread = "/task/" not in self.folder
        return self._status if is_first_thread else read(f"{self.folder}/status") or b""

    @property
    def effective_uid(self) -> int | None:
        """The user that the process runs as, at the last call to `memory`."""
        match = _EFFECTIVE_UID.search(self.status)
        return int(match[1]) if match else None

    @property
    def own_pid(self) -> int:
        """The pid that the process knows itself by, in its innermost namespace."""
        match = re.search(rb"\nNSpid:.*\t(\d+)\n", self._status)
        return int(match[1]) if match else self.pid

    def command(self) -> list[str]:
        words = (read(f"{self.folder}/cmdline") or b"").rstrip(b"\0 ").split(b"\0")
        return [text(word) for word in words] if any(words) else []

    def environment(self) -> dict[str, str] | None:
        data = read(f"{self.folder}/environ")
        return None if data is None else dict(_parse_environment(data))

    def lacks(self, path: str) -> bool:
        """Whether a path that exists for us is missing in the process's mounts, as in a
        container."""
        root = f"{self.folder}/root/"
        try:
            os.stat(root + path)
        except OSError as error:
            # The process may have ended, or the path have been removed for everyone.
            is_missing = isinstance(error, FileNotFoundError)
            return is_missing and os.path.exists(root) and os.path.exists(path)
        return False

    def has_own_mounts(self) -> bool:
        """Whether it is in another mount namespace than this process."""
        return self.link("ns/mnt") not in (None, read_link("/proc/self/ns/mnt"))

    def is_static(self) -> bool:
        """Whether its executable is known to name no dynamic loader. Its mappings cannot tell, as a
        program that is being loaded has no loader mapped yet."""
        try:
            with open(f"{self.folder}/exe", "rb") as file:
                head = file.read(64)
                order, is_64 = "<>"[head[5] == 2], head[4] == 2
                layout = "32xQ14xHH" if is_64 else "28xI10xHH"
                offset, size, count = struct.unpack_from(order + layout, head)
                table = os.pread(file.fileno(), size * count, offset)
                kinds = [struct.unpack_from(order + "I", table, n * size)[0] for n in range(count)]
        except (OSError, IndexError, OverflowError, struct.error):
            return False
        return PT_INTERP not in kinds

    def link(self, name: str) -> str | None:
        """Return the target of a symlink in its /proc folder, such as `exe` or `cwd`."""
        return read_link(f"{self.folder}/{name}")

    def address_space_limit(self) -> int | None:
        """Return its soft `ulimit -v` in bytes, or None if it has none."""
        match = re.search(rb"Max address space\s+(\d+)", read(f"{self.folder}/limits") or b"")
        return int(match[1]) if match else None


def is_on_tmpfs(path: str) -> bool:
    """Whether a path is on a file system in memory, whose mapped pages count as shared memory."""
    device = os.stat(path).st_dev
    mount = rb"^\d+ \d+ %d:%d .* - (?:tmpfs|ramfs) " % (os.major(device), os.minor(device))
    return bool(re.search(mount, read("/proc/self/mountinfo") or b"", re.MULTILINE))
