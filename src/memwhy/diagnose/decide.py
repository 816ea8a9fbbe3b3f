"""The one place that says whether an account's growth is a problem. It may import `accounts`."""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from memwhy.diagnose.accounts.account import COUNTED_S, Account, Doubt, Evidence
from memwhy.diagnose.series.floor import LEAST_STEPS, MINOR_SHARE
from memwhy.diagnose.series.rate import Rate, Shape
from memwhy.model.report import Severity
from memwhy.units import DAY_S

# How far evidence carries, in times the growth's own length. Any growth carries the near way.
FAR_REACH, NEAR_REACH = 100, 5
# Fewer separate steps than this have no pace to count on.
REGULAR_STEPS = 6
# Idle time that is this share of the growth's length leaves open whether it was only loading.
IDLE_SHARE = 0.25


class Fate(Enum):
    FINISHED = auto()  # it came to the end of its work by itself
    RUNS_ON = auto()  # it is still running, or was stopped from outside
    FAILED = auto()
    REPLACED = auto()  # it is recycled, or was one step of a longer job


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What an account is judged against. Accounts with one cause each get a share of the bytes."""

    size_bytes: float  # the job's, which growth must not double
    room_bytes: float = math.inf  # under the nearest limit
    time_left_s: float = math.inf  # until a scheduler ends the job
    fate: Fate = Fate.RUNS_ON
    is_too_short: bool = False  # to tell a leak from a program that is loading
    lasting_s: float = 0  # how long growth must have gone on to be more than a stage
    start_s: float = 0  # when the process's own work began


class State(IntEnum):
    """From the best to the worst."""

    SETTLED = auto()
    BOUNDED = auto()
    SLIGHT = auto()
    HARMLESS = auto()
    UNSETTLED = auto()
    OVER_LIMIT = auto()
    LEAKING = auto()


@dataclass(frozen=True)
class Decision:
    state: State
    rule: str  # the one that decided it, for `report --explain`
    doubt: Doubt | None = None

    @property
    def severity(self) -> Severity:
        return "problem" if self.state > State.UNSETTLED else "note"


_SLOWS = Doubt(
    "at a pace that slows but shows no ceiling",
    "A cache that fills would stop, and a leak would not: {longer} to see which.",
)
_BRIEF = Doubt(
    "but only for the last {lasted}",
    "That may be a new stage of the job, or the start of a leak: {longer} to see which.",
)
_SHORT = Doubt("for {lasted}", "In so short a run, loading looks like a leak: {longer} to tell.")
_UNEVEN = Doubt("and has not levelled off", "A job in stages does so too: {longer} to be sure.")
_IDLE = Doubt(
    "for as long as it works, and has been idle for {idle}",
    "Idle time proves nothing, and loading looks the same. Give it more work while you record, "
    "and see whether it grows again.",
)
_UNSURE = Doubt(
    "but it is not yet sure that this goes on",
    "A cache or an allocator that is warming up looks like a slow leak: {longer} to see which.",
)


def horizon_s(account: Account, rate: Rate, limits: Limits) -> float:
    """How far ahead steady growth is carried."""
    far_s = FAR_REACH * rate.lasted_s
    if limits.fate is not Fate.RUNS_ON:
        return min(far_s, limits.time_left_s)
    if limits.time_left_s < math.inf:
        return limits.time_left_s
    return far_s if account.evidence is Evidence.SIZE else max(far_s, DAY_S)


def _is_proven(account: Account, rate: Rate) -> bool:
    """Whether its blocks are lost, or its container has gained for a while and lost no entry."""
    has_removals = any(holder.has_removals for holder in account.holders[:1])
    is_long = rate.lasted_s + account.carried_s >= COUNTED_S
    is_counted = account.evidence is Evidence.COUNTS and is_long
    return account.evidence is Evidence.LOST or (is_counted and rate.is_steady and not has_removals)


def _ahead_bytes(account: Account, rate: Rate, limits: Limits) -> tuple[float, float]:
    """What it will add within the horizon: surely, and likely."""
    near_bytes, far_s = NEAR_REACH * rate.total_growth, horizon_s(account, rate, limits)
    if account.is_slack or rate.shape is Shape.UNEVEN:
        return near_bytes, near_bytes
    is_regular = (rate.steps or REGULAR_STEPS) >= REGULAR_STEPS
    far_bytes = min(far_s, FAR_REACH * rate.lasted_s) * rate.low * is_regular
    sure_bytes = max(near_bytes, far_s * rate.pace if _is_proven(account, rate) else far_bytes)
    has_pace = rate.is_steady and rate.lasted_s >= limits.lasting_s
    return sure_bytes, max(sure_bytes, far_s * rate.pace * has_pace)


def _doubt(rate: Rate, limits: Limits) -> Doubt | None:
    """Why growth that matters is not surely going on."""
    has_waited = rate.onset_s - limits.start_s > IDLE_SHARE * rate.lasted_s
    is_loading = rate.idle_s > IDLE_SHARE * rate.lasted_s and not (rate.steps or has_waited)
    if rate.is_slowing:
        return _SLOWS
    if rate.lasted_s < limits.lasting_s:
        return _BRIEF
    if rate.shape is Shape.UNEVEN:
        return _UNEVEN
    return _IDLE if is_loading else None


def _is_stage(account: Account, rate: Rate, limits: Limits) -> bool:
    """Whether the work that took the memory is over, and was not repeated for long."""
    is_last = LEAST_STEPS * rate.lasted_s < min(limits.lasting_s, rate.end_s - limits.start_s)
    if rate.idle_s:
        return rate.lasted_s < limits.lasting_s or not account.is_repeated
    return limits.fate is Fate.FINISHED and (is_last or not account.is_repeated)


def decide(account: Account, rate: Rate, limits: Limits) -> Decision:
    """Growth matters if within the horizon it would double the job or reach a limit."""
    is_lost = account.evidence is Evidence.LOST
    is_cut_short = limits.is_too_short and limits.fate is Fate.RUNS_ON
    sure_bytes, likely_bytes = _ahead_bytes(account, rate, limits)
    stake_bytes = min(limits.size_bytes, limits.room_bytes)
    to_come_bytes = account.bound.room_bytes if account.bound else rate.still_to_come
    if limits.fate is Fate.REPLACED:
        return Decision(State.SETTLED, "it ends with its process, which the job outlives")
    if is_lost and sure_bytes >= stake_bytes and not is_cut_short:
        return Decision(State.LEAKING, "nothing points to its blocks, and it matters")
    if _is_stage(account, rate, limits):
        return Decision(State.SETTLED, "it is a stage that is over, and belongs to the peak")
    if limits.is_too_short and likely_bytes >= stake_bytes:
        return Decision(State.UNSETTLED, "it matters, but the run is too short", _SHORT)
    if to_come_bytes is not None:
        if to_come_bytes >= limits.room_bytes and likely_bytes >= MINOR_SHARE * stake_bytes:
            return Decision(State.OVER_LIMIT, "a limit comes before its bound")
        return Decision(State.BOUNDED, "its bound comes before any limit")
    if likely_bytes < MINOR_SHARE * stake_bytes:
        return Decision(State.SLIGHT, "it is far too slow to matter")
    if likely_bytes < stake_bytes:
        return Decision(State.HARMLESS, "it neither doubles the job nor reaches a limit in time")
    if sure_bytes < stake_bytes:
        return Decision(State.UNSETTLED, "it matters, but not at the low end", _UNSURE)
    # Whatever it is, there is no time to find out if it has less room left than it just took.
    if limits.room_bytes <= rate.low * rate.lasted_s and not rate.idle_s:
        return Decision(State.LEAKING, "it has less room left than it has just taken")
    if doubt := account.doubt or _doubt(rate, limits):
        return Decision(State.UNSETTLED, "it matters, but may not go on", doubt)
    return Decision(State.LEAKING, "it grows with repeated work, has no bound, and matters")
