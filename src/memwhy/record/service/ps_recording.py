"""Makes the recording that `memwhy ps` reports on: one reading of each process, on two cores.

smaps are read first. PSS divides each page among the processes that map it, so every library that
memwhy had already loaded would make its other users seem smaller. A forked child then writes the
recording, while this process imports the report's code.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from memwhy.probes.read_ahead import read_smaps
from memwhy.record.processes.process_filter import ProcessFilter


def _run_in_parallel(in_child: Callable[[], None], in_parent: Callable[[], None]) -> None:
    """Call `in_child` in a fork while `in_parent` runs here. The child's errors are not reported.
    If the fork fails, neither is called."""
    try:
        child = os.fork()
    except OSError:
        return
    if not child:
        try:
            in_child()
        finally:
            os._exit(0)
    try:
        in_parent()
    finally:
        with suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(child, 0)


def record(
    pids: Sequence[int], name: str | None, folder: str, meanwhile: Callable[[], None]
) -> str:
    """Record the processes that `pids` or the pattern `name` select, and return the path of the
    recording, which is inside `folder`. `meanwhile` may be called while that work goes on."""
    chosen = ProcessFilter(pids, name).running()
    smaps = read_smaps(list(chosen))
    recording = f"{folder}/whole"

    def write_recording() -> None:
        from memwhy.record.processes.selection import Selection
        from memwhy.record.service import attached
        from memwhy.store import layout

        selection = Selection(pids, name, None, with_children=False, among=chosen)
        draft = f"{folder}/{os.getpid()}"
        attached.record_once(selection, layout.create_recorder_folder(draft, None), smaps)
        os.rename(draft, recording)

    if chosen and len(smaps) == len(chosen):
        _run_in_parallel(write_recording, meanwhile)
    if not os.path.exists(recording):
        write_recording()  # if the child failed, the same error is raised here and reported
    return recording
