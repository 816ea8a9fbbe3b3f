"""Whose series a Prometheus metric is, from its labels. Dashboards' exports have them too."""

import re
from collections.abc import Iterable, Mapping

from memwhy.pasted.series.columns import Column

LABEL = re.compile(r'([\w.]+) ?= ?"((?:[^"\\]|\\.)*)"')
_METRIC = re.compile(r"([\w:.]*) ?\{(.*)\}")
# The first of these that a series has, with its container, is what people know it by.
_NAMING = ("pod", "pod_name", "name", "service", "groupname", "app", "instance", "node", "job")
# These part one process's memory, or one host's GPUs, into several series.
_PARTING = ("container", "container_name", "area", "gpu", "rank", "worker", "pid", "memtype", "id")


def who_of(labels: Mapping[str, str]) -> str:
    first = next((labels[key] for key in _NAMING if labels.get(key)), "")
    if first == labels.get("instance") and labels.get("job"):
        first = f"{labels['job']} {first}"
    parts = [
        labels[key] if not labels[key].isdecimal() else f"{key} {labels[key]}"
        for key in _PARTING
        if labels.get(key, "/")[:1] not in "/" and not first.startswith(labels[key])
    ]
    named = "/".join(filter(None, [first, *parts]))
    return named or " ".join(value for key, value in labels.items() if key != "__name__")


def split_metric(name: str) -> tuple[str, dict[str, str]]:
    """A metric's own name, and its labels."""
    found = _METRIC.fullmatch(name)
    labels = dict(LABEL.findall(found[2])) if found else {}
    return (found[1] or labels.get("__name__", "value"), labels) if found and labels else (name, {})


def _container(column: Column) -> str:
    return column.labels.get("container", column.labels.get("container_name", ""))


def without_sums(columns: Iterable[Column]) -> list[Column]:
    """Beside a pod's containers, cAdvisor gives their sum, and the pod's sandbox."""
    every = [each for each in columns if _container(each) != "POD"]
    parted = {each.labels.get("pod") for each in every if _container(each)} - {None}
    return [each for each in every if _container(each) or each.labels.get("pod") not in parted]
