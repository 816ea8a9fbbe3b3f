"""The record that opens every file of a recording. It is on disk before the job starts, so that the
recording can be opened however early the job and its recorder are killed."""

import os

from memwhy import __version__
from memwhy.masking.commands import mask_command
from memwhy.probes import proc, settings
from memwhy.store import coverage, layout, records
from memwhy.store.blocks import BlockWriter


def printable(text: str) -> str:
    """Return a path or an argument as valid Unicode, with escapes for bytes that are not UTF-8."""
    return proc.text(os.fsencode(text))


def start_record(
    command: list[str], mode: str, job_id: str | None, trace: bool, started: float, wall_s: float
) -> records.StartRecord:
    """Return the record, with the command's secrets masked. `started` is the run's start by
    time.monotonic(), and `wall_s` the same moment on the wall clock."""

    return records.StartRecord(
        host=printable(os.uname().nodename),
        boot_id=coverage.boot_id(),
        monotonic_s=started,
        wall_s=wall_s,
        command=mask_command([printable(word) for word in command]),
        folder=printable(proc.read_link("/proc/self/cwd") or ""),
        job_id=job_id and printable(job_id),
        mode=mode,
        trace=trace,
        memwhy=__version__,
        system=settings.system_settings(),
    )


def write(folder: str, start: records.StartRecord) -> None:
    """Start the log in a recorder's folder with this record."""
    log = BlockWriter(os.path.join(folder, layout.LOG))
    log.write([start])
    log.close()
