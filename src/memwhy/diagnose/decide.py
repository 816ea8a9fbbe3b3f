"""Decides whether one account's growth is a problem. No other code sets a severity.

An account is one owner's part of a process's memory: see `accounts.account`. Its growth is
extrapolated to a horizon, and matters if by then it would double the job or reach a limit. This
module may import `accounts`.
"""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from memwhy.diagnose.accounts.account import COUNTED_S, Account, Doubt, Evidence
from memwhy.diagnose.series.floor import MIN_STEPS, MINOR_SHARE
from memwhy.diagnose.series.rate import Rate, Shape
from memwhy.model.report import Severity
from memwhy.units import DAY_S

# Growth is extrapolated by these multiples of its own duration: the first if it is steady, and the
# second in any case.
FAR_HORIZON_FACTOR, NEAR_HORIZON_FACTOR = 100, 5
# Growth in fewer separate steps than this is too irregular to extrapolate far.
MIN_REGULAR_STEPS = 6
# If a process has since been idle for this share of the growth's duration, it may only have been
# loading.
IDLE_SHARE = 0.25


class Fate(Enum):
    """How a process's life ended, which sets how far its growth is extrapolated."""

    FINISHED = auto()  # it came to the end of its work by itself
    RUNS_ON = auto()  # it is still running, or was stopped from outside
    FAILED = auto()
    REPLACED = auto()  # it is recycled, or was one step of a longer job


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """The facts about the job that an account is judged against.

    Where several accounts have one cause, each is given its share of the two sizes.
    """

    size_bytes: float  # the job's size, which the growth must not double
    room_bytes: float = math.inf  # left under the nearest limit
    time_left_s: float = math.inf  # until a scheduler ends the job
    fate: Fate = Fate.RUNS_ON
    is_too_short: bool = False  # the run cannot tell a leak from loading
    lasting_s: float = 0  # how long growth must go on to be more than a one-off stage
    start_s: float = 0  # when the process's own work began


class State(IntEnum):
    """The outcome for an account, from the best to the worst. The last two are problems."""

    SETTLED = auto()  # the growth is over
    BOUNDED = auto()  # it will stop before any limit
    SLIGHT = auto()  # far too slow or too brief to matter
    HARMLESS = auto()  # too slow to matter within the horizon
    UNSETTLED = auto()  # it would matter, but may not go on
    OVER_LIMIT = auto()  # it has a bound, but a limit comes first
    LEAKING = auto()


@dataclass(frozen=True)
class Decision:
    """An account's state, and for an unsettled one the gap in the evidence."""

    state: State
    rule: str  # the reason in words, for `report --explain`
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


def horizon_s(account: Account, rate: Rate, limits: Circumstances) -> float:
    """Return how far ahead steady growth is extrapolated.

    For a job that runs on, this is the time that its scheduler still allows. With no scheduler it
    is at least a day if counts or reachability back the growth, and not only its size.
    """
    far_s = FAR_HORIZON_FACTOR * rate.lasted_s
    if limits.fate is not Fate.RUNS_ON:
        return min(far_s, limits.time_left_s)
    if limits.time_left_s < math.inf:
        return limits.time_left_s
    return far_s if account.evidence is Evidence.SIZE else max(far_s, DAY_S)


def _is_proven(account: Account, rate: Rate) -> bool:
    """Whether the blocks are unreachable, or a container has long gained and lost no entry."""
    has_removals = any(holder.has_removals for holder in account.holders[:1])
    is_long = rate.lasted_s + account.carried_s >= COUNTED_S
    is_counted = account.evidence is Evidence.COUNTS and is_long
    return account.evidence is Evidence.LOST or (is_counted and rate.is_steady and not has_removals)


def _projected_bytes(account: Account, rate: Rate, limits: Circumstances) -> tuple[float, float]:
    """Return the bytes that the account will add within the horizon: (surely, probably)."""
    near_bytes, far_s = NEAR_HORIZON_FACTOR * rate.total_growth, horizon_s(account, rate, limits)
    if account.is_slack or rate.shape is Shape.UNEVEN:
        return near_bytes, near_bytes
    is_regular = (rate.steps or MIN_REGULAR_STEPS) >= MIN_REGULAR_STEPS
    far_bytes = min(far_s, FAR_HORIZON_FACTOR * rate.lasted_s) * rate.low if is_regular else 0
    sure_bytes = max(near_bytes, far_s * rate.pace if _is_proven(account, rate) else far_bytes)
    has_pace = rate.is_steady and rate.lasted_s >= limits.lasting_s
    return sure_bytes, max(sure_bytes, far_s * rate.pace) if has_pace else sure_bytes


def _doubt(account: Account, rate: Rate, limits: Circumstances) -> Doubt | None:
    """Return a reason to think that the growth may stop by itself, if there is one."""
    has_waited = rate.onset_s - limits.start_s > IDLE_SHARE * rate.lasted_s
    is_loading = rate.idle_s > IDLE_SHARE * rate.lasted_s and not (rate.steps or has_waited)
    # On a busy host, loading too starts late and comes in steps.
    is_loading |= rate.idle_s > rate.lasted_s and account.evidence is Evidence.SIZE
    if rate.is_slowing:
        return _SLOWS
    if rate.lasted_s < limits.lasting_s:
        return _BRIEF
    # A program that finished may have grown in a few unlike steps, which gives no sure pace.
    is_erratic = limits.fate is Fate.FINISHED and not rate.low and account.evidence is Evidence.SIZE
    if rate.shape is Shape.UNEVEN or is_erratic:
        return _UNEVEN
    return _IDLE if is_loading else None


def _is_stage(account: Account, rate: Rate, limits: Circumstances) -> bool:
    """Whether the growth was a one-off stage of the job: over now, and not repeated for long."""
    is_brief_ending = MIN_STEPS * rate.lasted_s < min(limits.lasting_s, rate.end_s - limits.start_s)
    if rate.idle_s:
        return rate.lasted_s < limits.lasting_s or not account.is_repeated
    return limits.fate is Fate.FINISHED and (is_brief_ending or not account.is_repeated)


def decide(account: Account, rate: Rate, limits: Circumstances) -> Decision:
    """Return the state of an account that grows at `rate`. The first rule that applies wins."""
    is_lost = account.evidence is Evidence.LOST
    is_cut_short = limits.is_too_short and limits.fate is Fate.RUNS_ON
    sure_bytes, likely_bytes = _projected_bytes(account, rate, limits)
    harmful_bytes = min(limits.size_bytes, limits.room_bytes)
    to_come_bytes = account.bound.room_bytes if account.bound else rate.still_to_come
    if limits.fate is Fate.REPLACED:
        return Decision(State.SETTLED, "it ends with its process, which the job outlives")
    if is_lost and sure_bytes >= harmful_bytes and not is_cut_short:
        return Decision(State.LEAKING, "nothing points to its blocks, and it matters")
    if _is_stage(account, rate, limits):
        return Decision(State.SETTLED, "it is a stage that is over, and belongs to the peak")
    if limits.is_too_short and likely_bytes >= harmful_bytes:
        return Decision(State.UNSETTLED, "it matters, but the run is too short", _SHORT)
    if to_come_bytes is not None:
        if to_come_bytes >= limits.room_bytes and likely_bytes >= MINOR_SHARE * harmful_bytes:
            return Decision(State.OVER_LIMIT, "a limit comes before its bound")
        return Decision(State.BOUNDED, "its bound comes before any limit")
    if likely_bytes < MINOR_SHARE * harmful_bytes:
        return Decision(State.SLIGHT, "it is far too slow to matter")
    if likely_bytes < harmful_bytes and rate.lasted_s < limits.lasting_s:
        return Decision(State.SLIGHT, "it is too brief to have a pace, and too small to matter")
    if likely_bytes < harmful_bytes:
        return Decision(State.HARMLESS, "it neither doubles the job nor reaches a limit in time")
    if sure_bytes < harmful_bytes:
        return Decision(State.UNSETTLED, "it matters, but not at the low end", _UNSURE)
    # With less room left than the growth has already taken, there is no time to resolve a doubt.
    if limits.room_bytes <= rate.low * rate.lasted_s and not rate.idle_s:
        return Decision(State.LEAKING, "it has less room left than it has just taken")
    if doubt := account.doubt or _doubt(account, rate, limits):
        return Decision(State.UNSETTLED, "it matters, but may not go on", doubt)
    return Decision(State.LEAKING, "it grows with repeated work, has no bound, and matters")


def severity_of(kind: str, is_sure: bool = True) -> Severity:
    """Return the severity of a finding that reports what happened, and has no account to decide.

    It is a problem if the job has come to harm: memory ran out, ranks do not see each other's
    writes, or a process was starved of a GPU. Harm that is only suspected is a note, as is a
    finding that explains where memory went.
    """
    is_harm = kind in ("out-of-memory", "unshared-window", "gpu-hoarding")
    return "problem" if is_harm and is_sure else "note"
