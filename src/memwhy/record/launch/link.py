"""The supervisor's end of its connection to the recorder.

Messages are lines of text on a Unix socket. `service/supervisors.py` is the other end.
"""

import os
import select
from collections.abc import Callable

from memwhy.record.launch import spawn
from memwhy.record.launch.rendezvous import RecorderAccess

RECORDER = "memwhy.record.service.job_recorder"
READ_BYTES = 4096
EVENTS_FD, LISTENER_FD = 3, 4
# The recorder's final answer. OTHERS means that it goes on for other supervisors.
OTHERS, WRITTEN = "others", "written"
# The recorder's earlier messages. After CLOSED it has only native symbols left to write.
WARNING, MOVED, CLOSED = "warning", "moved", "closed"
VERDICT_WANTED, OPEN_MEMORY = "verdict-wanted", "open-memory"


def say(message: str) -> None:
    """Print a line to stderr, or drop it if that would block: signals must still be passed on when
    nobody reads the job's stderr."""
    try:
        if select.select([], [2], [], 0)[1]:
            os.write(2, f"memwhy: {message}\n".encode(errors="replace"))
    except OSError:
        pass


class Link:
    """Starts or joins the recorder, and exchanges messages with it without ever blocking."""

    def __init__(self, access: RecorderAccess) -> None:
        self.helpers: set[int] = set()  # the supervisor's children that are not the job's
        self.answer: str | None = None  # the final answer; empty if the recorder ended without one
        self.is_closed = False
        self.final_run: str | None = None  # the run's folder, if it has been moved
        self.on_moved: Callable[[str], None] = lambda folder: None
        self.on_verdict_wanted: Callable[[], None] = lambda: None
        self._access = access
        self._socket_fd = access.line
        self._unread = b""
        self._fallback_reporter_pipe: int | None = None

    def start(self, settings: dict[str, object], job: int) -> None:
        """Send the settings and the job's pid, and start the recorder if this supervisor leads."""
        import json
        import socket

        access = self._access
        descriptors = {EVENTS_FD: access.events, LISTENER_FD: access.listener}
        if self._socket_fd is None:
            self._socket_fd, descriptors[0] = (end.detach() for end in socket.socketpair())
            os.set_blocking(self._socket_fd, False)
        self.send(json.dumps(settings))
        self.send(f"job {job} {os.getpid()}")
        if access.leads:
            given = {number: fd for number, fd in descriptors.items() if fd is not None}
            try:
                self.add_helper(spawn.start_helper(RECORDER, descriptors=given))
            finally:
                for number in given.keys() - {EVENTS_FD}:
                    os.close(given[number])

    def add_helper(self, pid: int) -> None:
        """Tell the recorder that a child of the supervisor is not part of the job."""
        self.helpers.add(pid)
        self.send(f"helper {pid}")

    def start_fallback_reporter(self, command: list[str]) -> None:
        """Start an idle shell that runs `command` if this process dies without dismissing it. When
        one rank dies, a launcher kills the rest outright, and the shell then prints the report."""
        reading, self._fallback_reporter_pipe = os.pipe()
        shell = ["/bin/sh", "-c", 'read word || exec "$@"', "memwhy-reporter", *command]
        self.add_helper(spawn.start_detached(shell, {0: reading, 1: 2, 2: 2}))
        os.close(reading)

    def dismiss_fallback_reporter(self) -> None:
        try:
            if self._fallback_reporter_pipe is not None:
                os.write(self._fallback_reporter_pipe, b"\n")
        except OSError:
            pass

    def send(self, message: str) -> None:
        """Send a line to the recorder."""
        try:
            if self._socket_fd is not None:
                os.write(self._socket_fd, f"{message}\n".encode())
        except OSError:
            pass  # the recorder has died or stalled; the job goes on

    def _open_memory(self, pid: int) -> None:
        """Send the recorder a descriptor of a job process's memory. Under Yama only an ancestor may
        open it, and the recorder is none."""
        import socket

        descriptors = []
        try:
            if spawn.is_descendant(pid):
                descriptors.append(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        except OSError:
            pass
        try:
            with socket.socket(fileno=os.dup(self._socket_fd or 0)) as line:
                socket.send_fds(line, [f"{OPEN_MEMORY} {pid}\n".encode()], descriptors)
        except OSError:
            pass
        for fd in descriptors:
            os.close(fd)

    def listen(self) -> None:
        """Handle the lines that the recorder has sent."""
        try:
            data = b"" if self._socket_fd is None else os.read(self._socket_fd, READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        for word, _, rest in (os.fsdecode(line).partition(" ") for line in lines):
            if word == WARNING:
                say(rest)
            elif word == MOVED:
                folder = os.fsdecode(bytes.fromhex(rest))
                self.final_run = None if folder == self._access.folder else os.path.dirname(folder)
                self.on_moved(folder)
            elif word == VERDICT_WANTED:
                self.on_verdict_wanted()
            elif word == OPEN_MEMORY:
                self._open_memory(int(rest))
            elif word == CLOSED:
                self.is_closed = True
            else:
                self.answer = word
        if not data and self.answer is None:
            self.answer = ""
