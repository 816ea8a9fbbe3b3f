"""What a status from wait() means. The supervisor and the report share it, so it imports nothing.

The numbers are Linux's, wherever a recording is read.
"""

SIGKILL, SIGTERM = 9, 15
# --for sends SIGTERM, and this much later SIGKILL.
KILL_AFTER_S = 30
# A shell, and some runtimes, exit with this plus the number of the signal that ended it.
RELAYED = 128
# SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS: a process brings these on itself.
CRASHES = (4, 5, 6, 7, 8, 11, 31)
# These pass SIGTERM on to their ranks, and then exit with 1 (Open MPI, torchrun), with 15 or with
# 255 (MPICH). No other status is theirs to give.
_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun", "srun", "torchrun", "torch.distributed.")
_LAUNCHERS_CODES = (1, SIGTERM, 255)


def signal_of(status: int) -> int | None:
    return status & 0x7F or None


def exit_code_of(status: int) -> int | None:
    return None if signal_of(status) else status >> 8 & 0xFF


def is_excused(status: int, command: "list[str] | tuple[str, ...]", was_killed: bool) -> bool:
    """Whether a job that --for has stopped ended of that alone, and not of a fault of its own."""
    sent = (SIGTERM, SIGKILL) if was_killed else (SIGTERM,)
    codes = [0, *(RELAYED + number for number in sent)]
    if any(word.rpartition("/")[2].startswith(_LAUNCHERS) for word in command):
        codes += _LAUNCHERS_CODES
    return signal_of(status) in sent or exit_code_of(status) in codes
