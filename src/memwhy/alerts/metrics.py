"""Publishes the verdict so far as Prometheus metrics, over HTTP or in a file for node_exporter.

No label holds the job's data, and the number of series is bounded.
"""

import os
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from http.server import ThreadingHTTPServer
from typing import get_args

from prometheus_client import CollectorRegistry, MetricsHandler, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from memwhy.alerts.causes import name_of
from memwhy.alerts.live_status import LiveStatus
from memwhy.model.report import Verdict
from memwhy.render.text import printable

# A client that connects and says nothing gives its thread back after this long.
REQUEST_WAIT_S = 10
MOST_HOLDERS, MOST_LABEL_CHARS = 10, 120


def _holders_of(status: LiveStatus) -> tuple[dict[str, float], dict[str, float]]:
    """Return the growth rates of the fastest holders that are problems, and the lengths of those
    that are containers. Both are by the holder's name in the code."""
    rates, entries = defaultdict[str, float](float), dict[str, float]()
    for finding in status.growing:
        for holder in (each for each in finding.holders if each.state != "unsure"):
            name = printable(name_of(holder) or holder.state)[:MOST_LABEL_CHARS]
            rates[name] += holder.share * (finding.bytes_per_second or 0)
            if (count := status.entries_of(holder)) is not None:
                entries[name] = max(count, entries.get(name, 0))
    shown = sorted(rates, key=rates.__getitem__, reverse=True)[:MOST_HOLDERS]
    return {x: rates[x] for x in shown}, {x: entries[x] for x in shown if x in entries}


class Metrics(Collector):
    """Writes the metrics to `file`, unless that is empty, and serves them on `listener`, if
    given."""

    def __init__(self, file: str, listener: socket.socket | None) -> None:
        self._status: LiveStatus | None = None
        self._file = file
        # node_exporter refuses a series that two of its files both have.
        name = os.fsencode(os.path.basename(file)).decode(errors="replace")
        self._labels = {"service": name.removesuffix(".prom")} if file else {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._server = self._serve(listener) if listener else None

    def _serve(self, listener: socket.socket) -> ThreadingHTTPServer:
        handler = MetricsHandler.factory(self._registry)
        handler.timeout = REQUEST_WAIT_S  # type: ignore[attr-defined]
        server = ThreadingHTTPServer(("", 0), handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server

    def _gauge(self, name: str, text: str, values: dict[str, float], by: str) -> GaugeMetricFamily:
        """Return a gauge with one sample for each value, under the label `by`."""
        family = GaugeMetricFamily(f"memwhy_{name}", text)
        for label, value in values.items():
            family.add_sample(family.name, self._labels | ({by: label} if by else {}), value)
        return family

    def _single(self, name: str, text: str, value: float | None) -> GaugeMetricFamily:
        """Return a gauge with one sample, or with none if the value is unknown."""
        return self._gauge(name, text, {} if value is None else {"": value}, "")

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status
        verdict = status.report.verdict if status else "inconclusive"
        verdicts = {each: float(each == verdict) for each in get_args(Verdict)}
        yield self._gauge("verdict", "1 for the verdict so far.", verdicts, "verdict")
        yield self._single(
            "recording", "1 while the job is recorded.", not status or status.is_live
        )
        if not status:
            return
        kinds = Counter[str]()
        for part in status.parts:
            kinds[part.kind] += part.bytes
        yield self._gauge("memory_bytes", "The job's memory now, by kind.", dict(kinds), "kind")
        rate = sum(each.bytes_per_second or 0 for each in status.growing if each.memory != "gpu")
        yield self._single(
            "growth_bytes_per_second",
            "The growth that is a problem, and 0 if there is none.",
            None if verdict == "inconclusive" else rate,
        )
        text = "The job's GPU memory now: tensors, a framework's cache, and other."
        yield self._gauge("gpu_memory_bytes", text, status.gpu_parts, "kind")
        rate = sum(each.bytes_per_second or 0 for each in status.growing if each.memory == "gpu")
        yield self._single(
            "gpu_growth_bytes_per_second",
            "The growth of GPU memory that is a problem, and 0 if there is none.",
            rate if status.gpu_parts and verdict != "inconclusive" else None,
        )
        is_safe = verdict != "inconclusive" and status.seconds_to_limit is None
        yield self._single(
            "seconds_to_limit",
            "When that growth reaches the nearest limit, and +Inf if it reaches none.",
            float("inf") if is_safe else status.seconds_to_limit,
        )
        yield self._single(
            "detection_floor_bytes_per_second",
            "While healthy, the slowest steady leak that would have shown.",
            status.report.detection_floor_bytes_per_second,
        )
        rates, entries = _holders_of(status)
        text = "The growth of each holder that is a problem."
        yield self._gauge("holder_growth_bytes_per_second", text, rates, "holder")
        text = "Its entries, in the process that has most."
        yield self._gauge("holder_entries", text, entries, "holder")
        yield self._single(
            "last_reading_timestamp_seconds", "The latest reading behind these.", status.read_wall_s
        )

    def publish(self, status: LiveStatus | None) -> None:
        """Show this status from now on. None means that there is no verdict yet."""
        self._status = status
        if self._file:
            write_to_textfile(self._file, self._registry)

    def close(self) -> None:
        """Stop serving, which frees the port for the service's next start."""
        if self._server:
            self._server.socket.shutdown(socket.SHUT_RDWR)  # which wakes its thread
            self._server.shutdown()
