"""Runs a diagnostic command in a JVM, by the attach protocol that `jcmd` speaks.

That needs no JDK beside the job, and starts no second JVM in its cgroup.
"""

import os
import re
import signal
import socket
import time
from contextlib import suppress
from typing import NamedTuple

from memwhy.probes import proc

LISTENER_WAIT_S, POLL_S, ANSWER_WAIT_S = 10, 0.05, 280


class Refused(Exception):
    """The JVM cannot be attached to. The text completes "The JVM could not be asked, as ..."."""


class AttachClient(NamedTuple):
    """A client for one JVM's attach socket."""

    pid: int
    own_pid: int  # in its own pid namespace

    @property
    def root(self) -> str:
        return f"/proc/{self.pid}/root"

    @property
    def _socket(self) -> str:
        return f"{self.root}/tmp/.java_pid{self.own_pid}"

    def _handles_sigquit(self) -> bool:
        caught = re.search(rb"SigCgt:\t(\w+)", proc.read(f"/proc/{self.pid}/status") or b"")
        return bool(caught and int(caught[1], 16) >> signal.SIGQUIT - 1 & 1)

    def start_listener(self) -> None:
        """Have the JVM open its attach socket, by creating `.attach_pid` and sending SIGQUIT. Raise
        `Refused` if it has no handler for that signal, which would kill it."""
        if os.path.exists(self._socket):
            return
        if not self._handles_sigquit():
            raise Refused("it does not handle SIGQUIT")
        request = f"{self.root}/tmp/.attach_pid{self.own_pid}"
        os.close(os.open(request, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600))
        try:
            owner = os.stat(f"/proc/{self.pid}")
            with suppress(PermissionError):
                os.chown(request, owner.st_uid, owner.st_gid, follow_symlinks=False)
            os.kill(self.pid, signal.SIGQUIT)
            deadline = time.monotonic() + LISTENER_WAIT_S
            while not os.path.exists(self._socket) and time.monotonic() < deadline:
                time.sleep(POLL_S)
        finally:
            os.unlink(request)

    def run(self, command: str) -> str:
        """Run a `jcmd` command and return its output. Raise `Refused` or `OSError` if it fails."""
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(ANSWER_WAIT_S)
            line.connect(self._socket)
            line.sendall(b"\0".join([b"1", b"jcmd", os.fsencode(command), b"", b"", b""]))
            with line.makefile("rb") as answer:
                status, text = answer.readline().strip(), proc.text(answer.read())
        if status != b"0":
            raise Refused(f"it refused `{command.split()[0]}`")
        return text
