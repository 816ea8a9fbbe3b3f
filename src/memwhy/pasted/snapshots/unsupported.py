"""Recognises tools that memwhy does not read. Their output is named in an error and consumed, since
the other readers would take its sizes for a process's."""

import re
from itertools import takewhile

from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.text import Block

# Each starts a paragraph of that tool's output, and is matched in lower case.
_TOOLS = {
    "LeakSanitizer": r"==\d+== ?error: leaksanitizer|(?:in)?direct leak of \d+ byte",
    "valgrind": r"==\d+==(?: |$)",
    "massif": r"n time\(\w+\) total\(b\)|mem_heap_b=",
    "heaptrack": r"peak heap memory consumption:|most calls to allocation functions",
    "memory_profiler by line": r"line # mem usage increment",
    "tracemalloc": r".*:\d+: size=[\d.]+ \w*b(?: \(.*\))?, count=",
    "pprof": r"flat flat% sum% cum",
    "jmap -histo": r"num #instances #bytes",
    "malloc_stats_print": r"___ begin jemalloc statistics",
    "vmstat": r"r b swpd free",
}
_START = re.compile("|".join(f"({pattern})" for pattern in _TOOLS.values()))


@reader(Phase.MESSAGE)
def read(block: Block, parsed: Parsed) -> None:
    for line in block:
        if found := _START.match(line.whole.lower()):
            tool, advice = [*_TOOLS][(found.lastindex or 1) - 1], "Use `memwhy run -- COMMAND`."
            parsed.add_error(f"memwhy does not read the output of {tool}. {advice}", line.number)
            # A program's own lines may stand between those of valgrind or tracemalloc.
            is_marked = line.whole.startswith("==") or "size=" in line.whole
            rows = [line.raw] if is_marked else [*takewhile(str.strip, line.ahead(10_000))]
            block.text.take(range(line.at, line.at + len(rows)))
