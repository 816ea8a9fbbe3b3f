"""What grows in some processes over a stated time, by holder and by type."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from memwhy.holder import with_shares
from memwhy.holders.contents import managed_heap_of, room_bytes
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.memory import Unreadable
from memwhy.model.contents import ProcessGains
from memwhy.probes import proc

POLL_S = 1


def _gains(pid: int, inquiry: Inquiry) -> ProcessGains:
    answer, stat = inquiry.answer, proc.read_stat(pid)
    first, *_, last = inquiry.counts.censuses
    return ProcessGains(
        pid=pid,
        name=stat.name if stat else "",
        managed_heap=managed_heap_of(inquiry),
        rss_bytes=inquiry.resident_bytes()[0],
        seconds=last.time_s - first.time_s,
        gained_bytes=last.live_bytes - first.live_bytes,
        holders=with_shares(answer.holders if answer else ()),
        types=tuple(answer.types if answer else ()),
    )


@contextmanager
def _reading(pid: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        error.pid = pid
        raise


def gains_of(pids: Sequence[int], seconds: float) -> list[ProcessGains]:
    """Looks at each at the start, in the middle and at the end, and reports what gained in both
    halves. Raises `Unreadable`, with its `pid`."""
    with ExitStack() as stack:
        inquiries = {}
        for pid in pids:
            with _reading(pid):
                inquiries[pid] = stack.enter_context(Inquiry(pid))
        began_s = time.monotonic()
        for due_s in (began_s, began_s + seconds / 2, began_s + seconds):
            while (left_s := due_s - time.monotonic()) > 0:
                time.sleep(min(left_s, POLL_S))
                for pid, inquiry in inquiries.items():
                    with _reading(pid):
                        inquiry.poll()
            for pid, inquiry in inquiries.items():
                with _reading(pid):
                    inquiry.look(room_bytes())
        return [_gains(pid, inquiry) for pid, inquiry in inquiries.items()]
