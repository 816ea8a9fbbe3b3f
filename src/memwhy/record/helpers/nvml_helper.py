"""Asks NVML from a process of its own, so a driver that hangs or crashes costs nothing else."""

import os
import select
import signal
import time

import msgspec

from memwhy.probes.gpus.gpu import Reading
from memwhy.record.launch import sacrifice, spawn

PR_SET_PDEATHSIG = 1
# Readings grow rarer as the run ages, and take at most this share of a core.
FIRST_S, STEADY_S, READINGS_PER_AGE, CORE_SHARE = 0.1, 1.0, 60, 0.005
RAREST_S = 3
# A driver that is not kept loaded can take several seconds for each GPU to start.
START_S, STALL_S = 30, 8
MOST_STARTS = 3
READ_BYTES = 1 << 20


class NvmlHelper:
    def __init__(self) -> None:
        self.has_failed = False
        self._starts_left = MOST_STARTS
        self._pid = self._fd = -1
        self._heard = b""
        self._deadline = self._heard_s = time.monotonic()
        self._start()

    def _start(self) -> None:
        self._starts_left -= 1
        try:
            self._fd, writing = os.pipe()
            self._pid = spawn.start_helper(__name__, descriptors={1: writing})
            os.close(writing)
        except OSError:
            self.has_failed = True
        self._heard, self._deadline = b"", time.monotonic() + START_S

    def close(self) -> None:
        """A process that hangs in a driver may not die, so it is not waited for."""
        if self._pid > 0:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, os.WNOHANG)
            os.close(self._fd)
        self._pid = -1

    @property
    def is_overdue(self) -> bool:
        return self._pid > 0 and time.monotonic() - self._heard_s > RAREST_S + STEADY_S

    def readings(self, wait_s: float = 0) -> list[Reading]:
        if self._pid < 0:
            return []
        is_ready = bool(select.select([self._fd], [], [], wait_s)[0])
        data = os.read(self._fd, READ_BYTES) if is_ready else b""
        if not data and (is_ready or time.monotonic() > self._deadline):
            self.has_failed = True
            self.close()
            if self._starts_left:
                self._start()
            return []
        *lines, self._heard = (self._heard + data).split(b"\n")
        found = [msgspec.json.decode(line, type=Reading) for line in lines]
        if found:
            self._heard_s, self._deadline = time.monotonic(), time.monotonic() + STALL_S
            self.has_failed |= any(reading.has_failed for reading in found)
            if not found[-1].devices:
                self.close()
        return found


def main() -> None:
    import ctypes
    import resource

    from memwhy.probes.gpus import nvml

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sacrifice.volunteer()
    count, started = nvml.start(), time.monotonic()
    with open(1, "wb") as pipe:
        while True:
            before_s = time.process_time()
            reading = nvml.read(count or 0)
            reading.has_failed |= count is None
            pipe.write(msgspec.json.encode(reading) + b"\n")
            pipe.flush()
            usual_s = min(STEADY_S, max(FIRST_S, (time.monotonic() - started) / READINGS_PER_AGE))
            # Start-up decides who gets a GPU, so it is followed closely whatever that costs.
            thrifty_s = (time.process_time() - before_s) / CORE_SHARE * (usual_s == STEADY_S)
            time.sleep(min(RAREST_S, max(usual_s, thrifty_s)))
