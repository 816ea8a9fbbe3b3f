"""`kubectl top`, of pods, containers or nodes, with or without its header."""

import re

from memwhy.pasted.evidence import Reader
from memwhy.pasted.sizes import quantity

_HEADER = re.compile(r"(?:\S+ ){1,3}cpu ?\(cores\) .*memory ?\(bytes\).*", re.IGNORECASE)
_NAME = r"[a-z0-9][\w.-]*"
_ROW = re.compile(
    rf"((?:{_NAME} ){{1,3}})\d+m (?:\d+% )?(\d+[kmgt]i)(?: (\d+)%)?(?: \d+[kmgt]i(?: \S+)?)?",
    re.IGNORECASE,
)
_SUMS = re.compile(r"_+ _+|\d+m \d+[kmgt]i", re.IGNORECASE)


class KubectlTop(Reader):
    cues = ("0mi", "0gi", "0ki")

    def begin(self) -> None:
        self._has_namespace = False

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        if _HEADER.fullmatch(line):
            self._has_namespace = line.lower().startswith("namespace")
            self.evidence.when(stamp)
            return True
        if not (row := _ROW.fullmatch(line)):
            return bool(_SUMS.fullmatch(line))
        names = row[1].split()
        if names[-1] != "POD":  # the sandbox, which old versions list
            label = "/".join(names[self._has_namespace and len(names) > 1 :])
            instance = self.evidence.instance("kubectl", row[1], label=label)
            instance.measure = "working set"
            instance.add(self.evidence.when(stamp), rss=quantity(row[2]) or 0)
        return True
