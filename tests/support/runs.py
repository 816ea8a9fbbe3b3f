"""What a test gets from a job that has been recorded."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from memwhy.holder import SNAPSHOT, Snapshot
from memwhy.model.notes import notes_on
from memwhy.model.recording import Process
from memwhy.store.reader import read_recording
from support import memwhy_inline, report_of


def snapshot_bytes(process):
    """The size that the process had at its largest snapshot of variables."""
    notes = notes_on(process.notes, SNAPSHOT, Snapshot)
    return max((note.body.size_bytes for note in notes), default=0)


@dataclass
class Run:
    folder: Path
    status: int
    stdout: str
    stderr: str
    # Set by `record_until`: the process as it waited, and not as it freed its memory at the end.
    waiting: Process | None = None

    @cached_property
    def report(self):
        return report_of(self.folder)

    @cached_property
    def text(self):
        """What `memwhy report` prints."""
        return memwhy_inline("report", self.folder).stdout

    @cached_property
    def recording(self):
        return read_recording([str(self.folder)])

    @property
    def problems(self):
        return [each for each in self.report["findings"] if each["severity"] == "problem"]

    @property
    def blind_spots(self):
        return " ".join(f"{s['summary']} {s['advice']}" for s in self.report["blind_spots"])

    @property
    def labels(self):
        return [process["label"] for process in self.report["processes"]]

    @property
    def root(self):
        return next(each for each in self.recording.processes.values() if each.is_root)
