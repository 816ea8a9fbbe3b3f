"""Decodes a status from wait(). The supervisor shares this with the report, so it has no imports.

The signal numbers are Linux's, wherever a recording is read.
"""

SIGKILL, SIGTERM = 9, 15
# --for sends SIGTERM, and this much later SIGKILL.
KILL_AFTER_S = 30
# A shell, and some runtimes, exit with this plus the number of the fatal signal.
RELAYED = 128
# SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS: a process brings these on itself.
CRASHES = (4, 5, 6, 7, 8, 11, 31)
# These pass SIGTERM on to their ranks, and then exit with 1 (Open MPI, torchrun), 15 or 255
# (MPICH). Any other status comes from the job itself.
_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun", "srun", "torchrun", "torch.distributed.")
_LAUNCHER_EXIT_CODES = (1, SIGTERM, 255)


def signal_of(status: int) -> int | None:
    """Return the signal that killed the process, or None if it exited."""
    return status & 0x7F or None


def exit_code_of(status: int) -> int | None:
    """Return the process's exit code, or None if a signal killed it."""
    return None if signal_of(status) else status >> 8 & 0xFF


def is_excused(status: int, command: "list[str] | tuple[str, ...]", was_killed: bool) -> bool:
    """Whether --for explains this status, so that the job did not fail by itself.

    `was_killed` says that SIGKILL had to follow the SIGTERM.
    """
    sent = (SIGTERM, SIGKILL) if was_killed else (SIGTERM,)
    codes = [0, *(RELAYED + number for number in sent)]
    if any(word.rpartition("/")[2].startswith(_LAUNCHERS) for word in command):
        codes += _LAUNCHER_EXIT_CODES
    return signal_of(status) in sent or exit_code_of(status) in codes
