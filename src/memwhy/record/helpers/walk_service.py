"""The main loop of the helper process that scans heaps. `walker.py` has the messages and the
recorder's side.

The helper serves one request at a time. In between, it polls the lengths of the containers that it
has found to grow.
"""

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
from memwhy.holders.objects.python.stacks import IMPORT_FILE, is_loading
from memwhy.holders.sources.memory import Unreadable
from memwhy.record.helpers.walker import (
    MAX_MESSAGE_BYTES,
    ContainerLengths,
    DropRequest,
    LengthReading,
    ScanOutcome,
    ScanRequest,
    ScanResult,
)
from memwhy.record.launch.trim import give_back_free_memory

# Lengths are polled at this interval, or more seldom to stay within this share of a core.
POLL_S, POLL_CPU_SHARE = 1.0, 0.001
MAX_SCAN_CPU_S = 900  # a scan that takes longer ends the helper
# A job that never stops importing is scanned all the same, after this many tries.
MAX_POSTPONEMENTS = 60
MAX_SERIES = 64  # the most containers of one process whose lengths are recorded


class _OpenSubject:
    """One heap, or one GPU's tensors, with all that earlier scans have learned of it."""

    def __init__(self, request: ScanRequest, memory_fd: int) -> None:
        self.inquiry = Inquiry(
            request.pid, request.table, memory_fd, request.folder, request.device
        )
        self._series: dict[int, int] = {}  # each container's series number, by its address
        self._readings: dict[int, LengthReading] = {}  # the latest, by series number
        self._next_series = 0
        self._module_count = self._postponements = 0

    def _gains_modules(self, roots: Roots) -> bool:
        """Whether the process is still loading modules. A job whose work runs inside an import
        loads no more of them, and so is not."""
        files = (file for thread in roots.threads for file in roots.files_of(thread))
        if roots.threads and not any(file.startswith(IMPORT_FILE) for file in files):
            return False
        before, self._module_count = self._module_count, len(roots.modules)
        return before != self._module_count or not self._module_count

    def _postponement(self, must_walk: bool) -> ScanOutcome | None:
        """Return the reason not to take a census now, if there is one."""
        roots = self.inquiry.python_roots()
        if roots is None:
            is_managed = not must_walk and managed_runtime(self.inquiry.libraries)
            return ScanOutcome.MANAGED if is_managed else None
        if self._postponements < MAX_POSTPONEMENTS and (
            self._gains_modules(roots) or is_loading(roots.files_of(roots.main_thread))
        ):
            self._postponements += 1
            self.inquiry.begin_anew()
            return ScanOutcome.STARTING
        return None

    def _series_of(self, container: int | None) -> int | None:
        """Return the number of the time series for a container's length, if it is polled."""
        if container is None or container not in self.inquiry.counts.watched:
            return None
        if container not in self._series and self._next_series < MAX_SERIES:
            self._series[container] = self._next_series
            self._next_series += 1
        return self._series.get(container)

    def _snapshot(self, request: ScanRequest) -> ScanResult:
        """Find what holds the memory now. The result has no snapshot if Python is still
        starting."""
        # Only the short-lived helper for snapshots pays for these imports.
        from memwhy.holders.peak import variables_of
        from memwhy.holders.shares import tensors_of

        inquiry, began_s, snapshot = self.inquiry, time.monotonic(), None
        if inquiry.device is not None:
            snapshot = tensors_of(inquiry, request.room_bytes)
        elif (roots := inquiry.python_roots()) and not self._gains_modules(roots):
            snapshot = variables_of(inquiry, request.room_bytes, request.started_ns)
        inquiry.memory.forget()
        return ScanResult(
            subject=request.subject,
            outcome=ScanOutcome.SNAPSHOT,
            span_s=(began_s, began_s),
            snapshot=snapshot,
        )

    def scan(self, request: ScanRequest) -> ScanResult:
        """Carry out one request. Raises `Unreadable`."""
        inquiry, self._next_series = self.inquiry, max(self._next_series, request.next_series)
        if request.is_snapshot:
            return self._snapshot(request)
        if outcome := self._postponement(request.must_walk):
            return ScanResult(subject=request.subject, outcome=outcome)
        inquiry.look(request.room_bytes, request.must_walk)
        counts = inquiry.counts
        scan_result = partial(
            ScanResult,
            subject=request.subject,
            counters=inquiry.device_counters,
            live_bytes=counts.censuses[-1].live_bytes,
            free_bytes=inquiry.free_bytes,
            has_other_malloc=inquiry.has_other_malloc(),
            is_conclusive=counts.has_enough_censuses and not inquiry.awaits_second_walk,
        )
        if not (answer := inquiry.answer):
            outcome = ScanOutcome.QUIET if counts.is_quiet else ScanOutcome.COUNTED
            return scan_result(
                outcome=ScanOutcome.WALKED if inquiry.awaits_second_walk else outcome
            )
        self._postponements = MAX_POSTPONEMENTS  # a later import is no start-up
        return scan_result(
            outcome=ScanOutcome.ANSWERED,
            span_s=answer.span_s,
            holders=answer.holders,
            series=[self._series_of(each) for each in answer.containers],
            allocations=answer.allocations,
            types=answer.types,
        )

    def lengths(self) -> dict[int, LengthReading]:
        """Return a reading for each series, and a last one for each whose container has gone."""
        self.inquiry.poll()
        watched = self.inquiry.counts.watched
        # Another container may come to have a dead one's address.
        self._series = {each: self._series[each] for each in self._series.keys() & watched.keys()}
        gone = {number: each._replace(is_gone=True) for number, each in self._readings.items()}
        self._readings = {
            number: LengthReading(watched[each].latest.entries, bool(watched[each].has_removals))
            for each, number in self._series.items()
        }
        return gone | self._readings


class _Service:
    """Serves the recorder on `connection`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._subjects: dict[int, _OpenSubject] = {}
        self._charged_s = 0.0  # the CPU time that is accounted for so far

    def _send(self, reply: ScanResult | ContainerLengths) -> None:
        self._connection.send(msgspec.json.encode(reply))

    def _drop(self, subject: int) -> None:
        if found := self._subjects.pop(subject, None):
            found.inquiry.close()

    def _scan(self, request: ScanRequest, fds: list[int]) -> None:
        """Scan and reply. `fds` has the descriptor of a new subject's memory."""
        signal.setitimer(signal.ITIMER_PROF, MAX_SCAN_CPU_S)  # its signal ends the helper
        try:
            if fds:
                self._subjects[request.subject] = _OpenSubject(request, fds[0])
            scan_result = self._subjects[request.subject].scan(request)
        except Unreadable as error:
            self._drop(request.subject)
            scan_result = ScanResult(
                subject=request.subject, outcome=ScanOutcome.FAILED, failure=error.cause
            )
        signal.setitimer(signal.ITIMER_PROF, 0)
        give_back_free_memory()
        scan_result.cpu_s = time.process_time() - self._charged_s
        self._charged_s += scan_result.cpu_s
        self._send(scan_result)

    def handle_request(self) -> bool:
        """Carry out one request. Return False once the recorder has gone."""
        message, fds, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE_BYTES, 1)
        match message and msgspec.json.decode(message, type=ScanRequest | DropRequest):
            case ScanRequest() as request:
                self._scan(request, fds)
            case DropRequest(subject):
                self._drop(subject)
        return bool(message)

    def poll(self) -> float:
        """Send the containers' lengths, and return how long to wait until the next time."""
        before_s = time.process_time()
        for number, subject in self._subjects.items():
            try:
                if readings := subject.lengths():
                    self._send(ContainerLengths(number, readings))
            except Unreadable:
                subject.inquiry.begin_anew()  # the process has ended, which the recorder sees too
        cpu_s = time.process_time() - before_s
        self._charged_s += cpu_s
        return max(POLL_S, cpu_s / POLL_CPU_SHARE)


def serve(connection: socket.socket) -> None:
    """Serve requests until the recorder closes the connection."""
    gc.freeze()  # so that the GC skips the loaded modules
    service, due_s = _Service(connection), 0.0
    while True:
        if time.monotonic() >= due_s:
            due_s = service.poll() + time.monotonic()
        has_request, _, _ = select.select([connection], [], [], max(0, due_s - time.monotonic()))
        if has_request and not service.handle_request():
            return
