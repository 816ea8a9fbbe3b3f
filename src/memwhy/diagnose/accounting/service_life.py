"""Reads the lifecycle notes: when a service became ready, and whether it was told to stop."""

import math
from collections.abc import Iterable

from memwhy import lifecycle
from memwhy.model.notes import Note, notes_on
from memwhy.model.recording import Host, Process

# A job that goes on for longer than this after a SIGTERM or a SIGINT was not ended by it.
LONGEST_SHUTDOWN_S = 120


def _times_s(notes: Iterable[Note[object]]) -> dict[str, float]:
    """Return when each lifecycle state was first noted."""
    return {note.body: note.time_s for note in [*notes_on(notes, lifecycle.TOPIC, str)][::-1]}


def ready_s_of(process: Process, host: Host) -> float:
    """Return when a process began to serve, or minus infinity if not during its life.

    That is when it listened on a socket and its job sent `READY=1`, whichever are known. Failing
    both, it is when the job marked its first step.
    """
    own, jobs = (_times_s(owner.notes).get(lifecycle.READY) for owner in (process, host))
    said = [time_s for time_s in (own, jobs) if time_s is not None]
    times_s = said or [time_s for time_s, _ in host.marks[:1] if not host.job.steps.at(0)]
    return max((x for x in times_s if process.start_s < x < process.end_s), default=-math.inf)


def is_server(process: Process) -> bool:
    """Whether the process has lifecycle notes, which come from a listening socket."""
    return bool(_times_s(process.notes))


def is_awaited(owner: Process | Host) -> bool:
    """Whether a process or a host is known to be a service that has yet to become ready."""
    return _times_s(owner.notes).keys() == {lifecycle.STARTING}


def loading_s(process: Process, since_s: float) -> float:
    """Return how long a process was seen to be importing code, from `since_s` to its end.

    That is not followed beyond the longest start-up.
    """
    notes = [*notes_on(process.notes, lifecycle.LOADING_TOPIC, bool)]
    last_s = min(process.end_s, process.start_s + lifecycle.LONGEST_START_UP_S)
    ends_s = [*(note.time_s for note in notes[1:]), last_s]
    spans = zip(notes, ends_s, strict=False)
    return sum(max(0, end_s - max(since_s, note.time_s)) for note, end_s in spans if note.body)


def was_stopped(host: Host) -> bool:
    """Whether `--for` or a signal from outside ended the job. It may have exited 0 all the same."""
    notes = notes_on(host.notes, lifecycle.TOPIC, str)
    ages_s = (host.end_s - note.time_s for note in notes if note.body == lifecycle.STOPPING)
    return host.stopped_s is not None or any(age_s < LONGEST_SHUTDOWN_S for age_s in ages_s)
