"""Infers from the name of a column, a log field or a metric what its figures measure."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from memwhy.pasted.sizes import PREFIXES
from memwhy.units import GIB, KIB, MIB

# `limit` bounds the others, `part` is memory but not total use, and `other` is not memory.
Kind = Literal["used", "available", "limit", "part", "other", "unknown"]

# Linux's `kB` is binary. The larger units follow the standard, as memwhy's flags do.
UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate(PREFIXES[:4], 1):
    UNITS |= {f"{_prefix}{end}": 1024**_power for end in ("", "i", "ib")}
    UNITS |= {f"{_prefix}{end}": 1000**_power for end in ("b", "bytes")}
UNITS |= {"kb": KIB, "kbytes": KIB, "kilobytes": KIB, "megabytes": 10**6, "gigabytes": 10**9}
UNITS |= {"kibibytes": KIB, "mebibytes": MIB, "gibibytes": GIB, "ko": KIB, "mo": 10**6}

# The words for memory in use, the most specific first, each with its name in a report.
_MEASURES = {
    **dict.fromkeys(("rss", "resident", "res", "real", "rsz"), "RSS"),
    "pss": "PSS",
    "uss": "USS",
    **dict.fromkeys(("workingset", "wss"), "working set"),
    **dict.fromkeys(("allocated", "alloc", "used", "usage", "use", "using", "inuse"), "size"),
    **dict.fromkeys(("mem", "memory", "ram", "footprint", "heap", "reserved", "vram"), "size"),
}
_RANKS = {word: rank for rank, word in enumerate(_MEASURES)}
# These say "in use" of anything, such as a disk.
_WEAK = {"used", "usage", "use", "using", "inuse", "real", "res", "reserved"}
_GPU = {"gpu", "vram", "cuda", "fb", "hbm", "dcgm"}
_AVAILABLE = ("available", "avail", "free", "remaining", "left", "unused")
_LIMIT = {"limit", "limits", "capacity", "quota"}
_PEAK = {"peak", "max", "maximum", "highest", "hwm", "maxrss"}
_PART = {"virtual", "vms", "vsz", "virt", "vss", "swap", "swapped", "cache", "cached", "buffer"}
_PART |= {"buffers", "buff", "shared", "shr", "request", "requests", "requested", "committed"}
_PART |= {"delta", "diff", "change", "growth", "increase", "increment", "freed", "min", "external"}
_PART |= {"mapped", "slab", "inactive", "dirty", "threshold", "nonheap", "released", "idle"}
_OTHER = {"percent", "pct", "perc", "ratio", "util", "utilization", "cpu", "disk", "net", "network"}
_OTHER |= {"read", "write", "written", "rx", "tx", "sent", "recv", "received", "io", "fs", "rate"}
_OTHER |= {"filesystem", "storage", "count", "faults", "failures", "failcnt", "bandwidth", "temp"}
_OTHER |= {"per", "seconds", "objects", "mallocs", "frees", "power", "clock"}
_FILLER = {"in", "of", "the", "size", "value", "current", "cur", "process", "proc", "vm", "set"}
_FILLER |= {"container", "node", "system", "sys", "host", "avg", "mean", "sum", "total", "physical"}
_FILLER |= {
    "go",
    "memstats",
    "jvm",
    "nodejs",
    "dev",
    "fi",
    "torch",
    "spec",
    "kube",
    "pod",
    "psutil",
}
_FILLER |= {"w", "o", "resource", "is", "now", "info", "active", "without", "private", "and"}
_VOCABULARY = {*_MEASURES, *_GPU, *_AVAILABLE, *_LIMIT, *_PEAK, *_PART, *_OTHER, *_FILLER, *UNITS}
# A name with hyphens that ends in one of these is a column's, such as `api-rss` or `elapsed-time`.
_ENDINGS = {*_MEASURES, *UNITS, *_AVAILABLE, *_LIMIT, "set", "total", "peak", "request", "requests"}
_ENDINGS |= {"time", "s", "sec", "seconds", "ms", "step", "id", "vm", "percent"}
_HYPHENED = re.compile(r"(?<![\w.-])[a-z\d.]++(?:-[a-z\d.]++)++(?:_\d+)?(?!\w)", re.IGNORECASE)
_LABELS = re.compile(r"\{[^{}]*\}|\bby ?\([^()]*\)")
_RUN_TOGETHER = re.compile(
    r"(?i)(?<![a-z])(kb|vm|gpu)?(vm|gpu|mem|heap|rss)"
    r"(available|avail|free|total|used|usage|rss|hwm|mem|[kmg]i?b)(?![a-z])"
)
_REWRITES = (
    (re.compile(r"\(w/o cache\)|without cache", re.IGNORECASE), ""),
    (re.compile(r"%"), " percent "),
    (re.compile(r"\b([kmg]i?) b\b", re.IGNORECASE), r"\1b"),
    (re.compile(r"/s\b"), " rate "),
    (re.compile(r"([KMGT])iB"), lambda found: f" {found[0].lower()} "),
    (re.compile(r"(?<=[a-z]{2})(?=[A-Z])"), " "),
    (re.compile(r"working[ _-]?set", re.IGNORECASE), " workingset "),
    (re.compile(r"cpu(?=[ _-]?(?:mem|ram|rss))", re.IGNORECASE), ""),
    (_RUN_TOGETHER, r" \1 \2 \3 "),
    (re.compile(r"(?<![a-z])kb(?=avail|cached|buffers)", re.IGNORECASE), "kb "),
)


def _is_pod_name(word: str) -> bool:
    """True for a pod's name, such as `rate-limiter-x2kb7`, which says nothing of a rate or kB."""
    *first, last = re.split("[-_]", word.lower())
    return last not in _ENDINGS and first != ["gpu"]


def words_of(name: str) -> list[str]:
    name = _LABELS.sub("", name)
    proper = [word for word in _HYPHENED.findall(name) if _is_pod_name(word)]
    name = _HYPHENED.sub(lambda found: " " if found[0] in proper else found[0], name)
    for pattern, replacement in _REWRITES:
        name = pattern.sub(replacement, name)
    return [*map(str.lower, proper), *re.findall(r"[^\W\d_]+|\d+", name.lower())]


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    rank: float  # of two columns for one process, the lower rank is preferred
    measure: str
    unit: str | None
    owner: str  # the words that name no measure, such as a service's name
    gpu: str | None  # its number, if this is a GPU's memory
    is_memory: bool  # whether the name has a word that can only mean memory
    is_total: bool
    is_peak: bool
    is_heap: bool

    @property
    def order(self) -> tuple[bool, bool, bool, bool, float]:
        """A sort key, best first. A peak never falls, a total may be the host's size, available
        memory depends on other processes too, and a heap is only a part of its process."""
        return self.is_peak, self.is_total, self.kind == "available", self.is_heap, self.rank


def _kind(words: set[str], is_memory: bool, has_owner: bool) -> Kind:
    # In a name such as `read-replica` or `cache-0`, those words are the owner's.
    is_measure = is_memory or not has_owner or bool(words & (_WEAK | UNITS.keys()))
    if words & {"percent", "rate"} or (words & _OTHER and is_measure):
        return "other"
    if words & _LIMIT or (words & _PEAK and words & {"heap", "jvm"}):
        return "limit"
    if (words & _PART and is_measure) or (words & {"request", "requests"}):
        return "part"
    if words & {*_AVAILABLE} and is_measure:
        return "available"
    return "used" if words & _MEASURES.keys() or (words & _GPU and is_measure) else "unknown"


@lru_cache(maxsize=1024)
def meaning_of(name: str) -> Meaning:
    listed = words_of(name)
    words = {*listed}
    is_gpu = bool(words & _GPU)
    own = [word for word in listed if word not in _VOCABULARY]
    after_gpu = (word for before, word in pairwise(listed) if before in _GPU)
    number = next(filter(str.isdecimal, [*after_gpu, *own]), "") if is_gpu else ""
    own = [word for word in own if word != number]
    is_memory = bool(words & _MEASURES.keys() - _WEAK)
    kind = _kind(words, is_memory, bool(own))
    best = min(words & _RANKS.keys(), key=_RANKS.__getitem__, default=None)
    # A letter is a unit only at the end, after a word for memory: `rss_k`, but not `worker-b`.
    unit = next((word for word in listed[::-1] if word in UNITS and len(word) > 1), None)
    if listed[-1:] and listed[-1] in UNITS and best:
        unit = listed[-1]
    elif listed[-1:] and len(listed[-1]) == 1 and listed[-1] in _VOCABULARY and len(listed) > 1:
        own.append(listed[-1])
    rank = _RANKS[best] if best else len(_RANKS)
    if kind == "available":
        rank = min(map(_AVAILABLE.index, words & {*_AVAILABLE}))
    is_total = "total" in words and not words & ({"rss", "pss", "uss"} | _WEAK)
    measure, owner = _MEASURES[best] if best else "size", " ".join(own)
    gpu = number if is_gpu and kind != "unknown" else None
    is_peak, is_heap = bool(words & _PEAK), "heap" in words
    return Meaning(kind, rank, measure, unit, owner, gpu, is_memory, is_total, is_peak, is_heap)
