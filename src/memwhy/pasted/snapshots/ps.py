"""Reads `ps`, `pidstat -r` and `smem` with any columns under a header, and headless `ps aux`."""

import re
from functools import lru_cache

from memwhy.pasted.parsed import Instance, Parsed, Phase, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import Block, Line

_AUX = "USER PID %CPU %MEM VSZ RSS TTY STAT START TIME COMMAND"
_NAMES = {"RSZ": "RSS", "RES": "RSS", "PMEM": "%MEM", "CMD": "COMMAND", "ARGS": "COMMAND"}
_NAMES |= {"COMM": "COMMAND", "TID": "LWP", "SPID": "LWP", "LSTART": "STARTED"}
_NAMES |= {"NAME": "COMMAND", "VIRT": "VSZ"}
_DECIMAL = r"\d+(?:[.,]\d+)?"
_SIZE = rf"{_DECIMAL}[kmgtp]?"
_CELLS = {
    "PID": r"(?P<pid>\d{1,9})",
    "TGID": r"(?P<tgid>\d{1,9})",
    **{name: rf"(?P<{name.lower()}>{_SIZE}%?)" for name in ("RSS", "PSS", "USS", "SHR", "VSZ")},
    "USER": r"(?P<user>\S+)",
    "%MEM": rf"(?P<share>{_DECIMAL})",
    "%CPU": _DECIMAL,
    "S": r"[a-z]",
    "TIME": r"[\d:.-]*:[\d.]+",
    "START": r"\S+(?: \d\d?)?",
    "STARTED": r"\S+(?: \w+ \d+ [\d:]+ \d+| \d\d?)?",
    "COMMAND": r"(?P<command>.+?)",
}
_OTHER_COLUMNS = {"UID", "PPID", "TTY", "TT", "STAT", "STIME", "ELAPSED", "SZ", "LWP", "SWAP"}
_TYPED = re.compile(r"\bps\b.* -?\w*o ([\w%=,]+)", re.IGNORECASE)
_TYPED_THREADS = re.compile(r"\bps (?:\S+ )*?(?:[a-z]*H[a-z]*|-[a-z]*[LT][a-z]*)\b")
_HEADLESS = re.compile(r"\d+ \d+ [^\d\s].*")
# The commands that produced the listing, which are left out of it.
_LISTERS = re.compile(
    r"(?i)(\S*python\S* (?=\S*smem))?(\S*/)?(e?grep|rg|ps|h?top|watch|smem|pidstat)( |$)"
)
_TREE = re.compile(r"^(?:[|\\_`\- ]*(?:\\_|`-) |[│├└─ ]+)")
# %MEM has one decimal, so only from this value up is it precise enough to give the host's RAM.
MIN_MEM_PERCENT = 1.0


def row_pattern(words: list[str]) -> re.Pattern[str]:
    columns = [_NAMES.get(word, word) for word in words]
    last = {name: index for index, name in enumerate(columns)}
    cells = (_CELLS.get(x, r"\S+") if last[x] == at else r"\S+" for at, x in enumerate(columns))
    return re.compile(" ".join(cells), re.IGNORECASE)


@lru_cache(maxsize=4096)
def _program(cell: str) -> str | None:
    """Return a command without its tree drawing, or None if it is the listing's own."""
    return None if _LISTERS.match(command := _TREE.sub("", cell)) else command


def add_row(
    parsed: Parsed, source: str, row: dict[str, str], line: Line, repeat: int = 0
) -> Instance | None:
    """Add a row as a sample. With no pid, match listings by `repeat`: the nth row of that name."""
    command, pid = _program(row.get("command") or ""), int(row.get("pid") or 0)
    if "%" in row.get("pss", row.get("uss", "")):
        raise line.error("this `smem` shows shares of memory, and no sizes. Run it without -p.")
    sizes = {x: n for x in ("rss", "pss", "uss") if (n := binary_size(row.get(x, ""))) is not None}
    if not any(sizes.values()) or command is None:
        return None
    label = f"user {row['user']}" if "user" in row and not (pid or command) else None
    key = (pid, command.partition(" ")[0]) if pid else (label or command, repeat)
    instance = parsed.instance(source, key, pid, command, label)
    if "rss" not in sizes:
        instance.measure = "PSS" if "pss" in sizes else "USS"
    instance.add(line.when, **{"rss": max(sizes.values())} | sizes)
    return instance


def _header(words: list[str], line: Line, parsed: Parsed) -> list[str]:
    if "RSS" in words and words[0] in ("TIME", "DATE", "TIMESTAMP"):
        words = words[1:]  # `Line.rest` lacks the rows' timestamps too
    columns = [_NAMES.get(word, word) for word in words]
    known = {name for name in columns if name in _CELLS or name in _OTHER_COLUMNS}
    if not (2 <= len(known) >= len({*columns}) / 2 and {"PID", "COMMAND", "PSS"} & known):
        return []
    if not {"RSS", "PSS", "USS"} & known:
        parsed.add_error("this `ps` has no RSS column. Use `ps aux`.", line.number)
        return []
    return columns


@reader(Phase.LISTING)
def read(block: Block, parsed: Parsed) -> None:
    aux, columns, pattern = row_pattern(_AUX.split()), list[str](), None
    seen, repeats, last, headers = dict[Instance, None](), dict[str, int](), None, 0
    for line in block:
        match = pattern and pattern.fullmatch(line.rest)
        header = [] if match else _header(line.rest.upper().split(), line, parsed)
        typed = not (pattern or header) and line.above(_TYPED)
        asked = typed and _header(typed[1].upper().replace("=", "").split(","), line, parsed)
        if found := header or asked:
            columns, pattern, repeats, last = found, row_pattern(found), {}, None
            match, headers = pattern.fullmatch(line.rest), headers + 1
        if header or (pattern and line.rest.startswith("Average:")):
            line.take()
        elif pattern and "PSS" in columns and re.fullmatch("-{10,}", line.rest):
            block.text.take(range(line.at, line.at + 2))  # `smem -t` has a rule and then the sums
        elif match := match or aux.fullmatch(line.rest):
            row, when = match.groupdict(), (stamp := line.when) and stamp[2]
            share = float((row.get("share") or "0").replace(",", "."))
            if share >= MIN_MEM_PERCENT and (rss := binary_size(row.get("rss", ""))):
                block.text.host_bytes = parsed.remarks["host_bytes"] = int(100 * rss / share)
            repeats = {} if last and last[0] != when else repeats
            is_same_pid = last == (when, row.get("pid"))
            if not (is_same_pid and ("LWP" in columns or line.above(_TYPED_THREADS))):
                name = row.get("command") or row.get("user") or ""
                repeats[name] = repeats.get(name, 0) + 1
                if instance := add_row(parsed, "ps", row, line, repeats[name]):
                    seen[instance] = None
            last = when, row.get("pid")
            line.take()
        elif _HEADLESS.fullmatch(line.rest):
            message = "these columns have no header. Put one above them, such as `PID RSS COMMAND`."
            parsed.add_error(message, line.number)
    # In a single listing, `ps H` gives each thread an identical row. Keep one sample of them.
    is_constant = all(x.samples == x.samples[:1] * x.length and not x.stamps[-1] for x in seen)
    is_listing = headers == 1 or (not headers and len({x.length for x in seen}) > 1)
    for each in seen if is_constant and is_listing else ():
        del each.stamps[1:], each.samples[1:]
