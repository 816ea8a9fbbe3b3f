"""Saves a recording from a job that cleans the folder which holds it.

The folder is not made again while the job runs, as the job's own `mkdir` would then fail. The
recording goes on in a temporary folder, and is put back when the job has ended.
"""

import os
from contextlib import suppress

from memwhy.store import layout

DRAFT_SUFFIX = ".new"


class Refuge:
    def __init__(self, home: str) -> None:
        self.folder = self.home = home
        self._shelter: str | None = None
        # A removed file can be read for as long as it is open. By name: inode, descriptor.
        self._held: dict[str, tuple[int, int]] = {}
        self._missed: set[str] = set()

    @property
    def is_away(self) -> bool:
        return self._shelter is not None

    def _let_go(self, names: set[str]) -> None:
        for name in names & self._held.keys():
            os.close(self._held.pop(name)[1])

    def _hold(self, inodes: dict[str, int]) -> None:
        # A file that has just gone may be the first of a removal that is still under way.
        missed = self._held.keys() - inodes.keys()
        self._let_go(missed & self._missed)
        self._missed = missed
        for name, inode in inodes.items():
            if name not in self._held or self._held[name][0] != inode:
                with suppress(OSError):
                    fd = os.open(os.path.join(self.folder, name), os.O_RDONLY)
                    self._let_go({name})
                    self._held[name] = inode, fd

    def _files(self) -> dict[str, int]:
        try:
            with os.scandir(self.folder) as entries:
                return {e.name: e.inode() for e in entries if not e.name.endswith(DRAFT_SUFFIX)}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _copy_to(self, folder: str) -> None:
        import shutil  # only here: with tempfile, it would add 1 MiB to every recorder

        os.makedirs(folder, layout.OWNER_ONLY, exist_ok=True)
        for name in (layout.LOG, layout.MARKS, *self._held):
            layout.claim(folder, name)
        for name, (_, fd) in self._held.items():
            os.lseek(fd, 0, os.SEEK_SET)
            with open(fd, "rb", closefd=False) as old, open(f"{folder}/{name}", "wb") as new:
                shutil.copyfileobj(old, new)
        self.folder = folder

    def look(self) -> bool:
        """Returns whether the recording has been moved to a new `folder`."""
        if layout.LOG in (files := self._files()):
            self._hold(files)
            return False
        import tempfile

        # /tmp may be memory, and is emptied by a restart.
        parent = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
        self._shelter = tempfile.mkdtemp(prefix="memwhy-kept-", dir=parent)
        self._copy_to(os.path.join(self._shelter, *self.home.split(os.sep)[-2:]))
        self._hold(self._files())
        return True

    def go_home(self, is_shared: bool) -> None:
        """A run that hosts share keeps its name. Any other may have lost it to a later job."""
        if self._shelter is None:
            return
        import shutil

        self._hold(self._files())
        run, name = os.path.split(self.home)
        layout.make_folder(recording := os.path.dirname(run))
        if not layout.make_folder(run) and not is_shared and not os.path.isdir(self.home):
            run = layout.create_run(recording, None)
        if is_shared:
            os.makedirs(os.path.join(run, layout.PARTS), layout.OWNER_ONLY, exist_ok=True)
        self._copy_to(os.path.join(run, name))
        shutil.rmtree(self._shelter, ignore_errors=True)
        self._shelter = None
