"""Exports the timeline as a Perfetto trace: processes, their counters, marks and GPUs."""

import itertools
from typing import Any

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.runtime_heaps import live_of
from memwhy.model.recording import Process
from memwhy.model.report import Report
from memwhy.model.series import Series
from memwhy.render.description.report import CRASHES
from memwhy.render.mask import AnyMask

_EVENT = protos.TrackEvent


class _Trace:
    """Builds the trace's protobuf `message`. Tracks are referred to by their uuid."""

    def __init__(self) -> None:
        self.message = protos.Trace()
        self._uuids = itertools.count(1)

    def track(self, name: str, parent: int | None = None, **fields: Any) -> int:
        """Add a track and return its uuid."""
        uuid = next(self._uuids)
        fields |= {"uuid": uuid, "name": name, "parent_uuid": parent}
        self.message.packet.add(track_descriptor=fields, trusted_packet_sequence_id=1)
        return uuid

    def event(self, track: int, time_s: float, kind: int, **fields: Any) -> None:
        self.message.packet.add(
            timestamp=max(0, int(time_s * 1e9)),
            trusted_packet_sequence_id=1,
            track_event={"track_uuid": track, "type": kind, **fields},
        )

    def counter(self, name: str, parent: int, series: Series, is_needed: bool = False) -> None:
        """Add a counter track of bytes. One that is always 0 is left out, unless `is_needed`."""
        if series.peak or is_needed:
            unit = {"unit": protos.CounterDescriptor.UNIT_SIZE_BYTES}
            track = self.track(name, parent, counter=unit)
            for time_s, size in zip(series.start_s.tolist(), series.high.tolist(), strict=True):
                self.event(track, time_s, _EVENT.TYPE_COUNTER, counter_value=int(size))

    def process(self, process: Process, label: str, host: int) -> int:
        """Add the process's track and counters under the `host` track, and return its uuid."""
        track = self.track(f"{label} (pid {process.pid})", host)
        self.event(track, process.start_s, _EVENT.TYPE_SLICE_BEGIN, name=label)
        if death := CRASHES.get(process.signal or 0):
            self.event(track, process.end_s, _EVENT.TYPE_INSTANT, name=death)
        self.event(track, process.end_s, _EVENT.TYPE_SLICE_END)
        self.counter("rss", track, process.rss)
        if "rss-only" not in process.gaps:
            self.counter("anonymous", track, process.memory.anonymous)
            self.counter("file", track, process.memory.file)
            self.counter("shared", track, process.memory.shared)
            self.counter("swapped", track, process.memory.swapped)
        self.counter("pss", track, process.detail.pss)
        for heap in runtimes.heaps_of(process):
            self.counter(heap.words, track, heap.resident)
            self.counter(f"{heap.words} in use", track, live_of(heap))
        return track


def is_own(path: str) -> bool:
    """True if the file starts as this export does, with a host's track and its "whole job"
    counter."""
    with open(path, "rb") as file:
        start = file.read(1024)
    return start.startswith(b"\n") and b"\x12\x09whole job" in start


def export(job: Job, report: Report, mask: AnyMask) -> bytes:
    trace = _Trace()
    for host in job.recording.hosts:
        track = trace.track(host.name)
        trace.counter("whole job", track, host.job.total, is_needed=True)
        for time_s, name in host.marks:
            trace.event(track, time_s, _EVENT.TYPE_INSTANT, name=mask.mark(name))
        tracks = {p.id: trace.process(p, mask.text(p.label), track) for p in host.processes}
        for gpu in host.gpus:
            trace.counter(gpu.label, track, gpu.used)
            for id_, series in gpu.held.items():
                trace.counter(gpu.label, tracks[id_], series)
    return bytes(trace.message.SerializeToString())
