"""Reads containers' working sets from `kubectl top`, with or without its header, and from `docker
stats` or `podman stats`, as the table, any `--format` of it, or JSON."""

import re

from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.sizes import quantity
from memwhy.pasted.text import Block, Line

_TOP_HEADER = re.compile(r"(?:\S+ ){1,3}cpu ?\(cores\) .*memory ?\(bytes\).*", re.IGNORECASE)
_TOP_ROW = re.compile(
    r"((?:[a-z0-9][\w.-]* ){1,3})\d+m (?:\d+% )?(\d+[kmgt]i)(?: \d+%)?(?: \d+[kmgt]i(?: \S+)?)?"
    r"|_+ _+|\d+m \d+[kmgt]i",  # with --sum
    re.IGNORECASE,
)
_SIZE = r"\d+(?:\.\d+)?(?:e\+\d+)? ?[kmgtp]?i?b"
_PAIR = re.compile(rf"(?<![\w.])({_SIZE}) ?/ ?({_SIZE})\b", re.IGNORECASE)
_HEADER = re.compile(r"mem usage ?/ ?limit|net i/?o|block i/?o", re.IGNORECASE)
_JSON = re.compile(r'"(name|id|container|mem_?usage)" ?: ?"([^"]*)"', re.IGNORECASE)
_WORD = re.compile(r"(?<![^\s,;|\"])[a-z0-9][\w.-]*(?=:?(?:[\s,;|\"]|$))", re.IGNORECASE)
_ID = re.compile(r"[0-9a-f]{12}|[0-9a-f]{64}")
_TYPED = re.compile(r"(docker|podman|nerdctl).* stats", re.IGNORECASE)
_LOGGED = re.compile(r"(?!.*\d\.\d\d%).*(?:=|\b(gpu|vram|cuda|mem|rss|ram))", re.IGNORECASE)
# A row starts with an id, a name or both. More words make a sentence, as in a program's log.
MAX_NAME_WORDS = 2


@reader(Phase.TOOL, "0mi", "0gi", "0ki")
def kubectl_top(block: Block, parsed: Parsed) -> None:
    has_namespace = False
    for line in block:
        if _TOP_HEADER.fullmatch(line.rest):
            has_namespace = line.rest.lower().startswith("namespace")
        elif not (row := _TOP_ROW.fullmatch(line.rest)):
            continue
        elif row[1] and (names := row[1].split())[-1] != "POD":  # old versions list the sandbox
            label = "/".join(names[has_namespace and len(names) > 1 :])
            instance = parsed.instance("kubectl", row[1], label=label)
            instance.measure = "working set"
            instance.add(line.when, rss=quantity(row[2]) or 0)
        line.take()


def _add(parsed: Parsed, line: Line, name: str, pair: re.Match[str]) -> None:
    used_bytes, limit_bytes = quantity(pair[1]), quantity(pair[2])
    if used_bytes:  # a stopped container shows 0B / 0B
        instance = parsed.instance("docker", name, label=name or "the container")
        instance.measure = "working set"
        instance.limit = ("cgroup", limit_bytes) if limit_bytes else None
        instance.add(line.when, rss=used_bytes)


@reader(Phase.TOOL, "b / 0", "b/0", "b /0", "b/ 0")
def docker_stats(block: Block, parsed: Parsed) -> None:
    pair_at: int | None = None  # which "a / b" pair in a row is memory, and not I/O
    name, is_json = "", block.has("memusage", "mem_usage")
    for line in block:
        text, pairs = line.rest, [*_PAIR.finditer(line.rest)]
        fields = {key.lower(): value for key, value in _JSON.findall(text)} if is_json else {}
        if fields and text.startswith(("{", '"')):  # Podman gives each field a line of its own
            name = fields.get("name") or fields.get("container") or fields.get("id") or name
            if pair := _PAIR.fullmatch(fields.get("memusage") or fields.get("mem_usage") or ""):
                _add(parsed, line, name, pair)
        elif "m" in (titles := [title[0].lower() for title in _HEADER.findall(text)]):
            pair_at = titles.index("m")
        elif len(pairs) > (pair_at or 0) and not text.startswith("|"):
            words = _WORD.findall(text[: pairs[0].start()])
            words = words or _WORD.findall(text[pairs[-1].end() :])[-1:]
            pair_at = 0 if pair_at is None and line.above(_TYPED) else pair_at
            # With no header, accept only Docker's exact format: "1.5GiB / 2GiB".
            is_bare = re.fullmatch(r"\S+iB / \S+iB", pairs[0][0]) and not _LOGGED.match(text)
            if len(words) > MAX_NAME_WORDS or (pair_at is None and not is_bare):
                continue
            names = [word for word in words if not _ID.fullmatch(word)] or words or [""]
            _add(parsed, line, names[-1], pairs[pair_at or 0])
        else:
            continue
        line.take()
