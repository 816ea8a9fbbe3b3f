"""The kernel's report of an OOM kill, from 2.6 on, as `dmesg`, syslog or the journal show it.

Each of those puts something else in front of a line, so the patterns look anywhere in it. The
wording is that of mm/oom_kill.c, mm/memcontrol.c and mm/show_mem.c.
"""

import re
from dataclasses import dataclass, field

from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Kill, Party, Reader
from memwhy.pasted.sizes import MOST_BYTES
from memwhy.units import KIB

_N = r"(\d{1,20})"
_INVOKED = re.compile(r"([^\s\];\"]{1,16}) invoked oom-killer", re.IGNORECASE)
_COMM = re.compile(r"pid: \d+,? comm: (.{1,16}?) (?:kdump|not tainted|tainted)", re.IGNORECASE)
_KILLED = re.compile(
    rf"kill(ed)? process {_N}(?:, uid \d+,)? \((.{{0,32}}?)\)(?=[ .,\"]|$)", re.IGNORECASE
)
_CHOSEN = re.compile(
    rf"oom-kill:constraint=constraint_(\w+)(?:.*,task=(.*),pid={_N})?", re.IGNORECASE
)
_CGROUP = re.compile(
    r"(?:oom_memcg=|as a result of limit of |cgroup stats for )(/[^,:\s]*)", re.IGNORECASE
)
_USAGE = re.compile(rf"memory: usage {_N}kB, limit {_N}kB", re.IGNORECASE)
_TASKS = re.compile(r"\[ ?pid ?\] (uid tgid .*?) name", re.IGNORECASE)
_TASK = re.compile(rf"\[ ?{_N}\] (\d+ \1 \d+ \d+(?: -?\d+)*) ([^\"]+)")
_IN_KIB = re.compile(rf"\b(total-vm|(?:anon|file|shmem)-rss):{_N}kB", re.IGNORECASE)
_PAGES = re.compile(rf"{_N} pages (RAM|reserved)\b", re.IGNORECASE)
_SMALLEST_BLOCK = re.compile(r"(?:DMA\d*|Normal): \d+\*(\d{1,3})kB", re.IGNORECASE)
_HUGE = re.compile(rf"hugepages_total={_N} .*hugepages_size={_N}kB", re.IGNORECASE)
# Mem-Info counts pages. A cgroup's figures are in bytes under v2, and in KB under v1.
_PART = re.compile(rf"\b(shmem|slab_unreclaimable|sock)([: ]){_N}(KB)?\b", re.IGNORECASE)
_PARTS = {"shmem": "shared", "slab_unreclaimable": "kernel", "sock": "sockets"}
_USUAL_COLUMNS = ["uid", "tgid", "total_vm", "rss"]
_PAGE_SIZES = (4 * KIB, 16 * KIB, 64 * KIB)
_AFTERMATH = re.compile(r"oom_reaper|memory\.oom\.group|sharing same memory", re.IGNORECASE)
# A report has a line for each task, and at most about this many others in a row.
MOST_OTHER_LINES = 300


@dataclass
class _Report:
    asker: str | None = None
    is_cgroups: bool = False
    is_nodes: bool = False  # the NUMA nodes that the job was bound to were full
    is_group_kill: bool = False
    cgroup: str = ""
    used_bytes: int | None = None
    limit_bytes: int | None = None
    page_bytes: int | None = None
    pages: dict[str, int] = field(default_factory=dict)
    parts: dict[str, int] = field(default_factory=dict)
    columns: list[str] = field(default_factory=_USUAL_COLUMNS.copy)
    tasks: dict[int, tuple[str, dict[str, int]]] = field(default_factory=dict)
    chosen: Party | None = None  # old kernels may kill its child in its place
    killed: dict[Party, dict[str, int]] = field(default_factory=dict)

    def page_size(self) -> int | None:
        """The victim's addresses are given both in pages and in kB."""
        for party, sizes in self.killed.items():
            pages = self.tasks.get(party.pid, ("", {}))[1].get("total_vm")
            if pages and "total-vm" in sizes:
                return min(_PAGE_SIZES, key=lambda size: abs(size - sizes["total-vm"] / pages))
        return self.page_bytes

    def kill(self) -> Kill:
        page_bytes = self.page_size() or _PAGE_SIZES[0]
        held = {
            Party(name, pid): row["rss"] * page_bytes
            for pid, (name, row) in self.tasks.items()
            if 0 < row["rss"] * page_bytes < MOST_BYTES
        }
        parties = {party.pid: party for party in held}
        victims = [
            parties.get(each.pid, each) for each in self.killed or filter(None, [self.chosen])
        ]
        for victim, sizes in zip(victims, self.killed.values(), strict=False):
            if 0 < (rss := sum(sizes.values()) - sizes.get("total-vm", 0)) < MOST_BYTES:
                held[victim] = rss
        parts = {name: count * page_bytes for name, count in self.pages.items()} | self.parts
        installed, reserved = parts.pop("ram", 0), parts.pop("reserved", 0)
        parts["swapped"] = page_bytes * sum(
            self.tasks[each.pid][1].get("swapents", 0) for each in victims if each.pid in self.tasks
        )
        limit_bytes = self.limit_bytes
        if not self.is_cgroups:
            limit_bytes = max(0, installed - reserved)
            parts |= {"installed": installed, "bound": self.is_nodes}
        death = Death(
            killer="kernel",
            source="cgroup" if self.is_cgroups else "host",
            limit_bytes=limit_bytes if limit_bytes and limit_bytes < MOST_BYTES else None,
            used_bytes=self.used_bytes,
            parts={name: int(size) for name, size in parts.items() if 0 < size < MOST_BYTES},
            asker=self.asker,
            place=self.cgroup * self.is_cgroups,
        )
        return Kill(death, victims, held)


class Kernel(Reader):
    cues = ("oom-kill", "killed process 0", "kill process 0", "oom_score_adj name")

    def begin(self) -> None:
        self._report: _Report | None = None
        self._last_line = 0

    def end(self) -> None:
        report, self._report = self._report, None
        if not report or not (report.asker or report.killed or report.chosen or report.tasks):
            return
        if report.tasks and not report.page_size():
            self.evidence.assume(
                "The log does not show the size of a page, which was taken to be 4 KiB.",
                "Paste the whole report, down to `Killed process`.",
            )
        self.evidence.kill(report.kill())

    def _open(self) -> _Report:
        """What comes after the victim belongs to the next report."""
        if self._report is None or self._report.killed:
            self.end()
            self._report = _Report()
        return self._report

    def _take_victim(self, line: str, found: re.Match[str]) -> None:
        party, last = Party(found[3], int(found[2])), self._report
        if found[1] and last and last.killed and (last.is_group_kill or party in last.killed):
            report = last
        else:
            if not found[1] and last and last.chosen and last.chosen != party:
                self.end()
            report = self._open()
        report.is_cgroups |= "memory cgroup" in line.lower()
        if found[1]:
            report.killed[party] = {
                name.lower(): int(kib) * KIB for name, kib in _IN_KIB.findall(line)
            }
        else:
            report.chosen = party

    def _take_figures(self, line: str, report: _Report) -> bool:
        """The first of each kind is the whole host's or cgroup's. Those of its parts follow."""
        if pages := _PAGES.search(line):
            report.pages[pages[2].lower()] = int(pages[1])
        elif huge := _HUGE.search(line):
            report.parts["huge"] = report.parts.get("huge", 0) + int(huge[1]) * int(huge[2]) * KIB
        elif block := _SMALLEST_BLOCK.search(line):
            report.page_bytes = int(block[1]) * KIB
        elif parts := _PART.findall(line):
            for name, mark, count, unit in parts:
                kind = _PARTS[name.lower()]
                if mark == ":" and not unit:
                    report.pages.setdefault(kind, int(count))
                elif report.is_cgroups:
                    size_bytes = int(count) * (KIB if unit else 1)
                    report.parts[kind] = max(report.parts.get(kind, 0), size_bytes)
        else:
            return False
        return True

    def _take(self, line: str) -> bool:
        if task := _TASK.search(line):
            report = self._open()
            row = dict(zip(report.columns, map(int, task[2].split()), strict=False))
            if "rss" in row:
                report.tasks[int(task[1])] = task[3], row
        elif invoked := _INVOKED.search(line):
            self.end()
            self._open().asker = invoked[1]
        elif victim := _KILLED.search(line):
            self._take_victim(line, victim)
        elif chosen := _CHOSEN.search(line):
            report, constraint = self._open(), chosen[1].lower()
            report.is_cgroups = constraint == "memcg"
            report.is_nodes = constraint in ("cpuset", "memory_policy")
            report.chosen = Party(chosen[2], int(chosen[3])) if chosen[3] else None
        elif usage := _USAGE.search(line):
            report = self._open()
            report.used_bytes, report.limit_bytes = int(usage[1]) * KIB, int(usage[2]) * KIB
            report.is_cgroups = True
        elif columns := _TASKS.search(line):
            self._open().columns = columns[1].lower().split()
        elif _AFTERMATH.search(line):
            if self._report and "oom.group" in line:
                self._report.is_group_kill = True
        elif comm := _COMM.search(line):
            if self._report and self._report.asker and not self._report.killed:
                self._report.asker = comm[1]  # whole, if it has spaces
        elif not _CGROUP.search(line):
            is_open = self._report is not None and not self._report.killed
            return (is_open or bool(_PAGES.search(line))) and self._take_figures(line, self._open())
        if cgroup := _CGROUP.search(line):
            report = self._open()
            report.cgroup = report.cgroup or cgroup[1]
        return True

    def take(self, line: str) -> bool:
        if self.text.line_number - self._last_line > MOST_OTHER_LINES:
            self.end()
        # rsyslog joins the lines of one message.
        if any([self._take(part.strip()) for part in line.split("#012")]):  # noqa: C419
            self._last_line = self.text.line_number
            return True
        report = self._report
        return bool(report and report.asker and not (report.killed or report.chosen))
