"""Starts and talks to the alerts process, `monitor.py`, on behalf of `memwhy run` or `watch`.

This runs before the job starts, so it imports almost nothing.
"""

import os
import select
import socket

from memwhy.errors import BAD_USE, MemwhyError
from memwhy.record.launch import spawn

LISTENER_FD = 3
LAST_VERDICT_WAIT_S = 5


def _address_of(target: str) -> tuple[str, int] | None:
    """Return the host and port in a `--metrics` value, or None if it names a file."""
    host, colon, port = target.rpartition(":")
    if "/" in target or not port.isdecimal():
        return None
    if not colon or not 0 < int(port) < 1 << 16:
        raise MemwhyError(
            f"--metrics {target} is no address. Give HOST:PORT, such as 127.0.0.1:9464, or a file.",
            BAD_USE,
        )
    return host.strip("[]"), int(port)


def _check_file(path: str) -> None:
    """Raise MemwhyError unless the path is writable, and is new or holds an earlier run's
    metrics."""
    try:
        if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
            cause = "its folder is missing, or cannot be written to"
        elif not os.path.exists(path):
            return
        elif not os.path.isfile(path):
            cause = "it is not a plain file"
        else:
            with open(path, "rb") as file:
                if b"# HELP memwhy_".startswith(file.read(len(b"# HELP memwhy_"))):
                    return
            cause = "it holds something else"
    except OSError as error:
        cause = str(error.strerror)
    raise MemwhyError(f"cannot write metrics to {path!r}: {cause}. Give another path.")


class Alerts:
    """The handle on the alerts process. The arguments are the command line's options."""

    def __init__(
        self, on_problem: str | None, on_resolved: str | None, hold_s: float, metrics: str | None
    ) -> None:
        self._hook_options = on_problem or "", on_resolved or "", str(hold_s)
        self._address = _address_of(metrics) if metrics else None
        self._file = os.path.abspath(metrics) if metrics and not self._address else ""
        self._listener: socket.socket | None = None
        self._socket: socket.socket | None = None
        if self._file:
            _check_file(self._file)

    def prepare(self) -> None:
        """Bind the metrics' port. Call this before the job starts, while an error costs nothing."""
        if not self._address:
            return
        family = socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET
        try:
            self._listener = socket.create_server(self._address, family=family)
        except OSError as error:
            host, port = self._address
            cause = str(error.strerror).partition(" (")[0]
            raise MemwhyError(
                f"cannot serve metrics at {host}:{port}: {cause}. Give another address, or a file."
            ) from None

    def start(self, folder: str, job_pid: int) -> int:
        """Start the process on one recorder's folder, and return its pid. Hooks get `job_pid` as
        MEMWHY_PID."""
        self._socket, theirs = socket.socketpair()
        descriptors = {0: theirs.fileno(), 1: 2}
        if self._listener:
            descriptors[LISTENER_FD] = self._listener.fileno()
        serves = "serves" if self._listener else ""
        words = folder, str(job_pid), *self._hook_options, self._file, serves
        try:
            return spawn.start_helper("memwhy.alerts.monitor", *words, descriptors=descriptors)
        finally:
            theirs.close()
            if self._listener:
                self._listener.close()

    def move_to(self, folder: str) -> None:
        """Send the recorder's new folder."""
        try:
            if self._socket:
                self._socket.send(os.fsencode(folder) + b"\0", socket.MSG_DONTWAIT)
        except OSError:
            pass

    def wake(self) -> None:
        """Ask for an early verdict."""
        self.move_to("")

    def finish(self, limit_s: float = LAST_VERDICT_WAIT_S) -> None:
        """Ask for the last verdict, and wait for it for at most `limit_s`."""
        if self._socket:
            self._socket.shutdown(socket.SHUT_WR)
            select.select([self._socket], [], [], limit_s)
