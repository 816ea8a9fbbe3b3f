"""The supervisor's side of its recorder: starting or joining it, talking to it, and the report."""

import os
import select
from collections.abc import Callable

from memwhy.record.launch import spawn
from memwhy.record.launch.rendezvous import Seat

RECORDER = "memwhy.record.service.job_recorder"
READ_BYTES = 4096
EVENTS_FD, LISTENER_FD = 3, 4
# The recorder's last word. OTHERS means that it goes on for other supervisors.
OTHERS, WRITTEN = "others", "written"
# What it may say before. After CLOSED it has only the names of native code left to write.
WARNING, MOVED, NEWS, OPEN_MEMORY, CLOSED = "warning", "moved", "news", "open-memory", "closed"


def say(message: str) -> None:
    """Never waits: if nobody reads the job's stderr, signals must still be passed on."""
    try:
        if select.select([], [2], [], 0)[1]:
            os.write(2, f"memwhy: {message}\n".encode(errors="replace"))
    except OSError:
        pass


class Link:
    def __init__(self, seat: Seat) -> None:
        self.helpers: set[int] = set()  # the supervisor's children that are not the job's
        self.answer: str | None = None  # empty if the recorder ended without one
        self.is_closed = False
        self.final_run: str | None = None  # where the run is, while it is not where it began
        self.when_moved: Callable[[str], None] = lambda folder: None
        self.when_news: Callable[[], None] = lambda: None
        self._seat = seat
        self._line = seat.line
        self._heard = b""
        self._fallback_reporter_leash: int | None = None

    def start(self, settings: dict[str, object], job: int) -> None:
        import json
        import socket

        seat = self._seat
        descriptors = {EVENTS_FD: seat.events, LISTENER_FD: seat.listener}
        if self._line is None:
            self._line, descriptors[0] = (end.detach() for end in socket.socketpair())
            os.set_blocking(self._line, False)
        self.tell(json.dumps(settings))
        self.tell(f"job {job} {os.getpid()}")
        if seat.leads:
            given = {number: fd for number, fd in descriptors.items() if fd is not None}
            try:
                self.add_helper(spawn.start_helper(RECORDER, descriptors=given))
            finally:
                for number in given.keys() - {EVENTS_FD}:
                    os.close(given[number])

    def add_helper(self, pid: int) -> None:
        self.helpers.add(pid)
        self.tell(f"helper {pid}")

    def start_fallback_reporter(self, command: list[str]) -> None:
        """When one rank dies, a launcher kills the rest outright. This shell then reports."""
        reading, self._fallback_reporter_leash = os.pipe()
        shell = ["/bin/sh", "-c", 'read word || exec "$@"', "memwhy-reporter", *command]
        self.add_helper(spawn.start_apart(shell, {0: reading, 1: 2, 2: 2}))
        os.close(reading)

    def dismiss_fallback_reporter(self) -> None:
        try:
            if self._fallback_reporter_leash is not None:
                os.write(self._fallback_reporter_leash, b"\n")
        except OSError:
            pass

    def tell(self, message: str) -> None:
        try:
            if self._line is not None:
                os.write(self._line, f"{message}\n".encode())
        except OSError:
            pass  # the recorder has died or stalled; the job goes on

    def _open_memory(self, pid: int) -> None:
        """Under Yama only an ancestor may open a process's memory, and the recorder is none."""
        import socket

        descriptors = []
        try:
            if spawn.is_descendant(pid):
                descriptors.append(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        except OSError:
            pass
        try:
            with socket.socket(fileno=os.dup(self._line or 0)) as line:
                socket.send_fds(line, [f"{OPEN_MEMORY} {pid}\n".encode()], descriptors)
        except OSError:
            pass
        for fd in descriptors:
            os.close(fd)

    def listen(self) -> None:
        try:
            data = b"" if self._line is None else os.read(self._line, READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._heard = (self._heard + data).split(b"\n")
        for word, _, rest in (os.fsdecode(line).partition(" ") for line in lines):
            if word == WARNING:
                say(rest)
            elif word == MOVED:
                folder = os.fsdecode(bytes.fromhex(rest))
                self.final_run = None if folder == self._seat.folder else os.path.dirname(folder)
                self.when_moved(folder)
            elif word == NEWS:
                self.when_news()
            elif word == OPEN_MEMORY:
                self._open_memory(int(rest))
            elif word == CLOSED:
                self.is_closed = True
            else:
                self.answer = word
        if not data and self.answer is None:
            self.answer = ""
