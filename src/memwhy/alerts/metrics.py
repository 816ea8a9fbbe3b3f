"""The verdict so far as Prometheus metrics. No label holds a job's text, so all are bounded."""

import os
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import ThreadingHTTPServer
from typing import get_args

from prometheus_client import CollectorRegistry, MetricsHandler, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from memwhy.alerts.standing import Standing
from memwhy.model.report import Verdict

# A client that connects and says nothing gives its thread back after this long.
REQUEST_WAIT_S = 10


class Metrics(Collector):
    def __init__(self, file: str, listener: socket.socket | None) -> None:
        self._standing: Standing | None = None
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
        family = GaugeMetricFamily(f"memwhy_{name}", text)
        for label, value in values.items():
            family.add_sample(family.name, self._labels | ({by: label} if by else {}), value)
        return family

    def _single(self, name: str, text: str, value: float | None) -> GaugeMetricFamily:
        """What is unknown has no sample."""
        return self._gauge(name, text, {} if value is None else {"": value}, "")

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self._standing
        verdict = now.report.verdict if now else "inconclusive"
        verdicts = {each: float(each == verdict) for each in get_args(Verdict)}
        yield self._gauge("verdict", "1 for the verdict so far.", verdicts, "verdict")
        yield self._single("recording", "1 while the job is recorded.", not now or now.is_live)
        if not now:
            return
        kinds = Counter[str]()
        for part in now.parts:
            kinds[part.kind] += part.bytes
        yield self._gauge("memory_bytes", "The job's memory now, by kind.", dict(kinds), "kind")
        rate = sum(each.bytes_per_second or 0 for each in now.growing if each.memory != "gpu")
        yield self._single(
            "growth_bytes_per_second",
            "The growth that is a problem, and 0 if there is none.",
            None if verdict == "inconclusive" else rate,
        )
        is_safe = verdict != "inconclusive" and now.seconds_to_limit is None
        yield self._single(
            "seconds_to_limit",
            "When that growth reaches the nearest limit, and +Inf if it reaches none.",
            float("inf") if is_safe else now.seconds_to_limit,
        )
        yield self._single(
            "last_reading_timestamp_seconds", "The latest reading behind these.", now.read_wall_s
        )

    def publish(self, standing: Standing | None) -> None:
        self._standing = standing
        if self._file:
            write_to_textfile(self._file, self._registry)

    def close(self) -> None:
        """Frees the port for the service's next start."""
        if self._server:
            self._server.socket.shutdown(socket.SHUT_RDWR)  # which wakes its thread
            self._server.shutdown()
