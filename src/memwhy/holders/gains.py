"""Reports what grows in some processes over a given time: `memwhy ps --holders --for`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from memwhy.holder import with_shares
from memwhy.holders.contents import managed_heap_of, room_bytes
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.device_counters import pytorch_allocator, pytorch_counters
from memwhy.holders.sources.memory import Unreadable
from memwhy.model.contents import ProcessGains
from memwhy.probes import proc

# Between censuses, growing containers are read this often, to see if they ever lose entries.
POLL_S = 1


def _gains(pid: int, inquiry: Inquiry, *on_gpus: Inquiry) -> ProcessGains:
    answer, stat = inquiry.answer, proc.read_stat(pid)
    first, *_, last = inquiry.counts.censuses
    return ProcessGains(
        pid=pid,
        name=stat.name if stat else "",
        managed_heap=managed_heap_of(inquiry),
        rss_bytes=inquiry.memory.resident_bytes(),
        seconds=last.time_s - first.time_s,
        gained_bytes=last.live_bytes - first.live_bytes,
        holders=with_shares(answer.holders if answer else ()),
        types=tuple(answer.types if answer else ()),
        gpu_holders={x.device or 0: with_shares(x.answer.holders) for x in on_gpus if x.answer},
    )


def _inquiries(pid: int, stack: ExitStack) -> list[Inquiry]:
    """Return one inquiry for the heap, and one for each GPU on which PyTorch has memory."""
    inquiry = stack.enter_context(Inquiry(pid))
    inquiry.refresh()
    variable = pytorch_allocator(inquiry.libraries)
    counters = pytorch_counters(inquiry.memory, variable) if variable else ()
    return [inquiry, *(stack.enter_context(Inquiry(pid, device=x.device)) for x in counters)]


@contextmanager
def _reading(pid: int) -> Iterator[None]:
    """Add the pid to any `Unreadable` that is raised inside."""
    try:
        yield
    except Unreadable as error:
        error.pid = pid
        raise


def gains_of(pids: Sequence[int], seconds: float) -> list[ProcessGains]:
    """Look at each process at the start, in the middle and at the end of `seconds`, and return what
    grew in both halves. Raises `Unreadable`, with its `pid` set."""
    with ExitStack() as stack:
        inquiries = {}
        for pid in pids:
            with _reading(pid):
                inquiries[pid] = _inquiries(pid, stack)
        each = [(pid, inquiry) for pid, own in inquiries.items() for inquiry in own]
        began_s = time.monotonic()
        for due_s in (began_s, began_s + seconds / 2, began_s + seconds):
            while (left_s := due_s - time.monotonic()) > 0:
                time.sleep(min(left_s, POLL_S))
                for pid, inquiry in each:
                    with _reading(pid):
                        inquiry.poll()
            for pid, inquiry in each:
                with _reading(pid):
                    inquiry.look(room_bytes())
        return [_gains(pid, *own) for pid, own in inquiries.items()]
