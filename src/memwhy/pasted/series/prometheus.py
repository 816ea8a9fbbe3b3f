"""Prometheus: the JSON replies of `query` and `query_range`, what `promtool query` prints of
them, and the lines of a `/metrics` page."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.evidence import MAX_PROCESSES, Reader
from memwhy.pasted.moments import from_epoch
from memwhy.pasted.series.choice import add_columns
from memwhy.pasted.series.columns import Column, as_given
from memwhy.pasted.series.labels import LABEL, who_of, without_sums
from memwhy.pasted.series.meanings import Meaning, meaning_of
from memwhy.pasted.unclear import Unclear

_VALUE = r"(\d[\d.]*(?:e[-+]?\d+)?|NaN)"
_AT = r"(?: @?\[?(\d{9,13}(?:\.\d+)?)\]?)"
_METRIC = re.compile(rf"([a-z_:][\w:]*)?(?:\{{(.*)\}})?( =>)?(?: {_VALUE}{_AT}?)?", re.IGNORECASE)
_SAMPLE = re.compile(rf"{_VALUE} @\[?(\d{{9,13}}(?:\.\d+)?)\]?")
_TYPED = re.compile(r"\b([a-z_]*(?:memory|_mem_)\w*)", re.IGNORECASE)
_OPENING = re.compile(r'[\[{]\s*(?:$|[{"])')
# DCGM's names have no unit.
_NAMES = {"DCGM_FI_DEV_FB_USED": "gpu_used_mib", "DCGM_FI_DEV_FB_FREE": "gpu_free_mib"}

Labels = tuple[tuple[str, str], ...]


def _results(reply: Any) -> list[Any]:
    """`jq` may have taken off the outer layers."""
    for key in ("data", "result"):
        reply = reply.get(key, reply) if isinstance(reply, dict) else reply
    return reply if isinstance(reply, list) else [reply]


def _meaning(labels: dict[str, str]) -> Meaning:
    name = labels.get("__name__", "value")
    meaning = meaning_of(_NAMES.get(name, name))
    is_counter = name.endswith(("_total", "_count", "_sum", "_bucket", "_seconds"))
    if is_counter or (meaning.kind == "unknown" and "__name__" in labels):
        meaning = replace(meaning, kind="other", is_total=False)
    if "resource" in labels:  # kube-state-metrics has one name for every resource
        is_limit = labels["resource"] == "memory" and meaning.kind == "limit"
        meaning = replace(meaning, kind="limit" if is_limit else "other", unit="bytes")
    if meaning.gpu is not None:
        meaning = replace(meaning, gpu=labels.get("gpu", ""))
    # The other words of a metric's name are its exporter's, and say nothing of whose it is.
    return replace(meaning, owner="", rank=meaning.rank + 0.5 * bool(meaning.owner))


class Prometheus(Reader):
    cues = ('"metric"', '"resulttype"', '"errortype"', "_bytes", " @[0", " @0", "dcgm_fi")

    def begin(self) -> None:
        self._series: dict[Labels, list[Any]] = defaultdict(list)
        self._stamped: dict[Labels, list[int | None]] = defaultdict(list)
        self._open: Labels | None = None
        self._line = 0
        self._whole = "\n".join(self.text.lines) if self.text.has('"metric"', 'type"') else ""
        self._starts = np.cumsum([0, *map(len, self.text.lines)]) if self._whole else np.zeros(0)

    def _labels(self, labels: dict[str, str]) -> Labels:
        if "__name__" not in labels and (typed := self.text.typed(_TYPED)):
            labels["__name__"] = typed[1]  # a sum has no name, but the query above it has
        self._line = self._line or self.text.line_number
        return tuple(sorted(labels.items()))

    def _take_json(self, column: int) -> bool:
        at = self.text.at
        start = int(self._starts[at]) + at + column
        try:
            reply, end = json.JSONDecoder().raw_decode(self._whole, start)
        except (ValueError, RecursionError):
            if '"metric"' not in self._whole[start : start + 500]:
                return False
            raise Unclear(
                "this reply is cut short, or is not JSON. Save the whole of it."
            ) from None
        if isinstance(reply, dict) and reply.get("status") == "error":
            raise Unclear(f"Prometheus refused the query: {str(reply.get('error'))[:200]!r}.")
        results = [each for each in _results(reply) if isinstance(each, dict) and "metric" in each]
        if not results and isinstance(reply, dict) and "status" in reply and "data" in reply:
            self.evidence.doubt("this reply has no series. Check the query and its times.", at + 1)
        for each in results:
            try:
                labels = {str(key): str(value) for key, value in each["metric"].items()}
                self._series[self._labels(labels)] += each.get("values") or [each["value"]]
            except (AttributeError, KeyError, TypeError):
                raise Unclear("this reply has a series with no values. Save it again.") from None
        if results:
            self.text.at += self._whole.count("\n", start, end)
        return bool(results)

    def take(self, line: str) -> bool:
        raw = self.text.line
        if self._whole and _OPENING.match(line):
            return self._take_json(len(raw) - len(raw.lstrip()))
        if self._open and (sample := _SAMPLE.fullmatch(line)):
            self._series[self._open].append((sample[2], sample[1]))
            return True
        stamp, line = self.evidence.unstamped(line)
        metric = _METRIC.fullmatch(line)
        name, inside, arrow, value, time = metric.groups() if metric else [None] * 5
        labels = dict(LABEL.findall(inside or ""))
        if not (arrow or labels or (value and name and name.count("_") > 1)):
            return line.startswith(("# HELP ", "# TYPE "))
        self._open = self._labels(labels | ({"__name__": name} if name else {}))
        if value:
            self._series[self._open].append((time or "nan", value))
            self._stamped[self._open].append(self.evidence.when(stamp))
        return True

    def _column(self, key: Labels, stamps_s: Array) -> Column:
        try:
            times, values = np.array(self._series[key], float).reshape(-1, 2).T
        except (ValueError, TypeError, OverflowError):
            raise Unclear("a sample is no time and number. Save it again.", self._line) from None
        times = np.where(np.isfinite(times), times, np.nan)
        places: Array | None = from_epoch(times)
        if np.isnan(times).all():
            stamps = self._stamped[key]
            is_known = len(stamps) == len(times) and None not in stamps
            places = stamps_s[np.array(stamps, int)] if is_known else None
        labels = dict(key)
        meaning = _meaning(labels)
        who = who_of(labels) if meaning.gpu is None else labels.get("Hostname", "")
        load = partial(as_given, np.where(np.isfinite(values) & (values >= 0), values, np.nan))
        return Column(labels.get("__name__", "value"), meaning, load, places, self._line, who=who)

    def end(self) -> None:
        if len(self._series) > 10 * MAX_PROCESSES:
            raise Unclear(f"there are over {10 * MAX_PROCESSES:,} series. Keep only the job's.")
        stamps_s = self.evidence.stamps_s() if self._stamped else np.zeros(0)
        columns = without_sums((self._column(key, stamps_s), dict(key)) for key in self._series)
        if columns and not add_columns(self.evidence, "prometheus", columns, False):
            self.evidence.doubt(
                f"`{columns[0].name}` is not known to be memory in use. Query "
                "container_memory_working_set_bytes, or add `--column` and `--unit`.",
                self._line,
            )
