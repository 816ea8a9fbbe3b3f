"""Relays the job's `sd_notify` messages, since systemd heeds only the process that it started.

What the job's main process says is sent by the supervisor, which is the service's main process.
What its other processes say is sent by a helper, so that systemd's `NotifyAccess=` still decides.
"""

import fcntl
import os
import re
import signal
import socket
import struct
from array import array
from collections.abc import Callable, Sequence

from memwhy.probes import proc
from memwhy.record.launch.spawn import is_descendant

VARIABLE = b"NOTIFY_SOCKET"
# systemd's own limits on one message.
MAX_MESSAGE_BYTES, MAX_DESCRIPTORS = 4096, 768
MAX_MESSAGES_AT_ONCE = 64
SEND_WAIT_S = 1
_CREDENTIALS = struct.Struct("iII")


def _send_on(connection: socket.socket, text: bytes, descriptors: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
    connection.sendmsg([text], rights if descriptors else [])


class Relay:
    """Receives the job's messages at `address`, and forwards them to the socket `manager`."""

    def __init__(self, manager: bytes) -> None:
        self._manager = b"\0" + manager[1:] if manager.startswith(b"@") else manager
        self._main_pid = 0
        self._on_helper: Callable[[int], None] = lambda pid: None
        self._on_ready: Callable[[], None] | None = None
        self._to_helper: socket.socket | None = None
        # An abstract address stays within reach of a job that changes its user or its root.
        name = f"memwhy-notify-{os.urandom(12).hex()}".encode()
        self.address = b"@" + name
        self._inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._inbox.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._inbox.bind(b"\0" + name)
        # The supervisor waits for signals alone, so a message announces itself as one.
        fcntl.fcntl(self._inbox, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._inbox, fcntl.F_SETSIG, signal.SIGCHLD)
        fcntl.fcntl(self._inbox, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def start(
        self, job_pid: int, on_helper: Callable[[int], None], on_ready: Callable[[], None]
    ) -> None:
        """Begin relaying for this job. `on_helper` is given the helper's pid, if one is ever
        needed. `on_ready` is called at the first `READY=1` only: a later one follows a reload."""
        self._main_pid, self._on_helper, self._on_ready = job_pid, on_helper, on_ready

    def _send(self, text: bytes, descriptors: Sequence[int]) -> None:
        """Send a message to the service manager, as from this process."""
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outbox:
                outbox.settimeout(SEND_WAIT_S)
                outbox.connect(self._manager)
                _send_on(outbox, text, descriptors)
        except OSError:
            pass

    def _serve_as_helper(self, connection: socket.socket) -> None:
        """Forward messages until the supervisor has gone. The helper has to stay, since systemd
        cannot tell which unit a sender belongs to once it has exited."""
        os.closerange(0, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        while (message := socket.recv_fds(connection, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS))[0]:
            self._send(*message[:2])
            for fd in message[1]:
                os.close(fd)

    def _send_through_helper(self, text: bytes, descriptors: Sequence[int]) -> None:
        """Send a message as from a process that is not the main one, forking the helper if need
        be."""
        try:
            if self._to_helper is None:
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    if not (pid := os.fork()):
                        try:
                            self._serve_as_helper(theirs)
                        finally:
                            os._exit(0)
                ours.settimeout(SEND_WAIT_S)
                self._to_helper = ours
                self._on_helper(pid)
            _send_on(self._to_helper, text, descriptors)
        except OSError:
            pass

    def _relay(self, pid: int, text: bytes, descriptors: Sequence[int]) -> None:
        """Forward one message from the job's process `pid`."""
        if self._on_ready and b"READY=1" in text.split(b"\n"):
            self._on_ready()
            self._on_ready = None
        # The supervisor has to stay the main process, or systemd would lose the job's status.
        rest = b"\n".join(line for line in text.split(b"\n") if not line.startswith(b"MAINPID"))
        if pid != self._main_pid:
            self._send_through_helper(rest or b"\n", descriptors)
            return
        self._send(rest, descriptors)
        if successor := re.search(rb"^MAINPID=(\d+)$", text, re.MULTILINE):
            self._main_pid = int(successor[1])

    def pass_on(self) -> None:
        """Forward the messages that are waiting, without blocking. Those from outside the job are
        dropped."""
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
        for _ in range(MAX_MESSAGES_AT_ONCE):
            try:
                text, extras, _, _ = self._inbox.recvmsg(
                    MAX_MESSAGE_BYTES, room, socket.MSG_CMSG_CLOEXEC
                )
            except OSError:
                return
            parts = {kind: data for _, kind, data in extras}
            pid, uid, _ = _CREDENTIALS.unpack(parts[socket.SCM_CREDENTIALS])
            descriptors = array("i", parts.get(socket.SCM_RIGHTS, b""))
            # A sender that has already exited can be recognised only by its user.
            if is_descendant(pid) or (uid == os.getuid() and not proc.read_stat(pid)):
                self._relay(pid, text, descriptors)
            for fd in descriptors:
                os.close(fd)
        os.kill(os.getpid(), signal.SIGCHLD)  # the rest follow, after any signal for the job


def relay_for(environment: dict[bytes, bytes]) -> Relay | None:
    """Create a relay, and point the job's NOTIFY_SOCKET at it. If that cannot be done, return None
    and leave the job to talk to systemd directly."""
    if environment[VARIABLE][:1] not in (b"/", b"@"):
        return None
    try:
        relay = Relay(environment[VARIABLE])
    except OSError:
        return None
    environment[VARIABLE] = relay.address
    return relay
