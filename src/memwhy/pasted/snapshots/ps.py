"""`ps` and `pidstat -r`, with any columns if there is a header, and `ps aux` without one."""

import re

from memwhy.pasted.evidence import Evidence, Instance, Reader
from memwhy.pasted.sizes import binary_size

_AUX = "USER PID %CPU %MEM VSZ RSS TTY STAT START TIME COMMAND"
_NAMES = {"RSZ": "RSS", "RES": "RSS", "PMEM": "%MEM", "CMD": "COMMAND", "ARGS": "COMMAND"}
_NAMES |= {"COMM": "COMMAND", "TID": "LWP", "SPID": "LWP", "LSTART": "STARTED"}
_DECIMAL = r"\d+(?:[.,]\d+)?"
_SIZE = rf"{_DECIMAL}[kmgtp]?"
_CELLS = {
    "PID": r"(?P<pid>\d{1,9})",
    "TGID": r"(?P<tgid>\d{1,9})",
    "RSS": rf"(?P<rss>{_SIZE})",
    "PSS": rf"(?P<pss>{_SIZE})",
    "USS": rf"(?P<uss>{_SIZE})",
    "SHR": rf"(?P<shr>{_SIZE})",
    "%MEM": rf"(?P<share>{_DECIMAL})",
    "%CPU": _DECIMAL,
    "S": r"[a-z]",
    "VSZ": rf"(?P<virtual>{_SIZE})",
    "TIME": r"[\d:.-]*:[\d.]+",
    "START": r"\S+(?: \d\d?)?",
    "STARTED": r"\S+(?: \w+ \d+ [\d:]+ \d+| \d\d?)?",
    "COMMAND": r"(?P<command>.+?)",
}
_OTHER_COLUMNS = {"USER", "UID", "PPID", "TTY", "TT", "STAT", "STIME", "ELAPSED", "SZ", "LWP"}
_TYPED = re.compile(r"\bps\b.* -?\w*o ([\w%=,]+)", re.IGNORECASE)
_HEADLESS = re.compile(r"\d+ \d+ [^\d\s].*")
# The commands that took the listing.
_LISTERS = re.compile(
    r"(\S*python\S* (?=\S*smem))?(\S*/)?(e?grep|rg|ps|h?top|watch|smem|pidstat)( |$)", re.IGNORECASE
)
_TREE = re.compile(r"^(?:[|\\_`\- ]*(?:\\_|`-) |[│├└─ ]+)")
# %MEM has one decimal, so it tells the host's size only from this value up.
TELLING_SHARE = 1.0


def row_pattern(columns: list[str]) -> re.Pattern[str]:
    last = {name: index for index, name in enumerate(columns)}
    cells = (
        _CELLS.get(name, r"\S+") if last[name] == index else r"\S+"
        for index, name in enumerate(columns)
    )
    return re.compile(" ".join(cells), re.IGNORECASE)


def add_row(
    evidence: Evidence, source: str, row: dict[str, str], line: int, bare_bytes: int = 1024
) -> Instance | None:
    command, pid = _TREE.sub("", row.get("command") or ""), int(row.get("pid") or 0)
    found = (
        (name, binary_size(row[name], bare_bytes)) for name in ("rss", "pss", "uss") if name in row
    )
    sizes = {name: size_bytes for name, size_bytes in found if size_bytes is not None}
    if not any(sizes.values()) or _LISTERS.match(command):
        return None
    key = (pid, command.partition(" ")[0]) if pid else (command, line)
    instance = evidence.instance(source, key, pid, command)
    if "rss" not in sizes:
        instance.measure = "PSS" if "pss" in sizes else "USS"
    instance.add(evidence.now, **{"rss": max(sizes.values())} | sizes)
    return instance


class Ps(Reader):
    def begin(self) -> None:
        self._aux = row_pattern(_AUX.split())
        self._row: re.Pattern[str] | None = None
        self._lists_threads = False
        self._last_pid: str | None = None
        self._headers = self._lacking_line = self._headless_line = 0
        self._seen: dict[Instance, None] = {}
        self._unnumbered: dict[str, int] = {}

    def _take_header(self, words: list[str]) -> bool:
        if "RSS" in words and words[0] in ("TIME", "DATE", "TIMESTAMP"):
            words = words[1:]  # the rows' own times are taken off too
        columns = [_NAMES.get(word, word) for word in words]
        known = [name for name in columns if name in _CELLS or name in _OTHER_COLUMNS]
        if not (2 <= len(known) >= len(columns) / 2 and {"PID", "COMMAND"} & {*known}):
            return False
        if not {"RSS", "PSS"} & {*columns}:
            self._lacking_line = self.text.line_number
            return False
        self._row, self._lists_threads = row_pattern(columns), "LWP" in columns
        self._last_pid, self._unnumbered = None, {}
        self._headers += 1
        return True

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        match = self._row and self._row.fullmatch(line)
        if not match and self._take_header(line.upper().split()):
            return True
        if not self._row and (typed := self.text.typed(_TYPED)):
            self._take_header(typed[1].upper().replace("=", "").split(","))
            match = self._row and self._row.fullmatch(line)
        if not (match := match or self._aux.fullmatch(line)):
            if _HEADLESS.fullmatch(line):
                self._headless_line = self._headless_line or self.text.line_number
            return bool(self._row) and line.startswith("Average:")
        row = match.groupdict()
        share = float((row.get("share") or "0").replace(",", "."))
        if share >= TELLING_SHARE and "rss" in row:
            self.evidence.implied_total_bytes = 100 * (binary_size(row["rss"]) or 0) / share
        if self.evidence.now != self.evidence.when(stamp):
            self._last_pid, self._unnumbered = None, {}
        if not (self._lists_threads and row.get("pid") == self._last_pid):
            # With no pid, the second `python` of one listing is the second of the next.
            name = row.get("command") or ""
            turn = self._unnumbered[name] = self._unnumbered.get(name, 0) + 1
            if instance := add_row(self.evidence, "ps", row, turn):
                self._seen[instance] = None
        self._last_pid = row.get("pid")
        return True

    def end(self) -> None:
        is_still = all(
            sample == each.samples[0] and stamp == each.stamps[0]
            for each in self._seen
            for stamp, sample in zip(each.stamps, each.samples, strict=True)
        )
        for each in self._seen if is_still and self._headers < 2 else ():
            del each.stamps[1:], each.samples[1:]  # `ps H` has a row for each thread
        if self._lacking_line:
            self.evidence.doubt("this `ps` has no RSS column. Use `ps aux`.", self._lacking_line)
        elif self._headless_line:
            self.evidence.doubt(
                "these columns have no header, so their meaning is unknown. Put one above them, "
                "such as `PID RSS COMMAND`.",
                self._headless_line,
            )
