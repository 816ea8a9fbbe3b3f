"""The `.dat` files of memory_profiler's `mprof`."""

import re
from collections import defaultdict

import numpy as np

from memwhy.pasted.evidence import Instance, Reader
from memwhy.units import MIB

_NUMBER = r"(\d{1,16}(?:[.,]\d+)?)"
_SAMPLE = re.compile(rf"(?:MEM|CHLD (\d{{1,9}})) {_NUMBER} {_NUMBER}", re.IGNORECASE)


class Mprof(Reader):
    cues = ("mem 0",)

    def begin(self) -> None:
        self._command = ""
        self._samples: dict[Instance, list[tuple[float, float]]] = defaultdict(list)

    def take(self, line: str) -> bool:
        if line.upper().startswith("CMDLINE "):
            self._command = line.partition(" ")[2]
            return True
        sample = _SAMPLE.fullmatch(line)
        if sample and (mib := float(sample[2].replace(",", "."))):  # a zombie shows as 0
            child = sample[1]
            instance = self.evidence.instance("mprof", child, int(child or 0), self._command)
            instance.label = child and f"child {child}"
            self._samples[instance].append((float(sample[3].replace(",", ".")), mib * MIB))
        return bool(sample) or line.upper().startswith("FUNC ")

    def end(self) -> None:
        for instance, samples in self._samples.items():
            times_s, sizes = np.array(samples).T
            instance.runs.append((times_s, {"rss": sizes}))
