"""Chooses and applies the kernel's protection of the originals: mounts, or else Landlock."""

from enum import Enum
from pathlib import Path
from typing import NamedTuple

from memwhy.bisect.isolation import landlock, mounts
from memwhy.bisect.isolation.mounts import Mount
from memwhy.errors import MemwhyError


class Protection(Enum):
    """The means by which trials are kept from changing the user's files."""

    MOUNTS = "mounts"
    LANDLOCK = "landlock"
    NONE = "none"


def choose(folder: Path, allows_none: bool) -> Protection:
    """Return the best protection that works here, by a test on `folder`.

    `allows_none` is the flag `--unprotected`, which does without Landlock too.
    """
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
    """The mounts or the Landlock rules of one trial.

    The `repr` is Python code that rebuilds the value, which is how it reaches the process that
    starts the trial.
    """

    mounts: tuple[Mount, ...] = ()
    read_only: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()

    def enter(self) -> None:
        """Confine the calling process for good. Call this in a forked child, just before exec."""
        mounts.enter(self.mounts)
        landlock.restrict(self.read_only, self.writable)

    def explained(self, output: str) -> str:
        """Return the end of a job's output, with a hint if Landlock refused it a write."""
        if self.read_only and "permission denied" in output.lower():
            return (
                f"{output} (A trial cannot write in the originals, or directly in a folder "
                "above them. Have it write elsewhere, or pass --unprotected.)"
            )
        return output
