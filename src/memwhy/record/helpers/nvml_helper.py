"""Reads NVIDIA's GPUs through NVML in a helper process, so that a driver that hangs or crashes
cannot take the recorder with it. The helper writes one line of JSON for each reading."""

import os
import select
import signal
import time

import msgspec

from memwhy.probes.gpus.gpu import GpuPoll
from memwhy.record.launch import oom_score, spawn

PR_SET_PDEATHSIG = 1
# Readings grow rarer as the run ages, and take at most this share of a core.
FIRST_S, STEADY_S, READINGS_PER_AGE, CORE_SHARE = 0.1, 1.0, 60, 0.005
RAREST_S = 3
# The helper is restarted if its first reading, or any later one, takes this long. A driver that is
# not kept loaded can take several seconds for each GPU to start.
START_S, STALL_S = 30, 8
MOST_STARTS = 3
READ_BYTES = 1 << 20


class NvmlHelper:
    """The recorder's side. `has_failed` says that some readings are missing."""

    def __init__(self) -> None:
        self.has_failed = False
        self._starts_left = MOST_STARTS
        self._pid = self._fd = -1
        self._unread = b""
        self._deadline = self._last_reading_s = time.monotonic()
        self._start()

    def _start(self) -> None:
        self._starts_left -= 1
        try:
            self._fd, writing = os.pipe()
            self._pid = spawn.start_helper(__name__, descriptors={1: writing})
            os.close(writing)
        except OSError:
            self.has_failed = True
        self._unread, self._deadline = b"", time.monotonic() + START_S

    def close(self) -> None:
        """Kill the helper. It is not waited for, as a process that hangs in a driver may not
        die."""
        if self._pid > 0:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, os.WNOHANG)
            os.close(self._fd)
        self._pid = -1

    @property
    def is_overdue(self) -> bool:
        """Whether the helper has been silent for longer than it ever sleeps."""
        return self._pid > 0 and time.monotonic() - self._last_reading_s > RAREST_S + STEADY_S

    def readings(self, wait_s: float = 0) -> list[GpuPoll]:
        """Return the new readings, waiting at most `wait_s` for one. A helper that has died or
        stalled is restarted, and one that finds no GPU is stopped."""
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
        *lines, self._unread = (self._unread + data).split(b"\n")
        found = [msgspec.json.decode(line, type=GpuPoll) for line in lines]
        if found:
            self._last_reading_s, self._deadline = time.monotonic(), time.monotonic() + STALL_S
            self.has_failed |= any(reading.has_failed for reading in found)
            if not found[-1].devices:
                self.close()
        return found


def main() -> None:
    """Write readings to stdout until killed."""
    import ctypes
    import resource

    from memwhy.probes.gpus import nvml

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    oom_score.prefer_as_victim()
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
            cost_s = time.process_time() - before_s
            budgeted_s = cost_s / CORE_SHARE if usual_s == STEADY_S else 0
            time.sleep(min(RAREST_S, max(usual_s, budgeted_s)))
