"""Reads `top` and `htop`. With `-H`, and in `htop`, each thread's row has its process's sizes."""

import re

from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.snapshots.ps import add_row, row_pattern
from memwhy.pasted.text import Block, Line
from memwhy.units import MIB

Row = dict[str, str]
_COUNTS = re.compile(r"(tasks|threads) ?: ?\d+ total|%?cpu\S{0,5} ?:|top - \d\d:", re.IGNORECASE)
_SUMMARY = re.compile(r"(?:([kmgt]i)b )?(mem|swap) ?:(.*(?:total|used).*)", re.IGNORECASE)
_FIGURE = re.compile(r"(\d+(?:[.,]\d+)?)k?[ +](total|free|used|buff/cache|avail)", re.IGNORECASE)
_TYPED = re.compile(r"\btop\b.* -[a-z]*H")
_WORD = re.compile(r"[^ △▽]+")  # `htop` marks the sort column with a triangle
_HOST_NAMES = {"buff/cache": "cached", "avail": "available"}
_USUAL_COLUMNS = "PID USER PR NI VSZ RSS SHR S %CPU %MEM TIME COMMAND"
# Identical rows this large are threads. Smaller ones may be idle workers forked from one parent.
MIN_THREADED_BYTES = 256 * MIB
# `top` reads one thread after another, and meanwhile their RSS may change by about this share.
THREAD_SPREAD = 0.02


def _group_threads(
    rows: list[Row], listed: str | None, total_bytes: float, parsed: Parsed
) -> list[list[Row]]:
    """Group one screen's rows by process. `listed` is "tasks" or "threads", if the text says."""
    families: dict[object, list[Row]] = {}
    for row in rows:
        size_bytes = binary_size(row["rss"]) or 0
        key: object = row.get("tgid") or row["pid"]
        if "tgid" not in row and listed == "threads":
            key = row.get("vsz") or row["rss"]
            first_bytes = binary_size(families.get(key, [row])[0]["rss"]) or 0
            if abs(size_bytes - first_bytes) > THREAD_SPREAD * first_bytes:
                key = key, row["rss"]
        elif "tgid" not in row and size_bytes >= MIN_THREADED_BYTES:
            key = row.get("vsz"), row["rss"], row.get("shr")
        families.setdefault(key, []).append(row)
    found = []
    for family in families.values():
        summed_bytes = len(family) * (binary_size(family[0]["rss"]) or 0)
        is_apart = listed == "tasks" and not 0 < total_bytes < summed_bytes  # old -H says tasks too
        found += [[row] for row in family] if is_apart else [family]
        if len(family) > 1 and not (is_apart or listed == "threads" or "tgid" in family[0]):
            parsed.assume(
                "Rows with the very same sizes were read as threads of one process.",
                "`ps aux` lists only processes.",
            )
    return found


@reader(Phase.TOOL, " res ", "top - ", "b mem", ":00.00 ")
def read(block: Block, parsed: Parsed) -> None:
    pattern, host, listed = row_pattern(_USUAL_COLUMNS.split()), dict[str, float](), None
    frames: list[tuple[Line, dict[str, Row]]] = []
    is_open = False
    for line in block:
        if row := pattern.fullmatch(line.rest):
            # `grep` may have left out the lines between frames.
            if not is_open or line.stamp or row["pid"] in frames[-1][1]:
                frames.append((line, {}))
            frames[-1][1][row["pid"]] = row.groupdict()
        elif counts := _COUNTS.match(line.whole):
            listed = counts[1].lower() if counts[1] else listed
        elif summary := _SUMMARY.match(line.whole):
            unit, is_memory = summary[1] or "k", summary[2].lower() == "mem"
            host = parsed.hosts["top"].add(line.when) if is_memory else host
            for number, word in _FIGURE.findall(summary[3].lower()):
                if is_memory or word == "avail":
                    host[_HOST_NAMES.get(word, word)] = binary_size(number + unit) or 0
        elif {"PID", "RES", "COMMAND"} <= {*(words := _WORD.findall(line.whole.upper()))}:
            pattern, listed = row_pattern(words), "threads" if line.above(_TYPED) else listed
        else:
            is_open = False
            continue
        is_open = bool(row)
        line.take()
    leaders: dict[str, Row] = {}  # by thread id, since the threads on screen change
    for line, rows in frames:
        for family in _group_threads([*rows.values()], listed, host.get("total", 0), parsed):
            first = min(family, key=lambda each: int(each["pid"])) if family[1:] else family[0]
            if listed == "threads" or len(family) > 1:
                known = (leaders[each["pid"]] for each in family if each["pid"] in leaders)
                leader = next(known, first | {"pid": first.get("tgid") or first["pid"]})
                leaders |= {each["pid"]: leader for each in family}
                first = first | {"pid": leader["pid"], "command": leader["command"]}
            add_row(parsed, "top", first, line)
