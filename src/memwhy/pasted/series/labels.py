"""Names the owner of a Prometheus series from its labels, which dashboards' exports have too."""

import re
from collections.abc import Iterable, Mapping

from memwhy.pasted.series.columns import Metric

LABEL = re.compile(r'([\w.]+) ?= ?"((?:[^"\\]|\\.)*)"')
_METRIC = re.compile(r"([\w:.]*) ?\{(.*)\}")
# The first of these that a series has, with its container, is what people know it by.
_NAMING = ("pod", "pod_name", "name", "service", "groupname", "app", "instance", "node", "job")
# These labels split one process's memory, or one host's GPUs, into several series.
_DETAILS = ("container", "container_name", "area", "gpu", "rank", "worker", "pid", "memtype", "id")


def owner_of(labels: Mapping[str, str]) -> str:
    first = next((labels[key] for key in _NAMING if labels.get(key)), "")
    if first == labels.get("instance") and labels.get("job"):
        first = f"{labels['job']} {first}"
    parts = [
        labels[key] if not labels[key].isdecimal() else f"{key} {labels[key]}"
        for key in _DETAILS
        if labels.get(key, "/")[:1] not in "/" and not first.startswith(labels[key])
    ]
    named = "/".join(filter(None, [first, *parts]))
    return named or " ".join(value for key, value in labels.items() if key != "__name__")


def split_metric(name: str) -> tuple[str, dict[str, str]]:
    """Split `name{a="b"}` into the metric's name and its labels."""
    found = _METRIC.fullmatch(name)
    labels = dict(LABEL.findall(found[2])) if found else {}
    return (found[1] or labels.get("__name__", "value"), labels) if found and labels else (name, {})


def _container(column: Metric) -> str:
    return column.labels.get("container", column.labels.get("container_name", ""))


def without_sums(columns: Iterable[Metric]) -> list[Metric]:
    """Drop cAdvisor's series for a pod's sandbox, and for a pod whose containers are listed too."""
    every = [each for each in columns if _container(each) != "POD"]
    parted = {each.labels.get("pod") for each in every if _container(each)} - {None}
    return [each for each in every if _container(each) or each.labels.get("pod") not in parted]
