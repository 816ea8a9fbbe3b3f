"""Records the one look of `ps`, on two cores.

smaps come first. The kernel divides each page among those that map it, so every library that
memwhy had loaded would make its other users seem smaller. The rest is left to a forked copy, while
this process loads what the report needs.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from memwhy.probes.read_ahead import read_smaps
from memwhy.record.processes.choice import Choice


def _side_by_side(in_copy: Callable[[], None], here: Callable[[], None]) -> None:
    """The copy says nothing, whatever happens to it. Without a copy, neither is called."""
    try:
        copy = os.fork()
    except OSError:
        return
    if not copy:
        try:
            in_copy()
        finally:
            os._exit(0)
    try:
        here()
    finally:
        with suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(copy, 0)


def record(
    pids: Sequence[int], name: str | None, folder: str, meanwhile: Callable[[], None]
) -> str:
    """Returns the recording, which is inside the folder."""
    chosen = Choice(pids, name).running()
    smaps = read_smaps(list(chosen))
    recording = f"{folder}/whole"

    def look() -> None:
        from memwhy.record.processes.selection import Selection
        from memwhy.record.service import attached
        from memwhy.store import layout

        selection = Selection(pids, name, None, with_children=False, among=chosen)
        draft = f"{folder}/{os.getpid()}"
        attached.look_once(selection, layout.create_recorder_folder(draft, None), smaps)
        os.rename(draft, recording)

    if chosen and len(smaps) == len(chosen):
        _side_by_side(look, meanwhile)
    if not os.path.exists(recording):
        look()  # what stopped the copy, if there was one, is reported from here
    return recording
