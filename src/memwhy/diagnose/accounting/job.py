"""`Job`: a recording, with the derived facts that all parts of the diagnosis share."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from signal import SIGHUP, SIGINT, SIGTERM

from memwhy import statuses
from memwhy.diagnose.accounting.cuda import CudaShare, shares_on
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.limits import Ceiling, ceilings_of
from memwhy.diagnose.accounting.pauses import RunningClock
from memwhy.diagnose.accounting.peak import HostPeak, peak_of
from memwhy.diagnose.accounting.service_life import ready_s_of, was_stopped
from memwhy.diagnose.accounting.working_time import working_time_of
from memwhy.diagnose.estimate import Work
from memwhy.diagnose.series.phases import MIN_POINTS
from memwhy.diagnose.series.rate import Rate
from memwhy.model.notes import ALLOWED, notes_on
from memwhy.model.recording import Host, Process, Recording
from memwhy.model.series import POLL_SKEW_S, Series
from memwhy.runtimes.settings import whole_number
from memwhy.units import count_of, format_time

# A run with fewer seconds, and fewer marked steps, cannot tell a leak from loading.
ENOUGH_S = 10
ENOUGH_STEPS = 10
# A trend is looked for in the later part of a series, so the whole must have a few more points.
_ENOUGH_POINTS = MIN_POINTS + 2
# A command that works for exactly ten seconds may be recorded for a little less.
_RECORDED_SHARE = 0.98
# The limits that count something other than a process's resident pages.
_NON_RESIDENT_LIMITS = ("shm", "mappings", "address-space", "gpu")
# With these, someone asked the process to end.
STOP_SIGNALS = (SIGHUP, SIGINT, SIGTERM)


def died(process: Process) -> bool:
    """Whether the process crashed, was killed outright, or ended after a failed allocation."""
    return process.signal not in (None, *STOP_SIGNALS) or process.refusal is not None


class Job:
    """A recording, with its peak on each host, its limits, and other facts cached on first use."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.hosts = {host.name: host for host in recording.hosts}
        self.processes = list(recording.processes.values())
        self._stopped = {host.name for host in recording.hosts if was_stopped(host)}
        self._work: dict[str, Work] = {}
        self.gpus = [gpu for host in recording.hosts for gpu in host.gpus]
        self.peaks: dict[str, HostPeak] = {
            host.name: peak_of(host, recording.mode == "run") for host in recording.hosts
        }
        self.ceilings: list[Ceiling] = [
            ceiling
            for host in recording.hosts
            for ceiling in ceilings_of(host, self.peaks[host.name].size_bytes)
        ]

    @cached_property
    def all_cuda_shares(self) -> list[CudaShare]:
        return [share for host in self.hosts.values() for share in shares_on(host)]

    @cached_property
    def cuda_shares(self) -> list[CudaShare]:
        """The processes' uses of CUDA devices whose figures the driver does not contradict."""
        return [share for share in self.all_cuda_shares if share.is_plausible]

    @cached_property
    def clock(self) -> RunningClock:
        return RunningClock(self.recording)

    @cached_property
    def while_running(self) -> "Job":
        """The same job without the time in which it was suspended. Growth is judged on this."""
        return Job(self.clock.without_pauses(self.recording)) if self.clock.pauses else self

    def length(self, span: float) -> str:
        """Format a duration, or a number of steps if the recording has no times."""
        return count_of(round(span), "step") if self.recording.in_steps else format_time(span)

    def host_of(self, process: Process) -> Host:
        return self.hosts[process.host]

    def has_succeeded(self, process: Process) -> bool:
        """Whether the process came to the end of its work by itself."""
        is_done = process.status == 0 or (process.has_ended and self.recording.status == 0)
        return is_done and not died(process) and process.host not in self._stopped

    def runs_on(self, process: Process) -> bool:
        """Whether the process is still running, or was stopped from outside."""
        is_stopped = process.signal is not None or process.host in self._stopped
        return is_stopped or not process.has_ended

    @property
    def ends_by_itself(self) -> bool:
        """Whether the job exited on its own, as a batch job does and a service does not."""
        status, hosts = self.recording.status, self.hosts.values()
        is_exit = status is not None and statuses.signal_of(status) is None
        return is_exit and not self._stopped and not any(host.is_live for host in hosts)

    def is_service(self, process: Process) -> bool:
        """Whether the process has not died, and its job goes on until it is stopped."""
        return not (died(process) or self.ends_by_itself)

    def saw_start_of(self, process: Process) -> bool:
        """False for a process that was already running when the recording began."""
        return self.recording.mode == "run" or process.start_s > 0

    def time_left_s(self, process: Process, time_s: float) -> float:
        """Return the time from `time_s` until Slurm ends the process, or infinity."""
        end_wall_s = whole_number(process.settings.get("SLURM_JOB_END_TIME")) or math.inf
        return end_wall_s - self.recording.started_wall_s - time_s

    def tightest(
        self, host: str, time_s: float, processes: Sequence[Process] = ()
    ) -> Ceiling | None:
        """Return the limit on a host's resident memory that has the least room at that time.

        Limits on single processes count only for the given `processes`.
        """
        ids = {None, *(process.id for process in processes)}
        apart = {
            *_NON_RESIDENT_LIMITS,
            *(h.limit for each in processes for h in ledger_of(each).heaps),
        }
        over = (
            ceiling
            for ceiling in self.ceilings
            if ceiling.limit.host == host and ceiling.limit.process in ids
            if ceiling.limit.unit == "bytes"
            if ceiling.limit.source not in apart and len(ceiling.use)
        )
        return min(over, key=lambda ceiling: ceiling.room_at(time_s), default=None)

    @cached_property
    def steps(self) -> Series:
        """The running count of marked steps. It is empty if there are fewer than two."""
        counts = max((host.job.steps for host in self.hosts.values()), key=lambda s: s.peak)
        return counts if counts.peak >= 2 else Series()

    def steps_during(self, rate: Rate) -> float:
        return self.steps.at(rate.end_s + POLL_SKEW_S) - self.steps.at(rate.start_s)

    @cached_property
    def has_enough_steps(self) -> bool:
        """Whether enough steps were marked, and seen apart, to measure growth per step."""
        return self.steps.peak >= ENOUGH_STEPS and len(set(self.steps.low)) >= _ENOUGH_POINTS

    def work_of(self, process: Process) -> Work:
        """Return the steps, CPU time and working life against which growth is measured."""
        if process.id not in self._work:
            steps = self.steps if self.has_enough_steps else Series()
            start_s, end_s = working_time_of(process)
            is_service = self.is_service(process)
            ready_s = ready_s_of(process, self.host_of(process)) if is_service else -math.inf
            self._work[process.id] = Work(
                steps, process.memory.cpu_ms, max(start_s, ready_s), end_s, ready_s
            )
        return self._work[process.id]

    @cached_property
    def allowed(self) -> dict[str, int]:
        """The sizes that `--allow` gave, by name. Later ones override earlier ones."""
        notes = (x for h in self.hosts.values() for x in notes_on(h.notes, ALLOWED, dict[str, int]))
        return {name: size_bytes for note in notes for name, size_bytes in note.body.items()}

    @cached_property
    def points(self) -> int:
        """The number of points in the job's longest series."""
        own = (each for gpu in self.gpus for each in (gpu.used, *gpu.held.values()))
        totals = [host.job.total for host in self.hosts.values()]
        only_heaps = (p for p in self.processes if not len(p.memory))
        heaps = (heap.used for p in only_heaps for heap in ledger_of(p).heaps if len(heap.left) > 1)
        return max(map(len, [*totals, *own, *heaps]))

    @property
    def is_one_look(self) -> bool:
        """Whether the recording shows a single moment, and so can show no growth."""
        return self.recording.mode == "ps" or (self.recording.mode == "pasted" and self.points < 2)

    @property
    def is_long_enough(self) -> bool:
        """Whether the run is long enough to tell a leak from loading."""
        if self.recording.in_steps:
            return self.points >= ENOUGH_STEPS
        if self.recording.mode == "pasted" and self.points < _ENOUGH_POINTS:
            return False
        return self.recording.duration_s >= ENOUGH_S * _RECORDED_SHARE or self.has_enough_steps

    @cached_property
    def groups(self) -> dict[tuple[str, str], list[Process]]:
        """The processes, by host and role."""
        groups = defaultdict(list)
        for process in self.processes:
            groups[process.host, process.group].append(process)
        return groups
