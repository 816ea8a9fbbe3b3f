"""Starts the job as a shell would, and starts memwhy's own helpers so that they stay out of its
way."""

import errno
import os
import signal
import sys
from collections.abc import Callable

from memwhy.errors import CANNOT_RECORD, NOT_EXECUTABLE, NOT_FOUND, MemwhyError
from memwhy.record.launch.environment import restore_inherited_state
from memwhy.record.launch.signal_filter import is_signal_filter

PR_SET_CHILD_SUBREAPER = 36
# The code that starts a helper. The job's `sitecustomize` is skipped, but .pth hooks still run, as
# an editable install needs its own. OpenBLAS gets one thread, as each would reserve address space.
_HELPER = (
    "import site, sys; sys.modules['sitecustomize'] = None; site.main(); sys.path[:] = {path!r}; "
    "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'; from {module} import main; main()"
)


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(256)


def _exec(command: list[str], environment: dict[bytes, bytes]) -> int:
    """Like execvp, but with this environment's PATH. Return the errno if every try fails."""
    search = os.fsdecode(environment.get(b"PATH", os.defpath.encode())).split(":")
    name = command[0]
    paths = [name] if "/" in name else [os.path.join(folder, name) for folder in search if name]
    cause = errno.ENOENT
    # bash names each command that it starts in `_`.
    is_named = os.path.basename(environment.get(b"_", b"")) == b"memwhy"
    for path in paths:
        environment |= {b"_": os.fsencode(path)} if is_named else {}
        try:
            os.execve(path, command, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_script(path):
                os.execve("/bin/sh", ["sh", path, *command[1:]], environment)
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and (
                "/" in name or os.path.isfile(path)
            ):
                cause = error.errno or cause
    return cause


def _exec_error(name: str, cause: int) -> MemwhyError:
    """Return the error for a command that could not be run. `cause` is the errno."""
    if cause == errno.ENOENT and "/" in name and os.path.exists(name):
        return MemwhyError(
            f"cannot run {name!r}: its interpreter is missing. Check its #! line, and that it "
            "has Unix line endings.",
            NOT_FOUND,
        )
    if cause == errno.ENOENT:
        hint = f"Write ./{name}" if os.path.isfile(name) else "Check its spelling and your PATH"
        return MemwhyError(f"cannot run {name!r}: command not found. {hint}.", NOT_FOUND)
    hint = "Check that it is a program for this machine"
    if cause == errno.EACCES and not os.path.isdir(name):
        hint = "Make it executable with `chmod +x`, or put its interpreter before it"
    return MemwhyError(f"cannot run {name!r}: {os.strerror(cause)}. {hint}.", NOT_EXECUTABLE)


def start_job(
    command: list[str],
    environment: dict[bytes, bytes],
    blocked: set[int],
    before_exec: Callable[[], None] | None,
) -> int:
    """Start the command and return its pid, or raise MemwhyError if it cannot be run. The job
    inherits this process's descriptors and process group, and gets `blocked` as its signal mask."""
    ignored_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
    try:
        failure, failure_report = os.pipe()
        pid = os.fork()
    except OSError as error:
        raise MemwhyError(
            f"cannot start a process: {error.strerror}. Check `ulimit -a`.", CANNOT_RECORD
        ) from None
    if pid == 0:
        try:
            if before_exec:
                before_exec()
            restore_inherited_state(environment)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            if ignored_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            os.write(failure_report, bytes([_exec(command, environment)]))
        finally:
            os._exit(NOT_EXECUTABLE)
    os.close(failure_report)
    cause = os.read(failure, 1)
    os.close(failure)
    if cause:
        os.waitpid(pid, 0)
        raise _exec_error(command[0], cause[0])
    return pid


def adopt_orphans() -> None:
    """Become a subreaper: an orphaned descendant is then re-parented here, and not to init."""
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reserve_closed_streams() -> None:
    """Open /dev/null in place of closed standard streams, or a file of memwhy's would become
    stderr. They close on exec, so the job still finds them closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def is_descendant(pid: int) -> bool:
    """Whether a process descends from this one."""
    from memwhy.probes.proc import read_stat

    while pid and (stat := read_stat(pid)):
        if (pid := stat.parent_pid) == os.getpid():
            return True
    return False


def release_inherited_descriptors() -> None:
    """Close the supervisor's copies of the job's descriptors, except stderr. If the job closes a
    pipe, the other end must see that."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if fd < 2 and os.get_inheritable(fd):
                os.dup2(null, fd)
            elif fd > 2 and os.get_inheritable(fd):
                os.close(fd)
        except OSError:
            pass  # the listing's own descriptor
    os.close(null)


def helper_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs `main` of one of memwhy's modules in an isolated Python."""
    return [sys.executable, "-IS", "-c", _HELPER.format(path=sys.path, module=module), *arguments]


def is_helper(pid: int, supervisor_pid: int) -> bool:
    """Whether a child of the supervisor is one of its helpers. The recorder may find a new one
    before the supervisor has announced it."""
    from memwhy.probes.proc import read

    words = read(f"/proc/{pid}/cmdline") or b""
    is_fork = bool(words) and words == read(f"/proc/{supervisor_pid}/cmdline")
    return is_fork or _HELPER.partition("{")[0].encode() in words or is_signal_filter(pid)


def start_helper(module: str, *arguments: str, descriptors: dict[int, int]) -> int:
    """Run `main` of one of memwhy's modules in a new process, and return its pid. See
    `start_detached`."""
    return start_detached(helper_command(module, *arguments), descriptors)


def start_detached(command: list[str], descriptors: dict[int, int]) -> int:
    """Start a helper in a new session and without LD_PRELOAD, and return its pid.

    `descriptors` maps the helper's numbers to ours. Its other standard streams are /dev/null.
    """
    import fcntl

    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    # posix_spawn cannot start a session in a Python that was built for an old glibc, as conda's is.
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        sources = dict.fromkeys(range(3), os.open(os.devnull, os.O_RDWR)) | descriptors
        # Copies above the targets, so that no dup2 overwrites the source of a later one.
        above = max(sources) + 1
        copies = {to: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above) for to, fd in sources.items()}
        for target, copy in copies.items():
            os.dup2(copy, target)
        os.execve(command[0], command, environment)
    finally:
        os._exit(1)
