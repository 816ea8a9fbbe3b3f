"""Reads Slurm's `sacct` and `sstat`, with any columns: aligned, parsable, or with spaces collapsed.

A job's row has its request, and the rows of its steps have the use. Every unit is binary.
"""

import re

from memwhy.pasted.deaths.slurm import SlurmJob, elapsed_s, ran_out
from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.series.table import split_rows
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import Block, Line
from memwhy.units import MIB

Row = dict[str, str]
Jobs = dict[str, list[tuple[str, Row]]]  # by id, each row with its step
_SIZE = r"\d+(?:[.,]\d+)?[kmgtp]?"
_STATE = r"(?-i:[A-Z][A-Z_]{2,}\+?)"
_TIME = r"[\d-]*\d:\d\d(?::\d\d)?(?:\.\d+)?\+?"
# What a cell looks like, by its column's name, for rows that have lost their empty cells.
_CELLS = {
    r"jobid(raw)?": r"\d\S*",
    r"state": _STATE,
    r"(derived)?exitcode": r"\d+:\d+",
    r"reqmem": rf"{_SIZE}[nc?]?",
    r"(max|ave)(rss|vmsize|pages|diskread|diskwrite)": rf"{_SIZE}\+?",
    r"elapsed|\w*cpu|cputime|timelimit": rf"{_TIME}|unlimited|partition\S*",
    r"start|end|submit|eligible": r"\d{4}-\S+|unknown|none",
    r"\w*(cpus|nodes|tasks?|raw)": r"\d+k?",
    r"\w*tres\w*": r"\S*[=+]\S*",
}
_FIGURE = re.compile(
    rf"{_SIZE}[nc]?|{_TIME}|\d+:\d+|(?:OUT_OF|COMPLET|FAILED|CANCEL|TIMEOUT|RUNNING)\S*"
)
_ONLY_STEPS = re.compile(r"(max|ave|min)\w+|ntasks|tresusage\w+")
_ONLY_JOBS = re.compile(r"user|group|partition|timelimit|qos|reqtres|priority|workdir")
_CPUS = ("alloccpus", "ncpus", "reqcpus", "cpu")
_KEY_COLUMNS = {"state", "maxrss", "reqmem"}
_KNOWN = {"jobid", "jobidraw", "jobname", "elapsed", "exitcode", *_KEY_COLUMNS}
_TYPED = re.compile(r"\bs(?:acct|stat)\b.* (?:-\w*o ?|--format[ =]|--fields[ =])[\"']?([\w%,-]+)")
_ID = re.compile(r"(\d+(?:_[\d\[\],%-]+|\+\d+)?)(?:\.(\S*)|(\+))?")
_REQUEST = re.compile(rf"({_SIZE})([nc]?)", re.IGNORECASE)
_RULE = re.compile(r"-+(?: -+)*")


def _count(row: Row, *names: str) -> int:
    """Return the first non-zero number in these columns. A table may show 1,024 as 1K."""
    counts = (binary_size(row.get(name, ""), 1) for name in names)
    return next(filter(None, counts), 0)


def _resources(row: Row) -> Row:
    """Parse TRES, such as `cpu=2,mem=4G,node=1`. Allocated values override requested ones."""
    whole = f"{row.get('reqtres', '')},{row.get('alloctres', '')},"
    return dict(re.findall(r"(?<![^,])(cpu|mem|node)=([\w.]+)(?=,)", whole.lower()))


def _realigned(names: list[str], words: list[str], is_step: bool) -> Row:
    """Parse a row that lost its empty cells: each word goes to the next column that it fits."""
    row: Row = {}
    words = words[::-1]
    for name in names:
        if not words or (_ONLY_JOBS if is_step else _ONLY_STEPS).fullmatch(name):
            continue
        cell = next((cell for kind, cell in _CELLS.items() if re.fullmatch(kind, name)), None)
        if name == "reqmem" and is_step:
            cell = rf"{_SIZE}[nc]"  # a step has one only in old versions, which add this suffix
        if name == "state":  # a job's name may have had spaces
            at = next((at for at, word in enumerate(words[::-1]) if re.fullmatch(_STATE, word)), 0)
            del words[len(words) - at :]
        is_fit = cell and re.fullmatch(cell, words[-1], re.IGNORECASE)
        if is_fit or not (cell or _FIGURE.fullmatch(words[-1])):
            row[name] = words.pop()
    return row


def _set_limit(job: SlurmJob, row: Row) -> None:
    """Set the job's memory limit per node. From Slurm 21.08 a request is for the whole job. Before
    that it ended in `n` for each node, or `c` for each CPU."""
    row = row | _resources(row)
    nodes = _count(row, "nnodes", "allocnodes", "reqnodes", "node")
    cpus = _count(row, *_CPUS)
    request = _REQUEST.fullmatch(row.get("mem") or row.get("reqmem", ""))
    size_bytes = binary_size(request[1], MIB) if request else None
    if not (request and size_bytes):
        return
    if request[2].lower() == "c" and not cpus:
        job.parts["each cpu"] = size_bytes
    elif request[2].lower() == "n":
        job.limit_bytes = size_bytes
    else:
        job.limit_bytes = size_bytes * (cpus if request[2] else 1) // (nodes or 1)
    if nodes > 1:
        job.parts["nodes"] = nodes


def _task_count(step: str, row: Row, own: Row, job: SlurmJob) -> int | None:
    """Return how many of a step's tasks share one limit (a node's, if the nodes are known), or None
    if unknown. It matters because MaxRSS is the peak of only the largest task."""
    cpus = _count(row, *_CPUS[:2]) or _count(own | _resources(own), *_CPUS)
    is_single = step.startswith(("ba", "ex", "in")) or cpus == 1  # batch, extern, interactive
    tasks = _count(row, "ntasks") or int(is_single)
    nodes = job.parts.get("nodes", 1)
    nodes = min(nodes, _count(row, "nnodes", "allocnodes") or nodes)
    return -(-tasks // nodes) or None


def _job(id_: str, rows: list[tuple[str, Row]]) -> SlurmJob:
    own = next((row for step, row in rows if not step), rows[0][1])
    # The `extern` step, which only holds the allocation, is often wrongly marked OUT_OF_MEMORY.
    states = [row.get("state", "") for step, row in rows if not step.startswith("ex")]
    state = own.get("state", "").partition(" ")[0].rstrip("+").upper()
    job = SlurmJob(id_, state, any(map(ran_out, states)), elapsed_s(own.get("elapsed", "")))
    job.name = "" if rows[0][0] else own.get("jobname", "")
    _set_limit(job, own)
    steps = [(_count(row, "maxrss"), _task_count(step, row, own, job), row) for step, row in rows]
    peak_bytes, job.task_count, largest = max(steps, key=lambda each: each[0] * (each[1] or 1))
    job.peak_bytes = peak_bytes or None
    if any(size_bytes and count is None for size_bytes, count, _ in steps):
        job.task_count = None
    if (tasks := _count(largest, "ntasks")) > 1:
        job.parts["tasks"] = tasks
    return job


def _row(line: Line, names: list[str], delimiter: str, spans: list[tuple[int, int]]) -> Row:
    if delimiter != " ":
        return dict(zip(names, map(str.strip, split_rows([line.raw], delimiter)[0]), strict=False))
    if spans and not any(line.raw[end : end + 1].strip() for _, end in spans):
        return dict(zip(names, (line.raw[start:end].strip() for start, end in spans), strict=True))
    words = re.sub(r" by \d+", "", line.whole).split()
    is_step = any(re.fullmatch(r"\d[\d_+]*\.(?:\d+|[a-z]*\+?)|batch|extern", w) for w in words[:3])
    return _realigned(names, words, is_step)


def _job_and_step(row: Row, names: list[str], jobs: Jobs) -> tuple[str, str] | None:
    """Return the row's job id and step, or None if it is no job row. `jobs` are those so far."""
    last = next(reversed(jobs), "")
    if {"jobid", "jobidraw"} & {*names}:
        found = _ID.fullmatch(row.get("jobid") or row.get("jobidraw") or "")
        if not found or len([*filter(None, row.values())]) < 2:
            return None
        if found[3] or found[2] == "+":  # the id is truncated, so only the name identifies the step
            return last if last.startswith(found[1]) else found[1], row.get("jobname") or "step"
        return found[1], found[2] or ""
    has_size = binary_size(row.get("maxrss") or row.get("reqmem", "").rstrip("nc"))
    if not (has_size or re.fullmatch(_STATE, row.get("state", "").partition(" ")[0])):
        return None
    step = row.get("jobname", "step") if row.get("maxrss") else ""
    return last if step else f"#{len(jobs) + 1}", step


@reader(Phase.TOOL, "jobid", "maxrss", "max rss", "reqmem", "out_of_me")
def read(block: Block, parsed: Parsed) -> None:
    jobs: Jobs = {}
    names, spans, delimiter, header = list[str](), list[tuple[int, int]](), " ", ""
    for line in block:
        mark = next((mark for mark in "|;,\t" if mark in line.raw.strip()), " ")
        words = ["".join(name.lower().split()) for name in split_rows([line.raw], mark)[0]]
        if not names and (typed := line.above(_TYPED)):
            names = [name.partition("%")[0].lower() for name in typed[1].split(",")]
            delimiter = "|" if "|" in line.raw else " "
        if len(_KNOWN & {*words}) > 1 and _KEY_COLUMNS & {*words} and "sacct" not in line.raw:
            names, delimiter, header, spans = words, mark, line.raw.lower(), []
        elif names and _RULE.fullmatch(line.whole):
            spans = [rule.span() for rule in re.finditer("-+", line.raw)]
            spans = spans if [header[start:end].strip() for start, end in spans] == names else []
        elif whose := _job_and_step(row := _row(line, names, delimiter, spans), names, jobs):
            jobs.setdefault(whose[0], []).append((whose[1], row))
        else:
            if not names and re.search(r"\d\S*[ |].*OUT_OF_ME", line.whole):
                parsed.add_error("this `sacct` has no header. Run it without -n.", line.number)
            continue
        line.take()
    if jobs and not {"state", "maxrss"} & {*names}:
        raise ReadError("this `sacct` shows no use. Add `-o JobID,State,ReqMem,MaxRSS,NNodes`.")
    for id_, rows in jobs.items():
        _job("" if [*jobs] == ["#1"] else id_, rows).add_to(parsed)
