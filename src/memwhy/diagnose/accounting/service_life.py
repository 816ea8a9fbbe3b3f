"""Where a service's start-up ends, and whether it was stopped from outside."""

import math
from collections.abc import Iterable

from memwhy import lifecycle
from memwhy.model.notes import Note, notes_on
from memwhy.model.recording import Host, Process

# A job that goes on for longer than this after a SIGTERM or a SIGINT was not ended by it.
LONGEST_SHUTDOWN_S = 120


def _times_s(notes: Iterable[Note[object]]) -> dict[str, float]:
    """When each state was first noted."""
    return {note.body: note.time_s for note in [*notes_on(notes, lifecycle.TOPIC, str)][::-1]}


def ready_s_of(process: Process, host: Host) -> float:
    """When it listened and its job said `READY=1`, or else when the job marked its first step.
    Minus infinity if none of that happened during its life."""
    own, jobs = (_times_s(owner.notes).get(lifecycle.READY) for owner in (process, host))
    said = [time_s for time_s in (own, jobs) if time_s is not None]
    times_s = said or [time_s for time_s, _ in host.marks[:1] if not host.job.steps.at(0)]
    return max((x for x in times_s if process.start_s < x < process.end_s), default=-math.inf)


def is_server(process: Process) -> bool:
    return bool(_times_s(process.notes))


def is_awaited(owner: Process | Host) -> bool:
    """Whether it is known to be a service that has yet to become ready."""
    return _times_s(owner.notes).keys() == {lifecycle.STARTING}


def was_stopped(host: Host) -> bool:
    """Whether `--for` or a signal from outside ended the job. It may have exited 0 all the same."""
    notes = notes_on(host.notes, lifecycle.TOPIC, str)
    ages_s = (host.end_s - note.time_s for note in notes if note.body == lifecycle.STOPPING)
    return host.stopped_s is not None or any(age_s < LONGEST_SHUTDOWN_S for age_s in ages_s)
