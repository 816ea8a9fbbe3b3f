"""What keeps a trial from changing the originals: mounts, or else Landlock."""

from enum import Enum
from pathlib import Path
from typing import NamedTuple

from memwhy.bisect.isolation import landlock, mounts
from memwhy.bisect.isolation.mounts import Mount
from memwhy.errors import MemwhyError


class Protection(Enum):
    MOUNTS = "mounts"
    LANDLOCK = "landlock"
    NONE = "none"


def choose(folder: Path, allows_none: bool) -> Protection:
    """The best that works here. `allows_none` is the user's word to do without Landlock too."""
    if mounts.are_allowed(str(folder)):
        return Protection.MOUNTS
    if allows_none:
        return Protection.NONE
    if landlock.version():
        return Protection.LANDLOCK
    raise MemwhyError(
        "trials could change your checkout or environments, as this system allows neither a mount "
        "namespace nor Landlock. Run the search in a copy that you can lose, with --unprotected."
    )


class Confinement(NamedTuple):
    """Its `repr` is code that rebuilds it, for the process that starts a trial."""

    mounts: tuple[Mount, ...] = ()
    read_only: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()

    def enter(self) -> None:
        """For a forked child, just before it runs the job."""
        mounts.enter(self.mounts)
        landlock.restrict(self.read_only, self.writable)

    def explained(self, last_words: str) -> str:
        """What a job printed, with the likely cause if it was refused a write."""
        if self.read_only and "permission denied" in last_words.lower():
            return (
                f"{last_words} (A trial cannot write in the originals, or directly in a folder "
                "above them. Have it write elsewhere, or pass --unprotected.)"
            )
        return last_words
