"""Records processes that are already running, for `memwhy watch` and `memwhy ps`.

There is no tracer and no supervisor. Unless a profiler is asked for, only /proc is read.
"""

import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from memwhy.record.collectors.collector import Collector
from memwhy.record.collectors.dask import DaskWorkers
from memwhy.record.collectors.gpus import Gpus
from memwhy.record.collectors.runtime_gauges import Runtimes
from memwhy.record.launch.signal_wait import wait_for_signal
from memwhy.record.processes.selection import Selection
from memwhy.record.service.recorder import Recorder, prepare_process
from memwhy.record.service.settings import Settings

# Without --for, a service gets this long to come back before the watch ends.
RESTART_WAIT_S = 5
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# The other collectors need a tracer, the process's memory or a second poll. `ps` has none of these,
# and is quicker for not importing them.
PS_COLLECTORS = (Runtimes, DaskWorkers, Gpus)


def _create_recorder(
    selection: Selection,
    folder: str,
    mode: str,
    collectors: Iterable[type[Collector]],
    limit_bytes: int | None = None,
    holders: bool = False,
    max_size_bytes: int | None = None,
    allowed: Mapping[str, int] | None = None,
    profilers: Collection[str] = (),
) -> Recorder:
    """Return a recorder of the selected processes that writes into `folder`."""
    prepare_process()
    first = next(iter(selection.members.values()))
    settings = Settings(
        folder=folder,
        mode=mode,
        command=first.info.command,
        limit_bytes=limit_bytes,
        allowed=dict(allowed or {}),
        holders=holders,
        profilers=list(profilers),
        max_size_bytes=max_size_bytes,
        started=selection.started,
        started_wall=time.time() - time.monotonic() + selection.started,
    )
    return Recorder(settings, selection, selection.limited_by(), collectors)


def watch(
    selection: Selection,
    folder: str,
    for_s: float | None,
    limit_bytes: int | None,
    holders: bool,
    max_size_bytes: int | None,
    allowed: Mapping[str, int],
    on_verdict_wanted: Callable[[], None] | None = None,
    profilers: Collection[str] = (),
) -> None:
    """Record until `for_s` is up, the processes have gone, or a signal asks to stop.

    `on_verdict_wanted` is called whenever something has happened that may change the verdict.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    from memwhy.record.collectors.registry import COLLECTORS

    options = limit_bytes, holders, max_size_bytes, allowed, profilers
    recorder = _create_recorder(selection, folder, "watch", COLLECTORS, *options)
    end = selection.started + for_s if for_s else float("inf")
    restart_wait_s = (for_s or RESTART_WAIT_S) if selection.accepts_new_processes else 0
    last_seen = time.monotonic()
    while (now := time.monotonic()) < end and (
        selection.members or now - last_seen < restart_wait_s
    ):
        last_seen = now if selection.members else last_seen
        sleep_s = recorder.step()
        if on_verdict_wanted and recorder.take_verdict_request():
            on_verdict_wanted()
        if wait_for_signal(_STOP_SIGNALS, min(sleep_s, end - now)):
            break
    recorder.ending.last_poll()
    recorder.ending.finish()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def record_once(
    selection: Selection, folder: str, smaps: Mapping[int, bytes] | None = None
) -> None:
    """Record one reading of each selected process. `smaps` has files already read, by pid."""
    _create_recorder(selection, folder, "ps", PS_COLLECTORS).record_once(smaps)
