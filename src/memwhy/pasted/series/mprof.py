"""Reads the `.dat` files of memory_profiler's `mprof`."""

import re
from collections import defaultdict

import numpy as np

from memwhy.pasted.parsed import Instance, Parsed, Phase, reader
from memwhy.pasted.text import Block
from memwhy.units import MIB

_NUMBER = r"(\d{1,16}(?:\.\d+)?)"
_SAMPLE = re.compile(rf"(?:MEM|CHLD (\d{{1,9}})) {_NUMBER} {_NUMBER}", re.IGNORECASE)


@reader(Phase.TOOL, "mem 0")
def read(block: Block, parsed: Parsed) -> None:
    command, samples = "", defaultdict[Instance, list[tuple[float, float]]](list)
    for line in block:
        sample = _SAMPLE.fullmatch(line.whole.replace(",", "."))
        if line.whole.upper().startswith("CMDLINE "):
            command = line.whole.partition(" ")[2]
        elif sample and float(sample[2]):  # a zombie shows as 0
            child, label = sample[1], sample[1] and f"child {sample[1]}"
            instance = parsed.instance("mprof", child, int(child or 0), command, label)
            samples[instance].append((float(sample[3]), float(sample[2]) * MIB))
        elif not (sample or line.whole.upper().startswith("FUNC ")):
            continue
        line.take()
    for instance, own in samples.items():
        times_s, sizes = np.array(own).T
        instance.series.append((times_s, {"rss": sizes}))
