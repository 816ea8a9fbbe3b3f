"""Keeps a recording with the default name out of the working directory until its job has ended.

A job may need that directory to be empty, or may pack up all that is in it. So the recording is
written in a staging area, and moved afterwards. The area must last as long as the working directory
does, so that the recording survives if memwhy is killed with its job or its container.

`home` below is the working directory in which a recording belongs. The supervisor imports this
module before the job starts, so it may import only cheap ones.
"""

import os
import stat
from zlib import crc32

from memwhy.store import layout

# An unlocked run may be waiting for its recorder to start. After this long it is abandoned.
ABANDONED_AFTER_S = 60


def _state_root() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    return f"{state if os.path.isabs(state) else os.path.expanduser('~/.local/state')}/memwhy"


def _sibling_folder_name() -> str:
    return f".memwhy-{os.geteuid()}-staged"


def _staging_areas(home: str) -> list[str]:
    """Return the possible staging folders for `home`, best first. Those inside it come last."""
    roots = [_state_root()] if os.path.isabs(_state_root()) else []
    roots += [f"{parent}/memwhy-{os.geteuid()}-staged" for parent in ("/var/tmp", "/tmp")]
    roots += [os.path.join(os.path.dirname(home), _sibling_folder_name())]
    name = f"{crc32(os.fsencode(home)):08x}"
    inside = home.rstrip("/") + "/"
    roots.sort(key=lambda root: os.path.realpath(root).startswith(inside))
    return [f"{root}/{name}" for root in roots]


def _is_private(folder: str) -> bool:
    """Whether this is a real directory, not a symlink, that only the current user can enter."""
    status = os.lstat(folder)
    return (
        stat.S_ISDIR(status.st_mode)
        and status.st_uid == os.geteuid()
        and not status.st_mode & 0o077
    )


def _device_of(path: str) -> int:
    """Return the device of a path, or of its nearest ancestor that exists."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.stat(path).st_dev


def _lasts_as_long(root: str, home: str) -> bool:
    """Whether files under `root` will outlive a kill just as those in `home` would.

    That holds on the same file system. It holds for the user's state folder too, unless that is on
    a root file system with no block device, as in a container.
    """
    device = _device_of(root)
    is_containers = device == _device_of("/") and not os.major(device)
    return device == _device_of(home) or (root == _state_root() and not is_containers)


def place_for(name: str) -> str | None:
    """Return the staging path for the recording that is to be `name` in the working directory.

    None means that there is no safe staging area, or that the recording could not be moved in
    later.
    """
    try:
        home = os.getcwd()
    except OSError:
        return None
    for area in _staging_areas(home) if os.access(home, os.W_OK | os.X_OK) else ():
        try:
            if not _lasts_as_long(os.path.dirname(area), home):
                continue
            os.makedirs(os.path.dirname(area), layout.OWNER_ONLY, exist_ok=True)
            if _is_private(os.path.dirname(area)):
                os.makedirs(area, layout.OWNER_ONLY, exist_ok=True)
                return os.path.join(area, name)
        except OSError:
            continue
    return None


def staged_for(home: str) -> list[str]:
    """Return the staged recordings that belong in `home`."""
    found = []
    for area in _staging_areas(home):
        try:
            if _is_private(os.path.dirname(area)):
                found += [os.path.join(area, name) for name in sorted(os.listdir(area))]
        except OSError:
            continue
    return found


def remove_if_empty(recording: str) -> None:
    """Remove a staged recording that has no run left, and its area if that is then empty."""
    try:
        if os.path.isdir(recording) and os.listdir(recording) == [layout.GITIGNORE]:
            os.unlink(os.path.join(recording, layout.GITIGNORE))
            os.rmdir(recording)
        os.rmdir(area := os.path.dirname(recording))
        if os.path.basename(os.path.dirname(area)) == _sibling_folder_name():
            os.rmdir(os.path.dirname(area))
    except OSError:
        pass


def move_run(run: str, home: str) -> str:
    """Move a staged run into `home`, and return its path.

    If the move fails, as on a full disk, the run stays whole where it was.
    """
    import shutil

    from memwhy.errors import MemwhyError

    recording, target = os.path.dirname(run), None
    try:
        if not os.path.isdir(home):  # the job removed it, and may rely on its being gone
            return run
        target = layout.create_run(os.path.join(home, os.path.basename(recording)), None)
        try:
            os.unlink(os.path.join(target, layout.GITIGNORE))
            os.rename(run, target)
        except OSError:  # another file system
            shutil.copytree(run, target, dirs_exist_ok=True)
            shutil.rmtree(run, ignore_errors=True)
    except (OSError, MemwhyError):
        if target:
            shutil.rmtree(target, ignore_errors=True)
        return run
    remove_if_empty(recording)
    return target


def move_abandoned(home: str) -> None:
    """Move in this host's earlier runs whose supervisor and recorder were both killed."""
    import glob
    import time

    from memwhy.store.coverage import is_held

    for recording in staged_for(home):
        for folder in glob.glob(f"{glob.escape(recording)}/run-*/{layout.recorder_prefix()}*"):
            try:
                is_old = time.time() - os.stat(folder).st_mtime > ABANDONED_AFTER_S
                if is_old and is_held(folder) is False:
                    move_run(os.path.dirname(folder), home)
            except OSError:
                continue
