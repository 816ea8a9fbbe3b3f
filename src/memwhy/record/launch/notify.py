"""Relays the job's `sd_notify` messages, since systemd heeds only the process that it started."""

import fcntl
import os
import signal
import socket
import struct
from array import array

from memwhy.probes import proc
from memwhy.record.launch.spawn import is_descendant

VARIABLE = b"NOTIFY_SOCKET"
# systemd's own limits on one message.
MAX_MESSAGE_BYTES, MAX_DESCRIPTORS = 4096, 768
MAX_MESSAGES_AT_ONCE = 64
SEND_WAIT_S = 1
_CREDENTIALS = struct.Struct("iII")


class Relay:
    def __init__(self, manager: bytes) -> None:
        self._manager = b"\0" + manager[1:] if manager.startswith(b"@") else manager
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

    def _send(self, text: bytes, descriptors: "array[int]") -> None:
        # The supervisor has to stay the main process, or systemd would lose the job's status.
        lines = [line for line in text.split(b"\n") if not line.startswith(b"MAINPID")]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if descriptors else []
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outbox:
                outbox.settimeout(SEND_WAIT_S)
                outbox.connect(self._manager)
                outbox.sendmsg([b"\n".join(lines)], rights)
        except OSError:
            pass

    def pass_on(self) -> None:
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
            # A sender that has already gone can be told only by its user.
            if is_descendant(pid) or (uid == os.getuid() and not proc.read_stat(pid)):
                self._send(text, descriptors)
            for fd in descriptors:
                os.close(fd)
        os.kill(os.getpid(), signal.SIGCHLD)  # the rest follow, after any signal for the job


def relay_for(environment: dict[bytes, bytes]) -> Relay | None:
    """Points the job at the relay. Where there can be none, the job speaks for itself."""
    if environment[VARIABLE][:1] not in (b"/", b"@"):
        return None
    try:
        relay = Relay(environment[VARIABLE])
    except OSError:
        return None
    environment[VARIABLE] = relay.address
    return relay
