"""Hands the incidents that have not lasted long enough to alert from one run of a service to the
next, so that a restart does not reset their clocks.

An incident that has alerted is left out: the restart may have been the hook's doing, and is then
needed again.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from memwhy.alerts.incidents import Incident
from memwhy.model.recording import Recording
from memwhy.store import layout


def save(folder: str, incidents: list[Incident]) -> None:
    """Save the pending incidents in a recorder's folder. A torn or missing file only delays an
    alert."""
    path, waiting = Path(folder, layout.PENDING), [each for each in incidents if not each.page]
    with suppress(OSError):
        if waiting:
            layout.claim(folder, layout.PENDING)  # creates it readable by the owner alone
            path.write_bytes(msgspec.json.encode(waiting))
        else:
            os.unlink(path)


def load(recording: Recording) -> list[Incident]:
    """Return the pending incidents of the run before this one."""
    with suppress(OSError, msgspec.MsgspecError):
        for run in recording.earlier_runs[:1]:
            for path in Path(run.path).glob(f"{layout.recorder_prefix()}*/{layout.PENDING}"):
                return msgspec.json.decode(path.read_bytes(), type=list[Incident])
    return []
