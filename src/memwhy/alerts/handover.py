"""Hands the problems that have yet to last long enough from one run of a service to the next.

One that has paged is left out: the restart may have been the hook's doing, and is needed again.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from memwhy.alerts.incidents import Incident
from memwhy.model.recording import Recording
from memwhy.store import layout


def save(folder: str, incidents: list[Incident]) -> None:
    """`folder` is the recorder's. A file that is torn or missing only delays a page."""
    path, waiting = Path(folder, layout.PENDING), [each for each in incidents if not each.page]
    with suppress(OSError):
        if waiting:
            layout.claim(folder, layout.PENDING)  # which makes it the owner's alone
            path.write_bytes(msgspec.json.encode(waiting))
        else:
            os.unlink(path)


def load(recording: Recording) -> list[Incident]:
    with suppress(OSError, msgspec.MsgspecError):
        for run in recording.earlier_runs[:1]:
            for path in Path(run.path).glob(f"{layout.recorder_prefix()}*/{layout.PENDING}"):
                return msgspec.json.decode(path.read_bytes(), type=list[Incident])
    return []
