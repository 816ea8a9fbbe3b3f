"""Reads a process's mappings from `pmap -x`, and `/proc/PID/smaps`, `smaps_rollup` and `status`."""

import re

from memwhy.pasted.parsed import Instance, Parsed, Phase, reader
from memwhy.pasted.snapshots.meminfo import kib_fields
from memwhy.pasted.text import Block, Line

_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "memfd:", "/SYSV", "/dev/zero", "zero", "[ shmid")
_PMAP_TITLE = re.compile(r"(\d{1,9}): +(\S.*)")
_PMAP_ROW = re.compile(
    r"(?i)[0-9a-f]{8,16} \d+ (\d{1,16}) (\d{1,16}) ([r-][w-][x-][s-][r-]?) ?(.*)"
)
_PLAIN_PMAP_ROW = re.compile(r"[0-9a-f]{8,16} \d+K [r-][w-][x-]", re.IGNORECASE)
_HEADING = re.compile(r"([0-9a-f]+)-[0-9a-f]+ ...([ps]) [0-9a-f]+ \S+ \d+ ?(.*)", re.IGNORECASE)
_TYPED = re.compile(r"/proc/(\d{1,9})/s")
_PID_OR_NAME = re.compile(r"(pid)\s?: ?(\d{1,9})|(name) ?: ?(.+)", re.IGNORECASE)
_OTHER = re.compile(r"\w+ ?:(?: ?[\w,./() -]*)")
_FIELDS = {"rss", "pss", "anonymous", "pss_anon", "pss_shmem", "swap", "private_dirty"}
_RSS = {"rss", "vmrss"}
_STATUS = {"rssanon": "anonymous", "rssfile": "file", "rssshmem": "shared", "vmswap": "swapped"}


def _add_mapping(
    instance: Instance, name: str, is_shared: bool, rss: float, anonymous: float, pss: float | None
) -> None:
    sample = instance.samples[-1]
    kind = "shared" if is_shared and name.startswith(_SHARED_MEMORY) else "file"
    sizes = {"anonymous": anonymous, "file": 0.0, "shared": 0.0}
    sizes |= {kind: rss - anonymous, "stacks": anonymous if "stack" in name and "[" in name else 0}
    if pss is not None:
        own = pss * anonymous / rss if rss else 0
        shared = pss - own if kind == "shared" else 0
        sizes |= {"pss": pss, "anonymous_pss": own, "shared_pss": shared}
    for key, size in sizes.items():
        sample[key] = sample.get(key, 0) + size
    if name and not name.startswith("["):
        path = name if name.startswith("/") else f"/{name}"
        instance.regions[f"{kind}-region", path] += int(rss - anonymous)
        instance.regions["anonymous-region", path] += int(anonymous)


def _start(parsed: Parsed, line: Line, source: str, pid: int, command: str) -> Instance:
    instance = parsed.instance(source, pid, pid, command)
    instance.add(line.when)
    instance.regions.clear()
    return instance


@reader(Phase.TOOL, " r-", " rw")
def pmap(block: Block, parsed: Parsed) -> None:
    who, instance = (0, ""), None
    for line in block:
        if title := _PMAP_TITLE.fullmatch(line.whole):
            who, instance = (int(title[1]), title[2]), None
        elif line.whole.lower().startswith(("address kbytes", "total kb")):
            instance = None
        elif row := _PMAP_ROW.fullmatch(line.whole):
            instance = instance or _start(parsed, line, "pmap", *who)
            rss, dirty, name = int(row[1]) << 10, int(row[2]) << 10, row[4]
            is_shared = row[3][3].lower() == "s"
            anonymous = 0 if is_shared else rss if name[:1] in "[" else min(rss, dirty)
            _add_mapping(instance, name.replace("STACK", "stack"), is_shared, rss, anonymous, None)
        elif _PLAIN_PMAP_ROW.match(line.whole):
            raise line.error("this `pmap` shows reserved addresses, not memory. Use `pmap -x`.")
        else:
            continue
        line.take()


def _add_fields(
    instance: Instance | None, fields: dict[str, int], mapping: tuple[str, bool] | None
) -> None:
    """Add the fields of one `mapping` (its name, and whether it is shared), or of the process."""
    rss = fields.get("rss", fields.get("vmrss"))
    if rss is None or instance is None:
        return
    sample, anonymous = instance.samples[-1], min(rss, fields.get("anonymous", 0))
    if mapping:
        _add_mapping(instance, *mapping, rss, anonymous, fields.get("pss"))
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


@reader(Phase.LISTING, "kb", "kib")
def smaps(block: Block, parsed: Parsed) -> None:
    instance, mapping, address, fields, status = None, None, -1, dict[str, int](), dict[str, str]()
    is_status = block.has("vmpeak", "vmflags")
    is_listing = block.has("rss:", "rss :", "memtotal", "memfree", "anonpages")

    def start(line: Line) -> Instance:
        pid = typed[1] if (typed := line.above(_TYPED)) else status.get("pid", 0)
        return _start(parsed, line, "smaps", int(pid), status.get("name", ""))

    for line in block:
        if heading := _HEADING.fullmatch(line.whole):
            _add_fields(instance, fields, mapping)
            is_whole, last, address = heading[3].lower() == "[rollup]", address, int(heading[1], 16)
            instance = start(line) if is_whole or not mapping or address <= last else instance
            fields, mapping = {}, None if is_whole else (heading[3], heading[2].lower() == "s")
        elif found := dict(kib_fields(line.rest)):
            if not (is_listing or found.keys() & {*_FIELDS, *_STATUS, "vmrss"}):
                continue
            if found.keys() & _RSS and (not instance or fields.keys() & _RSS):
                _add_fields(instance, fields, mapping)
                instance, fields, mapping = start(line), {}, None
            fields |= found
        elif not (is_status and _OTHER.fullmatch(line.rest)):
            continue
        elif who := _PID_OR_NAME.fullmatch(line.rest):
            status[(who[1] or who[3]).lower()] = who[2] or who[4]
        line.take()
    _add_fields(instance, fields, mapping)
