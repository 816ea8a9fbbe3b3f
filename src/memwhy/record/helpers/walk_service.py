"""The helper's side of `walker`."""

import gc
import select
import signal
import socket
import time
from functools import partial

import msgspec

from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.managed import managed_runtime
from memwhy.holders.objects.python.roots import Roots
from memwhy.holders.sources.memory import Unreadable
from memwhy.record.helpers.walker import MAX_MESSAGE_BYTES, Drop, Lengths, Look, Looked, Outcome
from memwhy.record.launch.trim import give_back_free_memory

POLL_S, POLL_CPU_SHARE = 1.0, 0.001
MAX_LOOK_CPU_S = 900
# A job that never stops importing is looked at all the same, after this many tries.
MAX_POSTPONEMENTS = 60
MAX_SERIES = 64


class _Subject:
    def __init__(self, order: Look, memory_fd: int) -> None:
        self.inquiry = Inquiry(order.pid, order.table, memory_fd, order.folder, order.device)
        self._series: dict[int, int] = {}  # by the address of a container
        self._next_series = 0
        self._modules = self._postponements = 0

    def _is_loading(self, roots: Roots) -> bool:
        """A job whose work runs inside an import loads no more modules, and is not starting."""
        if roots.threads and not roots.is_importing():
            return False
        before, self._modules = self._modules, len(roots.modules)
        return before != self._modules or not self._modules

    def _postponement(self, must_walk: bool) -> Outcome | None:
        roots = self.inquiry.python_roots()
        if roots is None:
            is_managed = not must_walk and managed_runtime(self.inquiry.libraries)
            return Outcome.MANAGED if is_managed else None
        if self._postponements < MAX_POSTPONEMENTS and self._is_loading(roots):
            self._postponements += 1
            self.inquiry.begin_anew()
            return Outcome.STARTING
        return None

    def _number(self, container: int | None) -> int | None:
        if container is None or container not in self.inquiry.counts.watched:
            return None
        if container not in self._series and self._next_series < MAX_SERIES:
            self._series[container] = self._next_series
            self._next_series += 1
        return self._series.get(container)

    def _snapshot(self, order: Look) -> Looked:
        # Only the short-lived helper for snapshots pays for these imports.
        from memwhy.holders.peak import variables_of
        from memwhy.holders.shares import tensors_of

        inquiry, began_s, snapshot = self.inquiry, time.monotonic(), None
        if inquiry.device is not None:
            snapshot = tensors_of(inquiry, order.room_bytes)
        elif (roots := inquiry.python_roots()) and not self._is_loading(roots):
            snapshot = variables_of(inquiry, order.room_bytes, order.started_ns)
        inquiry.memory.forget()
        return Looked(
            subject=order.subject,
            outcome=Outcome.SNAPSHOT,
            span_s=(began_s, began_s),
            snapshot=snapshot,
        )

    def look(self, order: Look) -> Looked:
        inquiry, self._next_series = self.inquiry, max(self._next_series, order.next_series)
        if order.is_snapshot:
            return self._snapshot(order)
        if outcome := self._postponement(order.must_walk):
            return Looked(subject=order.subject, outcome=outcome)
        inquiry.look(order.room_bytes, order.must_walk)
        counts = inquiry.counts
        looked = partial(
            Looked,
            subject=order.subject,
            counters=inquiry.device_counters,
            live_bytes=counts.censuses[-1].live_bytes,
            free_bytes=inquiry.free_bytes,
            is_conclusive=counts.has_enough_censuses and not inquiry.awaits_second_walk,
        )
        if not (answer := inquiry.answer):
            outcome = Outcome.QUIET if counts.is_quiet else Outcome.COUNTED
            return looked(outcome=Outcome.WALKED if inquiry.awaits_second_walk else outcome)
        self._postponements = MAX_POSTPONEMENTS  # a later import is no start-up
        return looked(
            outcome=Outcome.ANSWERED,
            span_s=answer.span_s,
            holders=answer.holders,
            series=[self._number(each) for each in answer.containers],
            allocations=answer.allocations,
            types=answer.types,
        )

    def lengths(self) -> list[tuple[int, int, bool]]:
        self.inquiry.poll()
        watched = self.inquiry.counts.watched
        # Another container may come to have a dead one's address.
        self._series = {each: self._series[each] for each in self._series.keys() & watched.keys()}
        return [
            (number, watched[each].latest.entries, bool(watched[each].has_removals))
            for each, number in self._series.items()
        ]


class _Service:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._subjects: dict[int, _Subject] = {}
        self._charged_s = 0.0

    def _send(self, reply: Looked | Lengths) -> None:
        self._connection.send(msgspec.json.encode(reply))

    def _drop(self, subject: int) -> None:
        if found := self._subjects.pop(subject, None):
            found.inquiry.close()

    def _look(self, order: Look, fds: list[int]) -> None:
        signal.setitimer(signal.ITIMER_PROF, MAX_LOOK_CPU_S)  # its signal ends the helper
        try:
            if fds:
                self._subjects[order.subject] = _Subject(order, fds[0])
            looked = self._subjects[order.subject].look(order)
        except Unreadable as error:
            self._drop(order.subject)
            looked = Looked(subject=order.subject, outcome=Outcome.FAILED, failure=error.cause)
        signal.setitimer(signal.ITIMER_PROF, 0)
        give_back_free_memory()
        looked.cpu_s = time.process_time() - self._charged_s
        self._charged_s += looked.cpu_s
        self._send(looked)

    def obey(self) -> bool:
        """Carries out one order. False once the recorder has gone."""
        message, fds, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE_BYTES, 1)
        match message and msgspec.json.decode(message, type=Look | Drop):
            case Look() as order:
                self._look(order, fds)
            case Drop(subject):
                self._drop(subject)
        return bool(message)

    def poll(self) -> float:
        """Returns how long to wait until the next time."""
        before_s = time.process_time()
        for number, subject in self._subjects.items():
            try:
                if readings := subject.lengths():
                    self._send(Lengths(number, readings))
            except Unreadable:
                subject.inquiry.begin_anew()  # it has ended, which the recorder sees too
        cpu_s = time.process_time() - before_s
        self._charged_s += cpu_s
        return max(POLL_S, cpu_s / POLL_CPU_SHARE)


def serve(connection: socket.socket) -> None:
    gc.freeze()  # so that collections pass over the modules
    service, due_s = _Service(connection), 0.0
    while True:
        if time.monotonic() >= due_s:
            due_s = service.poll() + time.monotonic()
        has_order, _, _ = select.select([connection], [], [], max(0, due_s - time.monotonic()))
        if has_order and not service.obey():
            return
