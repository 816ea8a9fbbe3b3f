"""Formats sets of processes, limits and commands for messages."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from memwhy.model.report import ReportedLimit
from memwhy.units import format_size

if TYPE_CHECKING:  # it loads numpy, which `ps --holders` does without
    from memwhy.model.recording import Process

# With more ranges of ranks, or more groups, a message gives only a count.
MAX_RANGES = 4
MAX_NAMES = 3
# For each source: the limit's name after "the", and what happens when it is met.
_LIMITS = {
    "host": ("host's {} of memory", "the host ({}) runs out of memory"),
    "cgroup": ("container's {} limit", "the container ({}) runs out of memory"),
    "cgroup-high": ("{} limit of `memory.high`", "the container is throttled (`memory.high`, {})"),
    "scheduler": ("scheduler's {} limit", "the job reaches the scheduler's limit ({})"),
    "available": ("{} that was available", "the {} that was available is used up"),
    "shm": ("{} size of /dev/shm", "/dev/shm ({}) is full"),
    "address-space": ("{} limit of `ulimit -v`", "it reaches the limit of `ulimit -v` ({})"),
    "mappings": ("limit of {} mappings", "it runs out of memory mappings (`vm.max_map_count`, {})"),
    "gpu": ("GPU's {} of memory", "the GPU ({}) runs out of memory"),
}


def _limit_words(limit: ReportedLimit) -> list[str]:
    """Return the limit's name, and a clause for what happens when it is reached."""
    value = format_size(limit.value) if limit.unit == "bytes" else f"{limit.value:,}"
    if limit.title:
        setting = f" (`{limit.setting}`)" if limit.setting else ""
        return [
            f"{value} limit of {limit.title}{setting}",
            f"{limit.title} reaches its limit of {value}{setting}",
        ]
    plain = "{} limit", "the job reaches its limit ({})"
    return [words.format(value) for words in _LIMITS.get(limit.source, plain)]


def name_limit(limit: ReportedLimit) -> str:
    """Return the limit's name, to follow "the": "container's 2 GiB limit"."""
    return _limit_words(limit)[0]


def meeting_of(limit: ReportedLimit) -> str:
    """Say what happens at the limit, such as "the container (2 GiB) runs out of memory"."""
    return _limit_words(limit)[1]


def _ranges(numbers: list[int]) -> list[str]:
    """Collapse numbers into ranges, such as ["0-3", "7"]."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]


def _name_group(processes: list[Process]) -> str:
    if len(processes) == 1:
        return processes[0].label
    ranks = [re.fullmatch(r"((?:spawned )?rank) ([0-9]+)", process.label) for process in processes]
    if not (ranks[0] and all(ranks)):
        return f"{len(processes):,} processes of {processes[0].group}"
    ranges = _ranges([int(rank[2]) for rank in ranks if rank])
    if len(ranges) > MAX_RANGES:
        return f"{len(processes):,} {ranks[0][1]}s"
    return f"{ranks[0][1]}s {', '.join(ranges)}"


def name_with_pid(process: Process) -> str:
    return f"{process.label} (pid {process.pid})" if process.pid > 0 else process.label


def name_processes(processes: Sequence[Process], with_pid: bool = False) -> str:
    """Name processes, such as "rank 3", "ranks 0-7" or "4 processes of python train.py worker"."""
    if with_pid and len(set(processes)) == 1:
        return name_with_pid(processes[0])
    groups = defaultdict(list)
    for process in dict.fromkeys(processes):
        groups[process.group].append(process)
    names = [_name_group(group) for group in groups.values()]
    if not 0 < len(names) <= MAX_NAMES:
        return f"{len(set(processes)):,} processes"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _shell_word(word: str) -> str:
    """Quote a word for a shell, in the $'...' form if it has backticks or control characters."""
    if word.isprintable() and "`" not in word:
        return shlex.quote(word)
    named = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}
    escaped = (
        named.get(char, char)
        if char in named or (char.isprintable() and char != "`")
        else "".join(f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape"))
        for char in word
    )
    return f"$'{''.join(escaped)}'"


def shell_line(words: Iterable[str]) -> str:
    """Return a command as one printable line that a shell turns back into these words.

    The line has no backtick, so a message can set it in a pair of them.
    """
    return " ".join(map(_shell_word, words))
