"""The supervisor's hold on the running job: passes signals down to it, reaps its processes, stops
it for `--for`, and works out the exit status."""

import math
import os
import signal
import time
from collections.abc import Callable

from memwhy import lifecycle
from memwhy.record.launch.link import Link, say
from memwhy.record.launch.signal_filter import SignalFilter
from memwhy.record.launch.signal_wait import SignalInfo, wait_for_signal
from memwhy.statuses import CRASHES, KILL_AFTER_S, is_excused, signal_of

SI_KERNEL = 0x80
# After --for's SIGTERM: when the job's other processes get one too.
TERMINATE_ALL_AFTER_S = 10
# The wait for processes that outlive a command which `--for` has stopped.
LEFTOVERS_WAIT_S = 2
# How often the signal filter is cleared of signals that reached it alone.
STRAY_CHECK_S = 2

# The signals that the supervisor blocks and waits for. The terminal stops a background job with the
# other two, and the supervisor has to stop with it.
HANDLED = set(map(int, signal.valid_signals())) - {signal.SIGTTIN, signal.SIGTTOU}


def _own_peak_kib() -> float:
    """Return this process's peak RSS. `ru_maxrss` would include whatever started memwhy."""
    try:
        with open("/proc/self/status", "rb") as status:
            return int(status.read().partition(b"\nVmHWM:")[2].split()[0])
    except (OSError, IndexError):
        return math.inf


def _send(pids: list[int], *numbers: int) -> None:
    for pid in pids:
        try:
            for number in numbers:
                os.kill(pid, number)
        except OSError:
            pass


class SupervisedJob:
    """The command with this pid. With `follows`, the job lasts until its daemons have ended too."""

    def __init__(self, pid: int, link: Link, follows: bool) -> None:
        self.pid = pid
        self.was_terminated = False  # from outside, as by a service manager
        self.wake_callbacks: list[Callable[[], None]] = []  # called at every wake-up
        self._link = link
        self._follows = follows
        self._status: int | None = None  # the command's wait status, once it has ended
        self._orphan_status: int | None = None
        self._was_stopped = self._was_killed = False
        self._stop_signal = self._waker = 0
        self._daemons: set[int] = set()
        self._filter = SignalFilter()

    def register_signal_filter(self) -> None:
        """Tell the recorder that the signal filter is a helper, if it is a new one."""
        if self._filter.pid and self._filter.pid not in self._link.helpers:
            self._link.add_helper(self._filter.pid)

    def _register_waker(self, pid: int) -> None:
        self._waker = pid
        self._link.add_helper(pid)

    def _note_orphan(self, status: int) -> None:
        """Keep an adopted process's status if it crashed or was killed. Behind a shell, or with
        --follow, the server that matters is not the command itself."""
        is_followed = self._follows and self._status is not None
        is_killed = is_followed and signal_of(status) == signal.SIGKILL and not self._was_killed
        if is_killed or ((is_followed or self._was_stopped) and signal_of(status) in CRASHES):
            self._orphan_status = status

    def reap(self) -> dict[int, int]:
        """Wait for every child that has exited, and tell the recorder. Return their statuses by
        pid."""
        ended: dict[int, int] = {}
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                pid = 0
            if not pid:
                return ended
            if os.WIFSTOPPED(status):
                if pid == self.pid:
                    self._stop_signal = os.WSTOPSIG(status)
                continue
            ended[pid] = status
            self._daemons.discard(pid)
            word = "reaped"
            if pid == self.pid and self._status is None:
                self._status, word = status, "ended"
            elif pid not in self._link.helpers:
                self._note_orphan(status)
            self._link.helpers.discard(pid)
            # A child's peak starts from that of the process that forked it.
            is_own = usage.ru_maxrss > _own_peak_kib()
            peak_bytes = usage.ru_maxrss << 10 if is_own else 0
            self._link.send(f"{word} {pid} {status} {time.monotonic()} {peak_bytes}")

    def _signal_targets(self) -> list[int]:
        """Return the pids that a signal for the job goes to: the command, or once that has ended,
        the daemons that it left."""
        if self._status is None:
            return [self.pid]
        from memwhy.probes import proc

        # Exited children count until they are reaped: each may have just forked another.
        stats = {pid: stat for pid in proc.list_pids() if (stat := proc.read_stat(pid))}
        own = os.getpid()
        return [
            pid
            for pid, stat in stats.items()
            if stat.parent_pid == own
            and pid not in self._link.helpers
            and stat.start_ticks > stats[own].start_ticks
        ]

    def _is_over(self) -> bool:
        if self._status is not None and self._follows and not self._daemons:
            self._daemons = set(self._signal_targets())
        return self._status is not None and not self._daemons

    def _pass_on(self, info: SignalInfo) -> None:
        """Forward a signal to the job, unless the job has received it too or has sent it."""
        number = info.number
        if info.sender == os.getpid():
            return  # SIGPIPE, from a write to a dead recorder
        if number == signal.SIGCONT and info.sender == self._waker > 0:
            return
        if self._filter.pid:
            is_shared = self._filter.saw(number)
        else:
            is_shared = info.code == SI_KERNEL and number != signal.SIGHUP
        self.was_terminated |= number == signal.SIGTERM
        if number in (signal.SIGTERM, signal.SIGINT) and info.sender != self.pid:
            self._link.send(f"{lifecycle.TOPIC} {lifecycle.STOPPING}")
        # A daemon has left its terminal. To nginx, a resized window would mean "stop the workers".
        is_key = number in (signal.SIGINT, signal.SIGQUIT)
        if self._status is not None and info.code == SI_KERNEL and not is_key:
            return
        for pid in self._signal_targets():
            try:
                has_received = is_shared and os.getpgid(pid) == os.getpgrp()
                # `kill $PPID` in the job is meant for its parent, and must not come back to it.
                if info.sender != pid and not has_received:
                    os.kill(pid, number)
            except OSError:
                pass

    def _signal_all(self, *numbers: int) -> list[int]:
        """Send these signals to every process of the job, and return their pids."""
        from memwhy.probes.proc import descendants

        pids = descendants(self.pid, ignoring=self._link.helpers)
        _send(pids, *numbers)
        return pids

    def _wait_until(self, deadline: float) -> bool:
        """Serve signals and messages until the job is over. Return False if the deadline comes
        first."""
        while not self._is_over():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            info = wait_for_signal(HANDLED, min(left_s, STRAY_CHECK_S))
            if info is None:
                self._filter.forget_strays()
            elif info.number != signal.SIGCHLD:
                self._pass_on(info)
            self.register_signal_filter()
            self._link.listen()
            for callback in self.wake_callbacks:
                callback()
            self.reap()
            number, self._stop_signal = self._stop_signal, 0
            if number and self._status is None:
                from memwhy.record.launch import pause

                pause.stop_with(self.pid, number, deadline, self._register_waker)
        return True

    def _stop(self) -> None:
        """Stop the job for `--for`: SIGTERM to the command, then to all, and at last SIGKILL.
        SIGCONT lets a stopped process act on the SIGTERM."""
        self._was_stopped, stopped = True, time.monotonic()
        self._link.send(f"stopped {stopped}")
        from memwhy.record.launch.pause import is_stopped

        _send(targets := self._signal_targets(), signal.SIGTERM)
        _send(list(filter(is_stopped, targets)), signal.SIGCONT)
        if self._wait_until(stopped + TERMINATE_ALL_AFTER_S):
            # A shell dies of SIGTERM without passing it on to the server that it started.
            leftovers = self._signal_all(signal.SIGTERM)
            deadline = time.monotonic() + LEFTOVERS_WAIT_S
            while leftovers and wait_for_signal({signal.SIGCHLD}, deadline - time.monotonic()):
                leftovers = self._signal_all()
                self.reap()
            return
        self._signal_all(signal.SIGTERM)
        if not self._wait_until(stopped + KILL_AFTER_S):
            say(f"the job ignored SIGTERM for {KILL_AFTER_S} s, so --for is killing it.")
            self._was_killed = True
            while self._signal_all(signal.SIGKILL) and not self._wait_until(time.monotonic() + 1):
                pass
            self._wait_until(math.inf)

    def wait(self, command: list[str], deadline: float) -> int:
        """Wait for the job's end, stopping it at `deadline`. Return the wait status that `memwhy
        run` is to end with."""
        if not self._wait_until(deadline):
            self._stop()
        self._filter.dismiss()
        status = self._status or 0
        if self._was_stopped and is_excused(status, command, self._was_killed):
            status = 0
        if self._follows:
            self._link.send(f"followed {self._orphan_status or 0} {time.monotonic()}")
        return status or self._orphan_status or 0
