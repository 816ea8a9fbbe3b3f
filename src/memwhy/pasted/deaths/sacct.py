"""Slurm's `sacct` and `sstat`, with any columns: as a table, parsable, or collapsed by a web page.

A job's row has its request, and the rows of its steps have the use. Every unit is binary.
"""

import csv
import re
from collections import defaultdict

from memwhy.pasted.deaths.slurm import SlurmJob, elapsed_s, ran_out
from memwhy.pasted.evidence import Reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.unclear import Unclear
from memwhy.units import MIB

Row = dict[str, str]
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
_TELLING = {"state", "maxrss", "reqmem"}
_KNOWN = {"jobid", "jobidraw", "jobname", "elapsed", "exitcode", *_TELLING}
_TYPED = re.compile(r"\bs(?:acct|stat)\b.* (?:-\w*o ?|--format[ =]|--fields[ =])[\"']?([\w%,-]+)")
_ID = re.compile(r"(\d+(?:_[\d\[\],%-]+|\+\d+)?)(?:\.(\S*)|(\+))?")
_REQUEST = re.compile(rf"({_SIZE})([nc]?)", re.IGNORECASE)
_RULE = re.compile(r"-+(?: -+)*")


def _count(row: Row, *names: str) -> int:
    """From 1,024 on, a table may show one as 1K."""
    counts = (binary_size(row.get(name, ""), 1) for name in names)
    return next(filter(None, counts), 0)


def _resources(row: Row) -> Row:
    """Such as `cpu=2,mem=4G,node=1`. What was given counts, and else what was asked for."""
    whole = f"{row.get('reqtres', '')},{row.get('alloctres', '')},"
    return dict(re.findall(r"(?<![^,])(cpu|mem|node)=([\w.]+)(?=,)", whole.lower()))


def _realigned(names: list[str], words: list[str], is_step: bool) -> Row:
    """Gives each word to the next column that it could be in."""
    row: Row = {}
    words = words[::-1]
    for name in names:
        if not words or (_ONLY_JOBS if is_step else _ONLY_STEPS).fullmatch(name):
            continue
        cell = next((cell for kind, cell in _CELLS.items() if re.fullmatch(kind, name)), None)
        if name == "reqmem" and is_step:
            cell = rf"{_SIZE}[nc]"  # a step has one only in old versions, which end it so
        if name == "state":  # a job's name may have had spaces
            at = next((at for at, word in enumerate(words[::-1]) if re.fullmatch(_STATE, word)), 0)
            del words[len(words) - at :]
        if (
            re.fullmatch(cell, words[-1], re.IGNORECASE)
            if cell
            else not _FIGURE.fullmatch(words[-1])
        ):
            row[name] = words.pop()
    return row


def _set_limit(job: SlurmJob, row: Row) -> None:
    """For one node. From Slurm 21.08 a request is for the whole job, and before it ended in `n`
    for each node, or `c` for each CPU."""
    row = row | _resources(row)
    nodes = _count(row, "nnodes", "allocnodes", "reqnodes", "node")
    cpus = _count(row, "alloccpus", "ncpus", "reqcpus", "cpu")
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
    """How many of a step's tasks share one limit, which is a node's where the nodes are known.
    MaxRSS is the peak of the largest task, and not of them all."""
    cpus = _count(row, "alloccpus", "ncpus") or _count(
        own | _resources(own), "alloccpus", "ncpus", "reqcpus", "cpu"
    )
    is_single = step.startswith(("ba", "ex", "in")) or cpus == 1  # batch, extern, interactive
    tasks = _count(row, "ntasks") or int(is_single)
    nodes = job.parts.get("nodes", 1)
    nodes = min(nodes, _count(row, "nnodes", "allocnodes") or nodes)
    return -(-tasks // nodes) or None


def _job(id_: str, rows: list[tuple[str, Row]]) -> SlurmJob:
    own = next((row for step, row in rows if not step), rows[0][1])
    # The step that only holds the job's place is often marked too, and wrongly.
    states = [row.get("state", "") for step, row in rows if not step.startswith("ex")]
    job = SlurmJob(
        id=id_,
        name=own.get("jobname", "") if not rows[0][0] else "",
        state=own.get("state", "").partition(" ")[0].rstrip("+").upper(),
        has_run_out=any(map(ran_out, states)),
        life_s=elapsed_s(own.get("elapsed", "")),
    )
    _set_limit(job, own)
    steps = [
        (binary_size(row.get("maxrss", ""), 1) or 0, _task_count(step, row, own, job), row)
        for step, row in rows
    ]
    peak_bytes, job.task_count, largest = max(steps, key=lambda each: each[0] * (each[1] or 1))
    job.peak_bytes = peak_bytes or None
    if any(size_bytes and count is None for size_bytes, count, _ in steps):
        job.task_count = None
    if (tasks := _count(largest, "ntasks")) > 1:
        job.parts["tasks"] = tasks
    return job


class Sacct(Reader):
    cues = ("jobid", "maxrss", "max rss", "reqmem", "out_of_me")

    def begin(self) -> None:
        self._names: list[str] = []
        self._delimiter: str | None = None
        self._header = ""
        self._spans: list[tuple[int, int]] = []
        self._jobs: dict[str, list[tuple[str, Row]]] = defaultdict(list)
        self._last_id = ""

    def _split(self, line: str, delimiter: str | None) -> list[str]:
        if delimiter is None:
            return line.split()
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        except csv.Error:
            return []

    def _take_header(self, line: str) -> bool:
        delimiter = next((mark for mark in "|;,\t" if mark in self.text.line.strip()), None)
        names = [name.lower().replace(" ", "") for name in self._split(self.text.line, delimiter)]
        if len(_KNOWN & {*names}) < 2 or not _TELLING & {*names} or "sacct" in line:
            return False
        self._names, self._delimiter, self._header, self._spans = (
            names,
            delimiter,
            self.text.line,
            [],
        )
        return True

    def _row(self, line: str) -> Row:
        raw = self.text.line
        if self._delimiter:
            return dict(zip(self._names, self._split(raw, self._delimiter), strict=False))
        if self._spans and not any(raw[end : end + 1].strip() for _, end in self._spans):
            cells = [raw[start:end].strip() for start, end in self._spans]
            return dict(zip(self._names, cells, strict=True))
        words = re.sub(r" by \d+", "", line).split()
        is_step = any(
            re.fullmatch(r"\d[\d_+]*\.(?:\d+|[a-z]*\+?)|batch|extern", w) for w in words[:3]
        )
        return _realigned(self._names, words, is_step)

    def take(self, line: str) -> bool:
        if self._take_header(line):
            return True
        if not self._names and (typed := self.text.typed(_TYPED)):
            self._names = [name.partition("%")[0].lower() for name in typed[1].split(",")]
            self._delimiter = "|" if "|" in line else None
        if not self._names:
            if re.search(r"\d\S*[ |].*OUT_OF_ME", line):
                self.evidence.doubt(
                    "this `sacct` has no header, so its columns are unknown. Run it without -n.",
                    self.text.line_number,
                )
            return False
        if _RULE.fullmatch(line):
            spans = [rule.span() for rule in re.finditer("-+", self.text.line)]
            if [self._header[start:end].strip().lower() for start, end in spans] == self._names:
                self._spans = spans
            return True
        row = self._row(line)
        if {"jobid", "jobidraw"} & {*self._names}:
            found = _ID.fullmatch(row.get("jobid") or row.get("jobidraw") or "")
            if not found or len([*filter(None, row.values())]) < 2:
                return False
            id_, step = found[1], found[2] or ""
            if found[3] or found[2] == "+":  # cut short, so only its name says which step it is
                id_ = self._last_id if self._last_id.startswith(found[1]) else id_
                step = row.get("jobname") or "step"
        elif re.fullmatch(_STATE, row.get("state", "").partition(" ")[0]) or binary_size(
            row.get("maxrss") or row.get("reqmem", "").rstrip("nc")
        ):
            step = row.get("jobname", "step") if row.get("maxrss") else ""
            id_ = self._last_id if step else f"#{len(self._jobs) + 1}"
        else:
            return False
        self._last_id = id_
        self._jobs[id_].append((step, row))
        return True

    def end(self) -> None:
        if self._jobs and not {"state", "maxrss"} & {*self._names}:
            raise Unclear("this `sacct` shows no use. Add `-o JobID,State,ReqMem,MaxRSS,NNodes`.")
        for id_, rows in self._jobs.items():
            _job("" if id_ == "#1" and len(self._jobs) == 1 else id_, rows).add_to(self.evidence)
