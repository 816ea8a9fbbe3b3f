"""Builds the job's environment: all that it would have inherited without memwhy, plus the variables
that load the tracer."""

import os
import re
import resource
import signal
import sys

import memwhy
from memwhy.errors import CANNOT_RECORD, MemwhyError
from memwhy.record.launch.workspace import private_folder

# These allocators bring C++ `new` operators that bypass malloc. See tracer/hooks/new.c.
_OWN_NEW = rb"jemalloc|tcmalloc|mimalloc|tbbmalloc_proxy"
_TRACER = rb"[^ :]*libmemwhy(-new|-portable)?\.so"
# These may run the job under an older glibc than the host's.
_CONTAINERS = re.compile(r"\b(apptainer|singularity|bwrap|chroot|enroot|podman|ch-run)\b")
# launcher/memwhy.c keeps LD_PRELOAD from memwhy's own Python under this name.
HIDDEN_PRELOAD = b"MEMWHY_LDP"
# systemd addresses its sockets and its watchdog to the pid that it started.
_OWN_PID_VARIABLES = (b"LISTEN_PID", b"WATCHDOG_PID", b"SYSTEMD_EXEC_PID")


def restore_inherited_state(environment: dict[bytes, bytes]) -> None:
    """Undo what memwhy's launcher and Python have changed: signal actions, resource limits and
    standard streams. Called in the job's process, just before exec."""
    # launcher/memwhy.c notes the original state in this option: whether SIGPIPE and SIGXFSZ were
    # ignored, two soft limits, and the descriptors to which it moved standard streams that are
    # folders. Without the notes, the signals' default action is by far the likelier.
    notes = [*map(int, sys._xoptions.get("memwhy_launcher", "0,0").split(","))]
    for number, was_ignored in zip((signal.SIGPIPE, signal.SIGXFSZ), notes, strict=False):
        signal.signal(number, signal.SIG_IGN if was_ignored else signal.SIG_DFL)
    for name in _OWN_PID_VARIABLES:
        if environment.get(name) == b"%d" % os.getppid():
            environment[name] = b"%d" % os.getpid()
            if name == b"LISTEN_PID":
                environment.pop(b"LISTEN_PIDFDID", None)  # the same again, and optional
    for kind, soft in zip((resource.RLIMIT_AS, resource.RLIMIT_DATA), notes[2:], strict=False):
        resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
    for stream, folder_fd in enumerate(notes[4:]):
        if folder_fd >= 0:
            os.dup2(folder_fd, stream)
            os.close(folder_fd)


def original_environment() -> dict[bytes, bytes]:
    """Return the environment that memwhy was started with. It is read from the kernel's copy, since
    Python's start-up may have added LC_CTYPE to `os.environ`."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError as error:
        raise MemwhyError(
            f"cannot read /proc: {error.strerror}. Recording needs Linux, with /proc mounted.",
            CANNOT_RECORD,
        ) from None
    environment: dict[bytes, bytes] = {}
    for name, equals, value in pairs:
        if name and equals:
            environment.setdefault(b"LD_PRELOAD" if name == HIDDEN_PRELOAD else name, value)
    return environment


def _find_tracer(name: str) -> str:
    """Return a path for LD_PRELOAD to the tracer library of this name."""
    for folder in memwhy.__path__:
        path = os.path.abspath(os.path.join(folder, name))
        if os.path.isfile(path):
            return _loadable(path)
    raise MemwhyError(
        f"this installation lacks {name}. Install memwhy again, or pass --no-trace.", CANNOT_RECORD
    )


def _loadable(path: str) -> str:
    """Return the path, or a symlink to it if it has characters that LD_PRELOAD cannot quote. The
    link is never removed, as the job's daemons may outlast the run."""
    if not re.search(r"[ :$]", path):
        return path
    from zlib import crc32

    link = f"{private_folder('/tmp', 'links')}/{crc32(os.fsencode(path)):08x}-"
    link += os.path.basename(path)
    try:
        os.symlink(path, link)
    except FileExistsError:
        pass
    return link


def _tracer_name(command: list[str], preloads: bytes) -> str:
    """Return the file name of the tracer's build that suits this job."""
    if re.search(_OWN_NEW, preloads):
        return "libmemwhy-new.so"
    try:
        version = re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        version = ["9"]  # musl
    may_be_old = _CONTAINERS.search(" ".join(command)) or any(
        os.path.exists(f"{folder}/{name}")
        for folder in os.get_exec_path()
        for name in ("apptainer", "singularity")
    )
    is_old = [*map(int, version)] < [2, 34]
    return "libmemwhy-portable.so" if is_old or may_be_old else "libmemwhy.so"


def job_environment(command: list[str], marks: str, tables: str | None) -> dict[bytes, bytes]:
    """Return the job's environment. `marks` is the file for `memwhy.mark`, and `tables` the folder
    for the tracers' tables, or None to run without the tracer."""
    environment = original_environment()
    environment[b"MEMWHY_MARKS"] = os.fsencode(marks)
    if tables is None:
        return environment
    # Under another memwhy, only one tracer can be in the job, and it reports to the inner one.
    preloads = environment.get(b"LD_PRELOAD")
    if preloads and (outer := re.match(_TRACER + rb"([: ]?)", preloads)):
        preloads = preloads[outer.end() :] if outer[2] else None
    tracer = os.fsencode(_find_tracer(_tracer_name(command, preloads or b"")))
    # The tracer comes first, or a preloaded allocator would hide every malloc from it.
    environment[b"LD_PRELOAD"] = tracer if preloads is None else tracer + b":" + preloads
    environment[b"MEMWHY_TABLES"] = os.fsencode(tables)
    return environment
