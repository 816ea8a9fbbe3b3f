"""How messages name sets of processes, limits and commands."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from memwhy.model.recording import Process
from memwhy.model.report import ReportedLimit
from memwhy.units import format_size

MOST_RANGES = 4
MOST_NAMES = 3
_LIMITS = {
    "host": "host's {} of memory",
    "cgroup": "cgroup's {} limit",
    "scheduler": "scheduler's {} limit",
    "ray": "{} threshold of Ray's monitor",
    "shm": "{} size of /dev/shm",
    "address-space": "{} limit of `ulimit -v`",
    "mappings": "limit of {} mappings",
    "java-heap": "{} limit of -Xmx",
    "gpu": "GPU's {} limit",
}


def name_limit(limit: ReportedLimit) -> str:
    value = format_size(limit.value) if limit.unit == "bytes" else f"{limit.value:,}"
    return _LIMITS.get(limit.source, "{} limit").format(value)


def _ranges(numbers: list[int]) -> list[str]:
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
    if len(ranges) > MOST_RANGES:
        return f"{len(processes):,} {ranks[0][1]}s"
    return f"{ranks[0][1]}s {', '.join(ranges)}"


def name_processes(processes: Sequence[Process]) -> str:
    """Such as "rank 3", "ranks 0-7" or "4 processes of python train.py worker"."""
    groups = defaultdict(list)
    for process in dict.fromkeys(processes):
        groups[process.group].append(process)
    names = [_name_group(group) for group in groups.values()]
    if not 0 < len(names) <= MOST_NAMES:
        return f"{len(set(processes)):,} processes"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _shell_word(word: str) -> str:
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
    """A command as one printable line that a shell turns back into these words.

    It holds no backtick, so a message can set it in a pair of them.
    """
    return " ".join(map(_shell_word, words))
