"""Reads Prometheus: the JSON replies of `query` and `query_range`, what `promtool query` prints of
them, and the lines of a `/metrics` page."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import MAX_PROCESSES, Parsed, Phase, reader
from memwhy.pasted.series.choice import add_columns
from memwhy.pasted.series.columns import Metric
from memwhy.pasted.series.labels import LABEL, owner_of, without_sums
from memwhy.pasted.series.meanings import Meaning, meaning_of
from memwhy.pasted.text import Block, Line
from memwhy.pasted.timestamps import Stamp, from_epoch

_VALUE = r"(\d[\d.]*(?:e[-+]?\d+)?|NaN)"
_AT = r"(?: @?\[?(\d{9,13}(?:\.\d+)?)\]?)"
_METRIC = re.compile(rf"([a-z_:][\w:]*)?(?:\{{(.*)\}})?( =>)?(?: {_VALUE}{_AT}?)?", re.IGNORECASE)
_SAMPLE = re.compile(rf"{_VALUE} @\[?(\d{{9,13}}(?:\.\d+)?)\]?")
_TYPED = re.compile(r"\b([a-z_]*(?:memory|_mem_)\w*)", re.IGNORECASE)
_OPENING = re.compile(r'[\[{]\s*(?:$|[{"])')
# DCGM's names have no unit.
_NAMES = {"DCGM_FI_DEV_FB_USED": "gpu_used_mib", "DCGM_FI_DEV_FB_FREE": "gpu_free_mib"}

Labels = tuple[tuple[str, str], ...]


def _reply(line: Line, whole: str, start: int) -> Iterator[tuple[dict[str, str], list[Any]]]:
    """Yield the labels and the samples of each series in the JSON at offset `start`."""
    try:
        reply, end = json.JSONDecoder().raw_decode(whole, start)
    except (ValueError, RecursionError):
        if '"metric"' not in whole[start : start + 500]:
            return
        raise line.error("this reply is cut short, or is not JSON. Save all of it.") from None
    if isinstance(reply, dict) and reply.get("status") == "error":
        raise line.error(f"Prometheus refused the query: {str(reply.get('error'))[:200]!r}.")
    for key in ("data", "result"):  # `jq` may have taken off the outer layers
        reply = reply.get(key, reply) if isinstance(reply, dict) else reply
    if reply == [] and '"resultType"' in whole[start:end]:
        raise line.error("this reply has no series. Check the query and its times.")
    for each in reply if isinstance(reply, list) else [reply]:
        if not (isinstance(each, dict) and isinstance(each.get("metric"), dict)):
            return
        samples = each["values"] if isinstance(each.get("values"), list) else [each.get("value")]
        yield {key: str(value) for key, value in each["metric"].items()}, samples
    line.text.take(range(line.at, line.number + whole.count("\n", start, end)))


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
    # The other words of a metric's name come from its exporter, and do not name an owner.
    return replace(meaning, owner="", rank=meaning.rank + (0.5 if meaning.owner else 0))


def _column(key: Labels, samples: list[Any], stamped_s: Array, line: int) -> Metric:
    try:
        times, values = np.array(samples, float).reshape(-1, 2).T
    except (ValueError, TypeError, OverflowError):
        raise ReadError("a sample is no time and number. Save it again.", line) from None
    coords: Array | None = from_epoch(np.where(np.isfinite(times), times, np.nan))
    if not np.isfinite(times).any():
        coords = stamped_s if np.count_nonzero(~np.isnan(stamped_s)) == len(times) else None
    meaning = _meaning(labels := dict(key))
    who = owner_of(labels) if meaning.gpu is None else labels.get("Hostname", "")
    load = np.where(np.isfinite(values) & (values >= 0), values, np.nan).copy
    name = labels.get("__name__", "value")
    return Metric(name, meaning, load, coords, line, who=who, labels=labels)


@reader(Phase.TOOL, '"metric"', '"resulttype"', '"errortype"', "_bytes", " @[0", " @0", "dcgm_fi")
def read(block: Block, parsed: Parsed) -> None:
    series: dict[Labels, list[Any]] = defaultdict(list)
    stamps: dict[Labels, list[Stamp | None]] = defaultdict(list)
    span, is_json = block.span, block.has('"metric"', 'type"')
    lines = block.text.lines[span.start : span.stop] if is_json else []
    whole, starts = "\n".join(lines), np.cumsum([0, *(len(each) + 1 for each in lines)])
    last, first = None, 0

    def key_of(labels: dict[str, str], line: Line) -> Labels:
        if "__name__" not in labels and (typed := line.above(_TYPED)):
            labels["__name__"] = typed[1]  # a sum has no name, but the query above it has
        return tuple(sorted(labels.items()))

    for line in block:
        first = first if series else line.number
        metric = _METRIC.fullmatch(line.rest)
        name, inside, arrow, value, time = metric.groups() if metric else [None] * 5
        labels = dict(LABEL.findall(inside or ""))
        if whole and _OPENING.match(line.whole) and line.at in block.span:
            start = int(starts[line.at - block.span.start]) + line.raw.index(line.whole[0])
            for labels, samples in _reply(line, whole, start):
                series[key_of(labels, line)] += samples
        elif last and (sample := _SAMPLE.fullmatch(line.whole)):
            series[last].append((sample[2], sample[1]))
            line.take()
        elif arrow or labels or (value and name and name.count("_") > 1):
            last = key_of(labels | ({"__name__": name} if name else {}), line)
            if value:
                series[last].append((time or "nan", value))
                stamps[last].append(line.when)
            line.take()
        elif line.whole.startswith(("# HELP ", "# TYPE ")):
            line.take()
    if len(series) > 10 * MAX_PROCESSES:
        raise ReadError(f"there are over {10 * MAX_PROCESSES:,} series. Keep only the job's.")
    to_s = parsed.calendar.stamps_s
    columns = without_sums(_column(key, x, to_s(stamps[key]), first) for key, x in series.items())
    if columns and not add_columns(parsed, "prometheus", columns, False):
        parsed.add_error(
            f"`{columns[0].name}` is not known to be memory in use. Query "
            "container_memory_working_set_bytes, or add `--column` and `--unit`.",
            first,
        )
