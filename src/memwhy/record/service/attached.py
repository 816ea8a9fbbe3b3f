"""Records processes that already run. Unless a profiler is asked for, it only reads /proc."""

import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from memwhy.record.collectors.collector import Collector
from memwhy.record.collectors.dask import DaskWorkers
from memwhy.record.collectors.gpus import Gpus
from memwhy.record.collectors.runtime_gauges import Runtimes
from memwhy.record.launch.signal_wait import wait_for_signal
from memwhy.record.processes.selection import Selection
from memwhy.record.service.recorder import Recorder, Settings, prepare_process

# Without --for, a service gets this long to come back before the watch ends.
RESTART_WAIT_S = 5
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# The other collectors need a tracer, the process's memory or a second poll. `ps` has none of these,
# and is quicker for not importing them.
PS_COLLECTORS = (Runtimes, DaskWorkers, Gpus)


def _recorder(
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
    prepare_process()
    first = next(iter(selection.members.values()))
    given = Settings(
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
    return Recorder(given, selection, selection.limited_by(), collectors)


def watch(
    selection: Selection,
    folder: str,
    for_s: float | None,
    limit_bytes: int | None,
    holders: bool,
    max_size_bytes: int | None,
    allowed: Mapping[str, int],
    when_news: Callable[[], None] | None = None,
    profilers: Collection[str] = (),
) -> None:
    """Ends when the time is up, the processes have gone, or a signal says so."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
    from memwhy.record.collectors.registry import COLLECTORS

    options = limit_bytes, holders, max_size_bytes, allowed, profilers
    recorder = _recorder(selection, folder, "watch", COLLECTORS, *options)
    end = selection.started + for_s if for_s else float("inf")
    patience_s = (for_s or RESTART_WAIT_S) if selection.takes_newcomers else 0
    last_seen = time.monotonic()
    while (now := time.monotonic()) < end and (selection.members or now - last_seen < patience_s):
        last_seen = now if selection.members else last_seen
        sleep_s = recorder.step()
        if when_news and recorder.take_news():
            when_news()
        if wait_for_signal(_ENDING, min(sleep_s, end - now)):
            break
    recorder.last_look()
    recorder.finish()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def look_once(selection: Selection, folder: str, smaps: Mapping[int, bytes] | None = None) -> None:
    _recorder(selection, folder, "ps", PS_COLLECTORS).look_once(smaps)
