"""Builds each test program once a session, however many tests and workers want it."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

# Where the session keeps what it has built. conftest.py sets it.
cache = None


def build_into(folder, command_for):
    """Put into `folder` the files that the command `command_for(place)` writes into `place`.

    A command is run again only if its words differ, or the contents of a `Path` among them.
    """
    words = command_for(Path("place"))
    inputs = [each.read_bytes() for each in words if isinstance(each, Path) and each.is_file()]
    place = cache / hashlib.sha256(repr((words, inputs)).encode()).hexdigest()[:16]
    place.mkdir(parents=True, exist_ok=True)
    with open(place.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ready := place.with_suffix(".ready")).exists():
            subprocess.run(command_for(place), check=True)
            ready.touch()
    for path in place.iterdir():
        # An earlier build of that name may still be mapped by a process.
        (folder / path.name).unlink(missing_ok=True)
        shutil.copy(path, folder)
