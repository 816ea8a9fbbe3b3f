"""Builds the table for the CSV and Parquet exports: a row for each sample of each process."""

from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.report.history import latest_highs
from memwhy.model.recording import Process
from memwhy.model.series import Array, Series
from memwhy.render.mask import AnyMask

TEXT_COLUMNS = ("host", "process", "label", "group")
NUMBER_COLUMNS = (
    *("pid", "rss_bytes", "highest_rss_bytes", "anonymous_bytes", "file_bytes", "shared_bytes"),
    *("swapped_bytes", "virtual_bytes", "threads", "pss_bytes", "gpu_bytes"),
)


def time_column(job: Job) -> str:
    return "step" if job.recording.in_steps else "seconds"


def _columns(job: Job, process: Process) -> list[Array]:
    """Return the values of `NUMBER_COLUMNS` after "pid".

    A column that was not measured is empty.
    """
    times_s, nothing = process.memory.start_s, np.zeros(0)

    def latest(*parts: Series) -> Array:
        """Sum series that were sampled at other times, each by its latest value at `times_s`."""
        known = [latest_highs(p, times_s) * (times_s >= p.start_s[0]) for p in parts if len(p)]
        return np.sum(known, axis=0) if known else nothing

    memory = process.memory
    kinds = memory.anonymous, memory.file, memory.shared, memory.swapped
    has_kinds = "rss-only" not in process.gaps
    pss = process.detail.pss
    return [
        *(process.rss.low, process.rss.high),
        *(each.low if has_kinds else nothing for each in (*kinds, memory.virtual, memory.threads)),
        np.where(latest(pss), latest(pss), np.nan),
        latest(*(gpu.held[process.id] for gpu in job.gpus if process.id in gpu.held)),
    ]


def rows_of(job: Job, mask: AnyMask) -> Iterator[tuple[float | str | None, ...]]:
    """Yield the rows: the time, `TEXT_COLUMNS`, and `NUMBER_COLUMNS` with None for an unknown
    value."""
    for process in job.processes:
        identity = (
            process.host,
            process.id,
            mask.text(process.label),
            mask.text(process.group),
            process.pid,
        )
        columns = [column.tolist() for column in _columns(job, process)]
        for index, time_s in enumerate(process.memory.start_s.tolist()):
            values = (each[index] if each else np.nan for each in columns)
            yield (
                round(time_s, 3),
                *identity,
                *(int(each) if each >= 0 else None for each in values),
            )
