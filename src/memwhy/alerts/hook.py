"""Runs the user's --on-problem and --on-resolved commands. Whatever they do, the verdicts go on."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

# A command is killed after this long, which is enough to write a large checkpoint.
LIMIT_S = 600
MOST_AT_ONCE = 8  # beyond this many, the oldest is killed
SHOWN_BYTES = 1 << 16  # of each command's output


@dataclass
class _Call:
    """A command that is running."""

    option: str
    output: int  # the reading end of its stdout and stderr
    deadline: float
    shown_bytes: int = 0
    unshown: bytes = b""


class Hooks:
    """Runs commands in the background. Their output is relayed through `say`, so that one that
    hangs cannot hold the job's stderr open."""

    def __init__(self, environment: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._environment = environment
        self._say = say
        self._calls: dict[int, _Call] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def call(self, option: str, command: str, report: bytes, variables: dict[str, str]) -> None:
        """Start a shell command, with the report on its stdin and `variables` in its environment.
        `option` names it in messages."""
        if len(self._calls) >= MOST_AT_ONCE:
            next(iter(self._calls.values())).deadline = 0
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        try:
            # A file and not a pipe, since the command need not read it.
            with open(os.memfd_create("report"), "w+b") as given:
                given.write(report)
                given.seek(0)
                streams = enumerate((given.fileno(), writing, writing))
                pid = os.posix_spawn(
                    "/bin/sh",
                    ["sh", "-c", command],
                    {**self._environment, **variables},
                    file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in streams],
                    setpgroup=0,
                    setsigmask=(),
                    setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                )
            self._calls[pid] = _Call(option, reading, time.monotonic() + LIMIT_S)
        except OSError as error:
            os.close(reading)
            self._say(f"cannot run the {option} command: {error.strerror}.")
        os.close(writing)

    def hurry(self, limit_s: float) -> None:
        """Give the running commands at most this much longer."""
        for call in self._calls.values():
            call.deadline = min(call.deadline, time.monotonic() + limit_s)

    def _relay(self, call: _Call, is_last: bool = False) -> None:
        """Show the command's complete lines of output, and with `is_last` the rest too."""
        with suppress(BlockingIOError):
            call.unshown += os.read(call.output, SHOWN_BYTES)[: SHOWN_BYTES - call.shown_bytes]
        if is_last:
            call.unshown += b"\n"
        *lines, call.unshown = call.unshown.split(b"\n")
        for line in filter(None, lines):
            if call.shown_bytes < SHOWN_BYTES:
                self._say(f"{call.option}: {line.decode(errors='replace')}")
            call.shown_bytes = min(SHOWN_BYTES, call.shown_bytes + len(line) + len(call.option))
        call.unshown = call.unshown[:SHOWN_BYTES]

    def tend(self) -> None:
        """Show the commands' output, kill those that are overdue, and reap those that have
        exited."""
        for pid, call in self._calls.items():
            self._relay(call)
            if time.monotonic() > call.deadline:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # their orphans too
                if ended[0] in self._calls:
                    self._end(self._calls.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))

    def _end(self, call: _Call, code: int) -> None:
        self._relay(call, is_last=True)
        os.close(call.output)
        if code == -signal.SIGKILL and time.monotonic() > call.deadline:
            self._say(f"the {call.option} command took too long, and was killed.")
        elif code:
            self._say(f"the {call.option} command failed with status {code}.")
