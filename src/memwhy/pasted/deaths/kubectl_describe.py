"""`kubectl describe pod`, and the rows of `kubectl get pods` that say OOMKilled.

A web page loses the indentation, so the fields' names alone give the structure.
"""

import re
from dataclasses import dataclass, field

from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Kill, Party, Reader
from memwhy.pasted.moments import Calendar
from memwhy.pasted.sizes import quantity
from memwhy.pasted.unclear import Unclear

_FIELD = re.compile(r"([\w ./-]{1,63}?) ?:(?: (.*))?")
_FIRST_FIELDS = re.compile(
    r"\s*(container id|image|state|last state|ports?|command|limits|requests|ready) ?:",
    re.IGNORECASE,
)
_POD_RESOURCES = re.compile(r"\s*(limits|requests) ?:", re.IGNORECASE)
_OWN_FIELDS = {"state", "last state", "limits", "requests", "restart count", "environment"}
_HEADINGS = {*_OWN_FIELDS, "command", "args", "mounts", "containers", "init containers"}
_AFTER_CONTAINERS = {"conditions", "volumes", "events", "qos class"}
_EVICTED = re.compile(r"node was low on resource: \[?memory", re.IGNORECASE)
_USING = re.compile(
    r"container (\S+) was using ([\d.]+\w*)(?:,.*?request (?:is|of) (\d+\w*))?", re.IGNORECASE
)
_LISTED = re.compile(r"(?:\S+ )?(\S+) \d+/\d+ (?:init:)?oomkilled (\d{1,9})\b.*", re.IGNORECASE)


@dataclass
class _Container:
    name: str
    pod: str
    fields: dict[tuple[str, str], str] = field(default_factory=dict)  # by heading and name
    # The pod's own `Resources:`, which all its containers share.
    pod_fields: dict[tuple[str, str], str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return "/".join(filter(None, [self.pod, self.name])) or "the container"


class KubectlDescribe(Reader):
    cues = ("oomkilled", "restart count", "last state", "low on resource")

    def begin(self) -> None:
        self._pod = self._heading = ""
        self._containers: list[_Container] = []
        self._container: _Container | None = None
        self._is_inside = False
        self._pod_fields: dict[tuple[str, str], str] = {}
        if self.text.has("containerstatuses") and not self.text.has("restart count"):
            raise Unclear("this is a pod's YAML or JSON. Give `kubectl describe pod` for it.")

    def _take_eviction(self, line: str) -> None:
        held, parts = {}, {"evicted": 1}
        for name, used, request in _USING.findall(line):
            held[Party(_Container(name, self._pod).label)] = quantity(used) or 0
            parts |= {"request": size} if (size := quantity(request)) else {}
        death = Death(killer="container", source="host", parts=parts, place=self._pod)
        self.evidence.kill(
            Kill(death, [*held] or [Party(self._pod or "the pod")], held, "working set")
        )

    def _open(self, name: str) -> _Container:
        self._container, self._heading = (
            _Container(name, self._pod, pod_fields=self._pod_fields),
            "",
        )
        self._containers.append(self._container)
        return self._container

    def _take_field(self, name: str, value: str) -> None:
        key = name.lower()
        following = next((line for line in self.text.ahead(4)[1:] if line.strip()), "")
        if key == "name" and value and not self._heading.startswith("env"):
            if self._heading != "volumes" or following.lower().lstrip().startswith("namespace"):
                self._pod, self._container, self._heading = value, None, ""
                self._pod_fields = {}
        elif key in _AFTER_CONTAINERS:
            self._container, self._heading = None, "volumes"
        elif key == "resources" and not value and _POD_RESOURCES.match(following):
            # It is read like a container's, but is none.
            self._container, self._heading = _Container("", self._pod, self._pod_fields), ""
        elif not value and key not in _HEADINGS and _FIRST_FIELDS.match(following):
            self._open(name)
        elif key in _OWN_FIELDS:
            container = self._container
            if container is None or ((key, "") in container.fields and key != "environment"):
                container = self._open("")
            self._heading, container.fields[key, ""] = key, value
        elif key in _HEADINGS:
            self._heading = key
        elif self._container:
            self._container.fields.setdefault((self._heading, key), value)
        elif key == "reason" and value.lower() == "oomkilled":
            self._open("").fields["state", "reason"] = value
            self._heading = "state"

    def take(self, line: str) -> bool:
        if _EVICTED.search(line):
            self._take_eviction(line)
        elif listed := _LISTED.fullmatch(line):
            death = Death(
                killer="container", source="cgroup", place=listed[1], restarts=int(listed[2])
            )
            self.evidence.kill(Kill(death, [Party(listed[1])]))
        elif found := _FIELD.fullmatch(line):
            self._take_field(found[1], found[2] or "")
            self._is_inside = self._is_inside or bool(self._pod or self._container)
            return self._is_inside
        else:
            # Arguments, mounts and events.
            return self._heading in ("command", "args", "mounts", "volumes", "environment")
        return True

    def _life_s(self, fields: dict[tuple[str, str], str], state: str) -> float | None:
        ends = [fields.get((state, name), "") for name in ("started", "finished")]
        if not all(ends):
            return None
        first_s, last_s = Calendar(None, self.evidence.assume).seconds(ends)
        return float(last_s - first_s) if 0 < last_s - first_s < 1e9 else None

    def _add(self, container: _Container) -> None:
        fields = container.fields
        own_limit_bytes = quantity(fields.get(("limits", "memory"), ""))
        limit_bytes = (
            own_limit_bytes or quantity(container.pod_fields.get(("limits", "memory"), "")) or None
        )
        instance = self.evidence.instance("describe", container.label, label=container.label)
        instance.limit = ("cgroup", limit_bytes) if limit_bytes else None
        for state in ("state", "last state"):
            reason, code = (fields.get((state, name), "") for name in ("reason", "exit code"))
            if reason.lower() == "oomkilled":
                break
            if code:
                instance.state = instance.state or f"{reason or 'Terminated'}, exit code {code}"
        else:
            return
        # Limits stand between these two fields, so here the container surely has none.
        is_unlimited = not limit_bytes and ("restart count", "") in fields
        is_unlimited &= bool(
            fields.keys() & {("requests", ""), ("environment", ""), ("limits", "")}
        )
        restarts = fields.get(("restart count", ""), "")
        request_bytes = quantity((container.pod_fields | fields).get(("requests", "memory"), ""))
        parts = {"request": request_bytes} if request_bytes else {}
        if limit_bytes and not own_limit_bytes:
            parts["pod"] = limit_bytes
        death = Death(
            killer="container",
            source="host" if is_unlimited else "cgroup",
            limit_bytes=limit_bytes,
            parts=parts,
            place=container.pod,
            life_s=self._life_s(fields, state),
            restarts=int(restarts) if re.fullmatch(r"\d{1,9}", restarts) else 0,
        )
        self.evidence.kill(Kill(death, [Party(container.label)]))

    def end(self) -> None:
        for container in self._containers:
            if container.fields:
                self._add(container)
