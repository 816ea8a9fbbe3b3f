"""Rescues a recording from a job that deletes the folder which holds it, as `make clean` may.

The recorder keeps each file of the recording open, so that it can still be read once deleted. The
folder is not recreated while the job runs, as the job's own `mkdir` would then fail. The recording
goes on in a temporary folder, and is put back when the job has ended.
"""

import os
from contextlib import suppress

from memwhy.store import layout

DRAFT_SUFFIX = ".new"


class RecordingRescue:
    """Guards one recorder's folder. `home` is where it belongs, and `folder` where it is now."""

    def __init__(self, home: str) -> None:
        self.folder = self.home = home
        self._temporary: str | None = None
        # The inode and descriptor of each open file, by name.
        self._open_files: dict[str, tuple[int, int]] = {}
        # The open files that the last listing lacked.
        self._missing: set[str] = set()

    @property
    def is_displaced(self) -> bool:
        """Whether the recording is in a temporary folder."""
        return self._temporary is not None

    def _close(self, names: set[str]) -> None:
        for name in names & self._open_files.keys():
            os.close(self._open_files.pop(name)[1])

    def _keep_open(self, inodes: dict[str, int]) -> None:
        """Open the files that are new or replaced, and close those that are gone for good."""
        # A file that has just gone may be the first of an `rm -r` that is still under way, so it is
        # closed only when a second listing lacks it too.
        missing = self._open_files.keys() - inodes.keys()
        self._close(missing & self._missing)
        self._missing = missing
        for name, inode in inodes.items():
            if name not in self._open_files or self._open_files[name][0] != inode:
                with suppress(OSError):
                    fd = os.open(os.path.join(self.folder, name), os.O_RDONLY)
                    self._close({name})
                    self._open_files[name] = inode, fd

    def _list_files(self) -> dict[str, int]:
        """Return the inode of each file in the folder, by name."""
        try:
            with os.scandir(self.folder) as entries:
                return {e.name: e.inode() for e in entries if not e.name.endswith(DRAFT_SUFFIX)}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _copy_to(self, folder: str) -> None:
        """Copy every open file into `folder`, which becomes the recording's folder."""
        import shutil  # only here: with tempfile, it would add 1 MiB to every recorder

        os.makedirs(folder, layout.OWNER_ONLY, exist_ok=True)
        for name in (layout.LOG, layout.MARKS, *self._open_files):
            layout.claim(folder, name)
        for name, (_, fd) in self._open_files.items():
            os.lseek(fd, 0, os.SEEK_SET)
            with open(fd, "rb", closefd=False) as old, open(f"{folder}/{name}", "wb") as new:
                shutil.copyfileobj(old, new)
        self.folder = folder

    def check(self) -> bool:
        """Check that the recording is still there. If not, restore it in a new `folder`, and return
        True."""
        if layout.LOG in (files := self._list_files()):
            self._keep_open(files)
            return False
        import tempfile

        # /tmp may be a tmpfs, and is emptied by a reboot.
        parent = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
        self._temporary = tempfile.mkdtemp(prefix="memwhy-kept-", dir=parent)
        self._copy_to(os.path.join(self._temporary, *self.home.split(os.sep)[-2:]))
        self._keep_open(self._list_files())
        return True

    def move_back(self, is_shared: bool) -> None:
        """Move a rescued recording back. A run that hosts share keeps its name. Any other run gets
        a new one if a later job has taken it."""
        if self._temporary is None:
            return
        import shutil

        self._keep_open(self._list_files())
        run, name = os.path.split(self.home)
        layout.make_folder(recording := os.path.dirname(run))
        if not layout.make_folder(run) and not is_shared and not os.path.isdir(self.home):
            run = layout.create_run(recording, None)
        if is_shared:
            os.makedirs(os.path.join(run, layout.PARTS), layout.OWNER_ONLY, exist_ok=True)
        self._copy_to(os.path.join(run, name))
        shutil.rmtree(self._temporary, ignore_errors=True)
        self._temporary = None
