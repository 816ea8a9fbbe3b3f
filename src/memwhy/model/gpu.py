"""One GPU, or one MIG instance, over a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from memwhy.model.series import Series

UNSEEN = "someone that memwhy cannot see"


@dataclass(frozen=True)
class Outsider:
    """A process that is not the job's, at its largest, and when it was first seen."""

    pid: int | None  # None for memory that no listed process explains
    name: str
    size_bytes: int
    since_s: float


@dataclass(frozen=True, eq=False)
class Gpu:
    """A GPU's readings from its driver, and the processes that used it."""

    host: str
    uuid: str
    name: str
    label: str
    total_bytes: int | None
    used: Series = field(default_factory=Series)
    free: Series = field(default_factory=Series)
    outside: Series = field(default_factory=Series)  # held by processes that are not the job's
    # By process id: the bytes held, and when the GPU was opened. A process whose size the driver
    # withholds is only in `opened`.
    held: Mapping[str, Series] = field(default_factory=dict)
    opened: Mapping[str, float] = field(default_factory=dict)
    outsiders: tuple[Outsider, ...] = ()
    is_list_unclear: bool = False  # the driver refused to list processes, or listed unknown pids
    shows_opening: bool = False  # whether a process that used it would be in `opened`
    hides_neighbours: bool = False  # the job is in a container, and others may be on the GPU

    @property
    def limit_id(self) -> str:
        return f"gpu:{self.host}:{self.uuid}"
