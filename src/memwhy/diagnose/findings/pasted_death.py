"""`out-of-memory`, as another tool reported it in pasted text."""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.model.report import Finding


def find(job: Job) -> Iterator[Finding]:
    yield from ()
