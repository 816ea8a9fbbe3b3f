"""`/proc/PID/smaps`, `smaps_rollup` and `status`."""

import re

from memwhy.pasted.evidence import Instance, Reader
from memwhy.pasted.snapshots.mappings import add_mapping
from memwhy.pasted.snapshots.meminfo import field_of

_HEADING = re.compile(r"([0-9a-f]+)-[0-9a-f]+ ...([ps]) [0-9a-f]+ \S+ \d+ ?(.*)", re.IGNORECASE)
_TYPED = re.compile(r"/proc/(\d{1,9})/s")
_WHO = re.compile(r"(pid)\s?: ?(\d{1,9})|(name) ?: ?(.+)", re.IGNORECASE)
_OTHER = re.compile(r"\w+ ?:(?: ?[\w,./() -]*)")
_FIELDS = {"rss", "pss", "anonymous", "pss_anon", "pss_shmem", "swap", "private_dirty"}
_FIELDS |= {"vmrss", "rssanon", "rssfile", "rssshmem", "vmswap"}
_STATUS = {"rssanon": "anonymous", "rssfile": "file", "rssshmem": "shared", "vmswap": "swapped"}


class Smaps(Reader):
    cues = ("kb", "kib")

    def begin(self) -> None:
        self._instance: Instance | None = None
        self._fields: dict[str, int] = {}
        self._status: dict[str, str] = {}
        self._is_status = self.text.has("vmpeak", "vmflags")
        self._is_listing = self.text.has("rss:", "rss :", "memtotal", "memfree", "anonpages")
        self._address = -1
        self._mapping: tuple[str, bool] | None = None  # None for the whole process

    def _start_sample(self) -> Instance:
        typed = self.text.typed(_TYPED)
        pid = int(typed[1]) if typed else int(self._status.get("pid") or 0)
        self._instance = self.evidence.instance("smaps", pid, pid, self._status.get("name", ""))
        self._instance.add(self.evidence.now)
        self._instance.regions.clear()
        return self._instance

    def end(self) -> None:
        fields, self._fields = self._fields, {}
        rss = fields.get("rss", fields.get("vmrss"))
        if rss is None or self._instance is None:
            return
        sample = self._instance.samples[-1]
        anonymous = min(rss, fields.get("anonymous", 0))
        if self._mapping:
            add_mapping(self._instance, *self._mapping, rss, anonymous, fields.get("pss"))
            sample["swapped"] = sample.get("swapped", 0) + fields.get("swap", 0)
        elif "anonymous" in fields and "pss" in fields:
            shared, pss = fields.get("pss_shmem", 0), fields["pss"]
            own = fields.get("pss_anon", min(anonymous, pss))
            sample |= {"anonymous": anonymous, "file": max(0, rss - anonymous - shared)}
            sample |= {"shared": shared, "swapped": fields.get("swap", 0), "stacks": 0}
            sample |= {"pss": pss, "anonymous_pss": own, "shared_pss": shared}
        elif "rssanon" in fields:
            sample |= {kind: fields.get(name, 0) for name, kind in _STATUS.items()}
        else:
            sample["rss"] = rss

    def take(self, line: str) -> bool:
        if heading := _HEADING.fullmatch(line):
            self.end()
            address, is_whole = int(heading[1], 16), heading[3].lower() == "[rollup]"
            if is_whole or not self._mapping or address <= self._address:
                self._start_sample()
            self._address = address
            self._mapping = None if is_whole else (heading[3], heading[2].lower() == "s")
            return True
        stamp, line = self.evidence.unstamped(line)
        name, size_bytes = field_of(line) or ("", 0)
        if not name:
            if self._is_status and (who := _WHO.fullmatch(line)):
                self._status[(who[1] or who[3]).lower()] = who[2] or who[4]
            return self._is_status and bool(_OTHER.fullmatch(line))
        if name not in _FIELDS:
            return self._is_listing
        self.evidence.when(stamp)
        if name in ("rss", "vmrss") and (not self._instance or {"rss", "vmrss"} & {*self._fields}):
            self.end()
            self._start_sample()
            self._mapping = None
        self._fields[name] = size_bytes
        return True
