"""`/proc/meminfo`, whole or in part."""

import re

from memwhy.pasted.evidence import Reader

FIELD = re.compile(r"([\w()]+) ?:\s*(\d{1,3}(?:[,. ]\d{3})+|\d{1,16})\s*ki?b\s*", re.IGNORECASE)
_OTHER = re.compile(r"(?:HugePages_\w+ ?: ?\d+)", re.IGNORECASE)
_KINDS = {
    "total": ("memtotal",),
    "free": ("memfree",),
    "available": ("memavailable",),
    "shared": ("shmem",),
    "anonymous": ("anonpages",),
    "cached": ("cached", "buffers"),
    "kernel": ("sunreclaim", "kernelstack", "pagetables", "percpu"),
}
_NAMES = {name for names in _KINDS.values() for name in names}


def field_of(line: str) -> tuple[str, int] | None:
    match = FIELD.fullmatch(line)
    return (match[1].lower(), int(re.sub(r"\D", "", match[2])) << 10) if match else None


class Meminfo(Reader):
    cues = tuple(_NAMES)

    def begin(self) -> None:
        self._fields: dict[str, int] = {}
        self._sample: dict[str, float] = {}

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        name, size_bytes = field_of(line) or ("", 0)
        if name not in _NAMES:
            return bool(self._fields and _OTHER.fullmatch(line))
        self.evidence.when(stamp)
        if name in self._fields or not self._fields:
            self._fields, self._sample = {}, self.evidence.host("meminfo").add(self.evidence.now)
        self._fields[name] = size_bytes
        for kind, names in _KINDS.items():
            if names[0] in self._fields:
                self._sample[kind] = sum(self._fields.get(each, 0) for each in names)
        if "cached" in self._sample:  # the kernel counts shared memory as cache
            self._sample["cached"] = max(0, self._sample["cached"] - self._fields.get("shmem", 0))
        return True
