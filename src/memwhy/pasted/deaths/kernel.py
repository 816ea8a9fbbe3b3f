"""Reads the kernel's OOM kill report, from 2.6 on, as `dmesg`, syslog or the journal show it.

Each of those puts something else in front of a line, so the patterns look anywhere in it. The
wording is that of mm/oom_kill.c, mm/memcontrol.c and mm/show_mem.c.
"""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.parsed import Kill, Parsed, Party, Phase, reader
from memwhy.pasted.sizes import HUGE_BYTES
from memwhy.pasted.text import Block
from memwhy.units import KIB

_N = r"(\d{1,20})"
_INVOKED = re.compile(r"([^\s\];\"]{1,16}) invoked oom-killer", re.IGNORECASE)
_COMM = re.compile(r"pid: \d+,? comm: (.{1,16}?) (?:kdump|not tainted|tainted)", re.IGNORECASE)
_KILLED = re.compile(
    rf"(?i)kill(ed)? process {_N}(?:, uid \d+,)? \((.{{0,32}}?)\)(?![^\s.,\"])(.*)"
)
_CHOSEN = re.compile(rf"oom-kill:constraint=constraint_(\w+)(?:.*,task=(.*),pid={_N})?", re.I)
_CGROUP = re.compile(r"(?:oom_memcg=|as a result of limit of |cgroup stats for )(/[^,:\s]*)", re.I)
_USAGE = re.compile(rf"memory: usage {_N}kB, limit {_N}kB", re.IGNORECASE)
_TASKS = re.compile(r"\[ ?pid ?\] (uid tgid .*?) name", re.IGNORECASE)
_TASK = re.compile(rf"\[ ?{_N}\] (\d+ \1 \d+ \d+(?: -?\d+)*) ([^\"\n]+)")
_IN_KIB = re.compile(rf"\b(total-vm|(?:anon|file|shmem)-rss):{_N}kB", re.IGNORECASE)
_PAGES = re.compile(rf"{_N} pages (RAM|reserved)\b", re.IGNORECASE)
_SMALLEST_BLOCK = re.compile(r"(?:DMA\d*|Normal): \d+\*(\d{1,3})kB", re.IGNORECASE)
_HUGE = re.compile(rf"hugepages_total={_N} .*hugepages_size={_N}kB", re.IGNORECASE)
# Mem-Info counts pages. A cgroup's figures are in bytes under v2, and in KB under v1.
_PART = re.compile(rf"\b(shmem|slab_unreclaimable|sock)([: ]){_N}(KB)?\b", re.IGNORECASE)
_PARTS = {"shmem": "shared", "slab_unreclaimable": "kernel", "sock": "sockets"}
_AFTERMATH = re.compile(r"oom_reaper|memory\.oom\.group|sharing same memory", re.IGNORECASE)
_REPORT_LINES = (_TASK, _INVOKED, _KILLED, _CHOSEN, _USAGE, _TASKS, _CGROUP, _PAGES)
_DETAILS = (_COMM, _SMALLEST_BLOCK, _HUGE, _PART)  # these count only inside a report
_PAGE_SIZES = (4 * KIB, 16 * KIB, 64 * KIB)
# A report has a line for each task, and at most about this many others in a row.
MAX_OTHER_LINES = 300


def _breakdown(report: str, page_bytes: int, is_cgroups: bool) -> dict[str, int]:
    """Return bytes by kind of memory. The first figure of each is for the whole host or cgroup."""
    parts = {kind.lower(): int(count) * page_bytes for count, kind in _PAGES.findall(report)}
    parts["huge"] = sum(int(count) * int(kib) * KIB for count, kib in _HUGE.findall(report))
    own: dict[str, int] = {}
    for name, mark, count, unit in _PART.findall(report):
        kind = _PARTS[name.lower()]
        if mark == ":" and not unit:
            parts.setdefault(kind, int(count) * page_bytes)
        elif is_cgroups:
            own[kind] = max(own.get(kind, 0), int(count) * (KIB if unit else 1))
    return parts | own


def _add_report(report: str, parsed: Parsed) -> None:
    header, chosen, usage = _TASKS.search(report), _CHOSEN.search(report), _USAGE.search(report)
    columns = (header[1].lower() if header else "uid tgid total_vm rss").split()
    rows = {
        Party(name, int(pid)): dict(zip(columns, map(int, cells.split()), strict=False))
        for pid, cells, name in _TASK.findall(report)
    }
    listed, named = {party.pid: party for party in rows}, _KILLED.findall(report)
    killed: dict[Party, dict[str, int]] = {}
    for _, pid, name, rest in (each for each in named if each[0]):
        sizes = {kind.lower(): int(kib) for kind, kib in _IN_KIB.findall(rest)}
        killed[listed.get(int(pid), Party(name, int(pid)))] = sizes
    # An old kernel may kill a child in place of the process that it chose.
    picked = [(name, pid) for _, pid, name, _ in named] + ([chosen.group(2, 3)] if chosen else [])
    victims = [*killed] or [listed.get(int(p), Party(n, int(p))) for n, p in picked[:1] if p]
    if not ((invoked := _INVOKED.search(report)) or victims or rows):
        return
    # The victim's virtual size is given both in pages and in kB, which reveals the page size.
    seen_kib = [*map(float, _SMALLEST_BLOCK.findall(report))] + [
        sizes["total-vm"] / rows[party]["total_vm"]
        for party, sizes in killed.items()
        if "total-vm" in sizes and rows.get(party, {}).get("total_vm")
    ]
    page_bytes = min(_PAGE_SIZES, key=lambda size: abs(size - KIB * [0, *seen_kib][-1]))
    if rows and not seen_kib:
        parsed.assume(
            "The log does not show the size of a page, which was taken to be 4 KiB.",
            "Paste the whole report, down to `Killed process`.",
        )
    held = {party: row.get("rss", 0) * page_bytes for party, row in rows.items()}
    for party, sizes in killed.items():
        held[party] = KIB * (sum(sizes.values()) - sizes.get("total-vm", 0)) or held.get(party, 0)
    constraint = chosen[1].lower() if chosen else ""
    is_cgroups = bool(usage) or constraint == "memcg" or "memory cgroup out" in report.lower()
    parts = _breakdown(report, page_bytes, is_cgroups)
    installed, reserved = parts.pop("ram", 0), parts.pop("reserved", 0)
    parts["swapped"] = page_bytes * sum(rows.get(each, {}).get("swapents", 0) for each in victims)
    limit_bytes = int(usage[2]) * KIB if usage else 0 if is_cgroups else installed - reserved
    if not is_cgroups:  # `bound` means that only the job's NUMA nodes were full
        parts |= {"installed": installed, "bound": int(constraint in ("cpuset", "memory_policy"))}
    death = Death(
        killer="kernel",
        source="cgroup" if is_cgroups else "host",
        limit_bytes=limit_bytes if 0 < limit_bytes < HUGE_BYTES else None,
        used_bytes=int(usage[1]) * KIB if usage else None,
        parts={name: size for name, size in parts.items() if 0 < size < HUGE_BYTES},
        asker=(_COMM.search(report) or invoked)[1] if invoked else None,  # `Comm` is untruncated
        place=cgroup[1] if is_cgroups and (cgroup := _CGROUP.search(report)) else "",
    )
    held = {party: size for party, size in held.items() if 0 < size < HUGE_BYTES}
    parsed.kills.append(Kill(death, victims, held))


@reader(Phase.MESSAGE, "oom-kill", "killed process 0", "kill process 0", "oom_score_adj name")
def read(block: Block, parsed: Parsed) -> None:
    reports: list[list[str]] = []
    last_at, named, is_group = 0, None, False
    for line in block:
        for text in line.whole.split("#012"):  # rsyslog joins the lines of one message
            is_near = bool(reports) and line.at - last_at <= MAX_OTHER_LINES
            is_over, victim = named and named[1], _KILLED.search(text)
            is_open = is_near and not is_over and not _INVOKED.search(text)
            if victim and named and is_near:  # a cgroup's processes may all be killed at once
                is_open = victim[2] == named[2] or bool(victim[1] and (is_group or not is_over))
            if _AFTERMATH.search(text):
                is_group |= "oom.group" in text
            elif any(each.search(text) for each in _REPORT_LINES):
                if not is_open:
                    reports.append([])
                    named, is_group = None, False
            elif not (is_open and any(each.search(text) for each in _DETAILS)):
                continue
            for report in reports[-1:]:
                report.append(text.strip())
            line.take(since=last_at if is_open else None)
            last_at, named = line.at, victim or named
    for report in reports:
        _add_report("\n".join(report), parsed)
