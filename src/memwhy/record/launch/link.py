"""The supervisor's side of its recorder: starting or joining it, talking to it, and the report."""

import os
import select

from memwhy.record.launch import spawn
from memwhy.record.launch.rendezvous import Seat

READ_BYTES = 4096
EVENTS_FD, LISTENER_FD = 3, 4
# What the recorder says. OTHERS means that it goes on for other supervisors.
WARNING, OTHERS, WRITTEN = "warning", "others", "written"


def say(message: str) -> None:
    """Never waits: if nobody reads the job's stderr, signals must still be passed on."""
    try:
        if select.select([], [2], [], 0)[1]:
            os.write(2, f"memwhy: {message}\n".encode(errors="replace"))
    except OSError:
        pass


class Link:
    def __init__(self, seat: Seat) -> None:
        self.recorder: int | None = None  # its pid, while it is this supervisor's child
        self.answer: str | None = None  # empty if it ended without one
        self.fallback_reporter: int | None = None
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
                self.recorder = spawn.start_helper(
                    "memwhy.record.service.job_recorder", descriptors=given
                )
            finally:
                for number in given.keys() - {EVENTS_FD}:
                    os.close(given[number])

    def start_fallback_reporter(self, command: list[str]) -> None:
        """When one rank dies, a launcher kills the rest outright. This shell then reports."""
        reading, self._fallback_reporter_leash = os.pipe()
        shell = ["/bin/sh", "-c", 'read word || exec "$@"', "memwhy-reporter", *command]
        self.fallback_reporter = spawn.start_apart(shell, {0: reading, 1: 2, 2: 2})
        os.close(reading)
        self.tell(f"helper {self.fallback_reporter}")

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

    def listen(self) -> None:
        try:
            data = b"" if self._line is None else os.read(self._line, READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._heard = (self._heard + data).split(b"\n")
        for word, _, rest in (line.decode().partition(" ") for line in lines):
            if word == WARNING:
                say(rest)
            else:
                self.answer = word
        if not data and self.answer is None:
            self.answer = ""
