"""Reads `kubectl describe pod`, and the rows of `kubectl get pods` that say OOMKilled.

A web page loses the indentation, so the fields' names alone give the structure.
"""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.parsed import Kill, Parsed, Party, Phase, reader
from memwhy.pasted.sizes import quantity
from memwhy.pasted.text import Block

_FIELD = re.compile(r"([\w ./-]{1,63}?) ?:(?: (.*))?")
_FIRST_FIELDS = re.compile(
    r"(?i)\s*(container id|image|state|last state|ports?|command|limits|requests|ready) ?:"
)
_POD_RESOURCES = re.compile(r"\s*(limits|requests) ?:", re.IGNORECASE)
_OWN_FIELDS = {"state", "last state", "limits", "requests", "restart count", "environment"}
_HEADINGS = {*_OWN_FIELDS, "command", "args", "mounts", "containers", "init containers"}
_AFTER_CONTAINERS = {"conditions", "volumes", "events", "qos class"}
_DETAILS = {"reason", "exit code", "started", "finished", "memory", "cpu", "ready"}
_EVICTED = re.compile(r"node was low on resource: \[?memory", re.IGNORECASE)
_USING = re.compile(r"(?i)container (\S+) was using ([\d.]+\w*)(?:,.*?request (?:is|of) (\d+\w*))?")
_LISTED = re.compile(r"(?:\S+ )?(\S+) \d+/\d+ (?:init:)?oomkilled (\d{1,9})\b.*", re.IGNORECASE)

Fields = dict[tuple[str, str], str]  # by heading and name


def _label(pod: str, container: str) -> str:
    return "/".join(filter(None, [pod, container])) or "the container"


def _eviction(line: str, pod: str) -> Kill:
    held, parts = {}, {"evicted": 1}
    for name, used, request in _USING.findall(line):
        held[Party(_label(pod, name))] = quantity(used) or 0
        parts |= {"request": size} if (size := quantity(request)) else {}
    death = Death("container", "host", parts=parts, place=pod)
    return Kill(death, [*held] or [Party(pod or "the pod")], held, "working set")


def _add_container(parsed: Parsed, name: str, pod: str, fields: Fields, pod_fields: Fields) -> None:
    """Add a container, and any OOM kill of it. `pod_fields` is the pod's shared `Resources:`."""
    own_bytes = quantity(fields.get(("limits", "memory"), ""))
    pods_bytes = quantity(pod_fields.get(("limits", "memory"), ""))
    limit_bytes, label = own_bytes or pods_bytes or None, _label(pod, name)
    instance = parsed.instance("describe", label, label=label)
    instance.limit = ("cgroup", limit_bytes) if limit_bytes else None
    for state in ("state", "last state"):
        reason, code = (fields.get((state, key), "") for key in ("reason", "exit code"))
        if reason.lower() == "oomkilled":
            break
        if code:
            instance.state = instance.state or f"{reason or 'Terminated'}, exit code {code}"
    else:
        return
    restarts = fields.get(("restart count", ""), "")
    # Limits are printed between these fields, so if both are here, the container has no limit.
    is_whole = restarts and fields.keys() & {("requests", ""), ("environment", ""), ("limits", "")}
    request_bytes = quantity((pod_fields | fields).get(("requests", "memory"), ""))
    parts = {"request": request_bytes, "pod": None if own_bytes else pods_bytes}
    ends = [fields.get((state, key), "") for key in ("started", "finished")]
    first_s, last_s = parsed.calendar.seconds(ends) if all(ends) else (0, 0)
    death = Death(
        killer="container",
        source="host" if is_whole and not limit_bytes else "cgroup",
        limit_bytes=limit_bytes,
        parts={key: size_bytes for key, size_bytes in parts.items() if size_bytes},
        place=pod,
        life_s=float(last_s - first_s) if 0 < last_s - first_s < 1e9 else None,
        restarts=int(restarts) if re.fullmatch(r"\d{1,9}", restarts) else 0,
    )
    parsed.kill(death, label)


@reader(Phase.MESSAGE, "oomkilled", "restart count", "last state", "low on resource")
def read(block: Block, parsed: Parsed) -> None:
    if block.has("containerstatuses") and not block.has("restart count"):
        parsed.add_error("this is a pod's YAML or JSON. Give `kubectl describe pod` for it.", 1)
        return
    containers: list[tuple[str, str, Fields, Fields]] = []  # the arguments of `_add_container`
    fields: Fields | None = None  # of the container that is being listed
    pod, heading, pod_fields, last_at = "", "", Fields(), None

    def start(name: str) -> Fields:
        containers.append((name, pod, {}, pod_fields))
        return containers[-1][2]

    for line in block:
        found, listed = _FIELD.fullmatch(line.whole), _LISTED.fullmatch(line.whole)
        key, value = (found[1].lower(), found[2] or "") if found else ("", "")
        following = next(filter(str.strip, line.ahead(4)[1:]), "")
        is_volume = heading == "volumes" and not following.lower().lstrip().startswith("namespace")
        if _EVICTED.search(line.whole):
            parsed.kills.append(_eviction(line.whole, pod))
        elif listed:
            death = Death("container", "cgroup", place=listed[1], restarts=int(listed[2]))
            parsed.kill(death, listed[1])
            last_at = None
        elif key == "name" and value and heading != "environment" and not is_volume:
            pod, fields, heading, pod_fields, last_at = value, None, "", {}, None
        elif key in _AFTER_CONTAINERS:
            fields, heading = None, "volumes"
        elif key == "resources" and not value and _POD_RESOURCES.match(following):
            fields, heading = pod_fields, ""  # pod-level resources are parsed like a container's
        elif found and not value and key not in _HEADINGS and _FIRST_FIELDS.match(following):
            # A sentence above an excerpt names no container.
            fields, heading = start("" if " " in key else found[1]), ""
        elif key in _OWN_FIELDS:
            if fields is None or ((key, "") in fields and key != "environment"):
                fields = start("")
            heading, fields[key, ""] = key, value
        elif key in _HEADINGS:
            heading = key
        elif fields is not None and key in _DETAILS:
            fields.setdefault((heading, key), value)
        elif (key, value.lower()) == ("reason", "oomkilled"):
            fields, heading = start(""), "state"
            fields["state", "reason"] = value
        elif last_at != line.at - 1 or not (heading == "volumes" or line.raw.startswith("  ")):
            continue
        line.take(since=last_at)
        last_at = line.at
    for container in (each for each in containers if each[2]):
        _add_container(parsed, *container)
