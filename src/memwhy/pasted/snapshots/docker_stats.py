"""`docker stats` and `podman stats`: the table, any `--format` of it, or JSON."""

import re

from memwhy.pasted.evidence import Reader
from memwhy.pasted.sizes import standard_size

_SIZE = r"\d+(?:\.\d+)?(?:e\+\d+)? ?[kmgtp]?i?b"
_PAIR = re.compile(rf"(?<![\w.])({_SIZE}) ?/ ?({_SIZE})\b", re.IGNORECASE)
_HEADER = re.compile(r"mem usage ?/ ?limit|net i/?o|block i/?o", re.IGNORECASE)
_JSON = re.compile(r'"(name|id|container|mem_?usage)" ?: ?"([^"]*)"', re.IGNORECASE)
_WORD = re.compile(r"(?<![^\s,;|\"])[a-z0-9][\w.-]*(?=:?(?:[\s,;|\"]|$))", re.IGNORECASE)
_ID = re.compile(r"[0-9a-f]{12}|[0-9a-f]{64}")
_PERCENT = re.compile(r"\d\.\d\d%")
_TYPED = re.compile(r"(docker|podman|nerdctl).* stats", re.IGNORECASE)
# A row starts with an id, a name or both. More words make a sentence, as in a program's log.
MOST_WORDS = 2


class DockerStats(Reader):
    cues = ("b / 0", "b/0", "b /0", "b/ 0")

    def begin(self) -> None:
        self._turn: int | None = None  # which pair of sizes in a row is memory's
        self._name = ""

    def _add(self, name: str, pair: re.Match[str], stamp: str | None) -> None:
        used_bytes, limit_bytes = standard_size(pair[1]), standard_size(pair[2])
        if used_bytes:  # one that has stopped shows 0B / 0B
            instance = self.evidence.instance("docker", name, label=name or "the container")
            instance.measure = "working set"
            instance.limit = ("cgroup", limit_bytes) if limit_bytes else None
            instance.add(self.evidence.when(stamp), rss=used_bytes)

    def _take_json(self, fields: dict[str, str], stamp: str | None) -> None:
        """Podman gives each field a line of its own."""
        self._name = fields.get("name") or fields.get("container") or fields.get("id") or self._name
        if pair := _PAIR.fullmatch(fields.get("memusage") or fields.get("mem_usage") or ""):
            self._add(self._name, pair, stamp)

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        if self.text.line.lstrip().startswith(("{", '"')) or line.startswith("{"):
            fields = {key.lower(): value for key, value in _JSON.findall(line)}
            if fields and self.text.has("memusage", "mem_usage"):
                self._take_json(fields, stamp)
                return True
        titles = [title[0].lower() for title in _HEADER.findall(line)]
        if "m" in titles:
            self._turn = titles.index("m")
            self.evidence.when(stamp)
            return True
        pairs = [*_PAIR.finditer(line)]
        if len(pairs) <= (self._turn or 0):
            return False
        words = (
            _WORD.findall(line[: pairs[0].start()]) or _WORD.findall(line[pairs[-1].end() :])[-1:]
        )
        if self._turn is None and self.text.typed(_TYPED):
            self._turn = 0
        # With no header, Docker's own way with sizes must show: "1.5GiB / 2GiB".
        is_bare = re.fullmatch(r"\S+iB / \S+iB", pairs[0][0]) and (
            _PERCENT.search(line) or not re.search(r"=|(?i:\b(gpu|vram|cuda|mem|rss|ram))", line)
        )
        if len(words) > MOST_WORDS or line.startswith("|") or (self._turn is None and not is_bare):
            return False
        names = [word for word in words if not _ID.fullmatch(word)] or words or [""]
        self._add(names[-1], pairs[self._turn or 0], stamp)
        return True
