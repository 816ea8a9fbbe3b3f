"""Builds the `out-of-memory` finding for a kill that another tool reported in pasted text.

The text may come from the kernel's log, Kubernetes, Slurm or Ray. The process that asked for
memory, the one that held it and the one that died are often three different ones. `Death.parts` has
whatever further figures and flags the tool gave. Errors from a language runtime go to
`pasted_runtime`, and PyTorch's to `gpu.refusal_causes`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.gpu.refusal_causes import explain_refusal
from memwhy.diagnose.findings.out_of_memory import was_or_were
from memwhy.diagnose.findings.pasted_runtime import Explanation, explain_error
from memwhy.model.naming import name_processes, name_with_pid, shell_line
from memwhy.model.pasted import RUNTIMES, Death
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.runtimes.jvm.counters import HEAP
from memwhy.units import count_of, format_size, format_time

# Under this share of the limit, a figure does not explain why the limit was met.
SIGNIFICANT_SHARE = 0.25
# Slurm samples twice a minute. A peak under this share of the limit missed the last climb.
SAMPLED_SHARE = 0.8
# A process with this share of its role's memory is blamed alone.
DOMINANT_SHARE = 2 / 3
# Memory that no process's RSS shows: what it is, and the cure.
_NON_RSS_MEMORY = {
    "shared": (
        "shared memory and tmpfs files",
        "Look for what stays in /dev/shm, in a /tmp in memory or in `ipcs -m`.",
    ),
    "kernel": ("the kernel's own memory", "`slabtop -s c` shows which kernel objects pile up."),
    "sockets": ("socket buffers", "`ss -m` shows the connections whose data is not being read."),
    "huge": ("huge pages that were set aside", "Lower `vm.nr_hugepages`."),
    "objects": (
        "Ray's object store",
        "`ray memory` shows who holds references to its objects.",
    ),
}
_WHERE_TO_RECORD = {"slurm": " in the job's script", "container": " as the container's command"}
_PROFILER_FLAGS = {HEAP: "--jfr ", "node-heap": "--heap-prof "}


class _Kill(NamedTuple):
    """A death with its processes: those that died, and those to blame with their bytes."""

    death: Death
    victims: list[Process]
    holders: list[Process]
    held_bytes: int

    @property
    def is_overcounted(self) -> bool:
        """Whether the holders' RSS adds up to over the limit, so counts shared pages twice."""
        limit_bytes = self.death.limit_bytes or self.held_bytes
        return len(self.holders) > 1 and self.held_bytes > limit_bytes


class _Words(NamedTuple):
    """What there is to say of a kill by one kind of killer."""

    fate: str  # continues "the process was"
    who_held: str  # a sentence, or ""
    cure: str


def _kill_of(job: Job, death: Death) -> _Kill:
    """Blame the role that held the most, or only its largest process if that dominates it."""
    processes, roles = job.recording.processes, defaultdict(list)
    for id_ in sorted(death.held, key=death.held.__getitem__, reverse=True):
        roles[processes[id_].group].append(processes[id_])

    def bytes_of(members: list[Process]) -> int:
        return sum(death.held[each.id] for each in members)

    role = max(roles.values(), key=bytes_of, default=[])
    holders = role[:1] if bytes_of(role[:1]) > DOMINANT_SHARE * bytes_of(role) else role
    return _Kill(death, [processes[id_] for id_ in death.victims], holders, bytes_of(holders))


def _who_held(kill: _Kill) -> str:
    """Return a sentence on who held the memory, or "" if the text does not say."""
    death, victims, holders, held_bytes = kill
    names, size = name_processes(holders, with_pid=True), format_size(held_bytes)
    if not holders:
        return ""
    if kill.is_overcounted:
        return f"{names} had an RSS of {size} in all, with shared pages in each."
    if holders == victims and len(holders) == 1:
        swapped_bytes = death.parts.get("swapped", 0)
        is_swapped = swapped_bytes > SIGNIFICANT_SHARE * held_bytes
        more = f", and {format_size(swapped_bytes)} in swap" if is_swapped else ""
        return f"It held {size}{more}."
    victims_bytes = sum(death.held.get(each.id, 0) for each in victims)
    between = " between them" if len(holders) > 1 else ""
    is_other = victims_bytes and {*victims} != {*holders}
    died = f", and what was killed {format_size(victims_bytes)}" if is_other else ""
    return f"{names} held {size}{between}{died}."


def _cure_for_holders(kill: _Kill, how_to_raise: str, full_log: str) -> str:
    """Return advice from a list of the processes at the kill. `full_log` is where to find one."""
    death, victims, holders, _ = kill
    if not holders:
        return f"The text does not say who held the memory: {full_log} would."
    if len(holders) > 1:
        return f"Run fewer of {holders[0].group} at once, or make each smaller."
    listed_bytes = sum(death.held.values())
    if len(death.held) > 1 and listed_bytes < SIGNIFICANT_SHARE * (death.limit_bytes or 0):
        return (
            "The listed processes hold little of it: look at tmpfs files, drivers and the kernel."
        )
    other = ", not with what was killed" if holders[0] not in victims else ""
    return (
        f"Start with {name_with_pid(holders[0])}{other}. Bound what it keeps, or {how_to_raise} if "
        "all of it is needed."
    )


def _cgroup_limit(death: Death) -> str:
    return f"{format_size(death.limit_bytes)} limit" if death.limit_bytes else "memory limit"


def _by_kernel(kill: _Kill) -> _Words:
    death, full_log = kill.death, "the lines above it"
    if death.source == "cgroup":
        when = f"at the cgroup's {_cgroup_limit(death)}"
        cure = _cure_for_holders(kill, "raise the limit", full_log)
    elif "bound" in death.parts:
        when = "when the NUMA nodes that it was bound to ran out of memory"
        cure = "Other nodes may have had room: widen `numactl --membind` or `cpuset.mems`."
    else:
        # What is usable, and what is installed where that rounds to another figure.
        sizes = map(format_size, filter(None, [death.limit_bytes, death.parts.get("installed")]))
        capacity = " usable of ".join(dict.fromkeys(sizes))
        when = f"when the host{f' ({capacity})' if capacity else ''} ran out of memory"
        cure = _cure_for_holders(kill, "give the host more", full_log)
    return _Words(f"killed by the kernel {when}", _who_held(kill), cure)


def _by_kubernetes(kill: _Kill) -> _Words:
    death, parts = kill.death, kill.death.parts
    if death.source == "cgroup":
        whose, where = "container's", ""
        if "pod" in parts:
            whose, where = "pod's", ", which all the pod's containers share"
        return _Words(
            f"killed at the {whose} {_cgroup_limit(death)}",
            _who_held(kill),
            f"If it needs that much, raise `resources.limits.memory`{where}. If it dies after "
            "about the same time again and again, it leaks, and more only delays this.",
        )
    when = "when its node ran out of memory"
    request = format_size(parts["request"]) if "request" in parts else "no memory"
    return _Words(
        f"evicted {when}" if "evicted" in parts else f"killed {when}, as it has no limit",
        _who_held(kill),
        f"It asks for {request}, and pods that use more than they ask for go first. Set "
        "`resources.requests.memory` to its real use.",
    )


def _slurm_limit(death: Death) -> str:
    """Name the limit, with what it is for. Each of Slurm's tools gives it in its own way."""
    parts = death.parts
    if "each cpu" in parts:
        return f"limit of {format_size(parts['each cpu'])} for each CPU"
    if not death.limit_bytes:
        return "memory limit"
    limit = f"limit of {format_size(death.limit_bytes)}"
    if "summed nodes" in parts:
        return f"{limit} over {parts['summed nodes']} nodes"
    return f"{limit} on each node" if "nodes" in parts else limit


def _by_slurm(kill: _Kill) -> _Words:
    death, who = kill.death, "It"
    cure = "If it needs that much, raise `--mem`. If it leaks, more only delays this."
    if "tasks" in death.parts:
        who = f"The largest of its {death.parts['tasks']} tasks"
    elif 0 < kill.held_bytes < SAMPLED_SHARE * (death.limit_bytes or 0):
        cure = (
            "Slurm looks only now and then, so it missed a sudden rise at the end. Make that step "
            "smaller, or raise `--mem`."
        )
    who_held = f"{who} was last seen at {format_size(kill.held_bytes)}." if kill.holders else ""
    return _Words(f"killed at Slurm's {_slurm_limit(death)}", who_held, cure)


def _by_ray(kill: _Kill) -> _Words:
    death, when = kill.death, "the node ran low on memory"
    if death.used_bytes and (total_bytes := death.parts.get("total")):
        used, total = format_size(death.used_bytes), format_size(total_bytes)
        when = f"{used} of the node's {total} was in use"
    past = f", past its threshold of {format_size(death.limit_bytes)}" if death.limit_bytes else ""
    return _Words(
        f"killed by Ray's memory monitor when {when}{past}",
        _who_held(kill),
        _cure_for_holders(kill, "use a larger node", "`ray logs raylet.out`"),
    )


_KILLERS = {"kernel": _by_kernel, "container": _by_kubernetes, "slurm": _by_slurm, "ray": _by_ray}


def _dominant_non_rss_kind(death: Death, held_bytes: int) -> str | None:
    """Return the key of `_NON_RSS_MEMORY` that took more of the limit than the holders did, if
    any."""
    name = max(_NON_RSS_MEMORY, key=lambda each: death.parts.get(each, 0))
    least_bytes = max(held_bytes, SIGNIFICANT_SHARE * (death.limit_bytes or 0), 1)
    return name if death.parts.get(name, 0) >= least_bytes else None


def _context(job: Job, death: Death, named: list[Process]) -> Iterator[str]:
    """Yield sentences on the process that triggered the kill, on restarts and on repeated
    deaths."""
    # The kernel names the thread that asked. It is mentioned only if that is the name of a listed
    # process, and of one that the summary has not `named` yet.
    others = {job.recording.processes[id_].label for id_ in death.held}
    if death.asker in others - {each.label for each in named}:
        yield f"{death.asker} only asked for the last page."
    if death.restarts:
        yield f"It has restarted {count_of(death.restarts, 'time')}."
    if death.times > 1:
        yield f"The text tells of {death.times:,} such deaths."


def _next_step(kill: _Kill) -> str:
    """Return a sentence with the `memwhy run` command that would show the allocating line."""
    death, command = kill.death, kill.holders[0].command if kill.holders else ()
    # Ray's workers are started by the driver, and its lists cut long commands short.
    if not command or command[0].startswith("ray::") or command[-1].endswith("..."):
        line = "python DRIVER.py" if death.killer == "ray" else "COMMAND"
    else:
        line = shell_line(command)
    flag, where = _PROFILER_FLAGS.get(death.source, ""), _WHERE_TO_RECORD.get(death.killer, "")
    return f"To see what grows, and on which line, use `memwhy run {flag}-- {line}`{where}."


def _limit_id(job: Job, death: Death) -> str | None:
    """Return the id of the report's limit at which this death happened, if it is listed."""
    matching = (
        limit.id
        for limit in (ceiling.limit for ceiling in job.ceilings)
        if (limit.source, limit.value) == (death.source, death.limit_bytes)
        and limit.process in (None, *death.victims)
    )
    return next(matching, None)


def _explain_kill(job: Job, kill: _Kill) -> Explanation:
    """Explain a kill by the kernel, Kubernetes, Slurm or Ray."""
    death, memory = kill.death, "heap"
    fate, who_held, cure = _KILLERS[death.killer](kill)
    who = name_processes(kill.victims, with_pid=True) if kill.victims else "a process"
    after = f", after {format_time(death.life_s)}" if death.life_s else ""
    sentences = [f"{who} {was_or_were(kill.victims)} {fate}{after}.", who_held]
    if part := _dominant_non_rss_kind(death, 0 if kill.is_overcounted else kill.held_bytes):
        what, cure = _NON_RSS_MEMORY[part]
        memory = "shared" if part in ("shared", "objects") else memory
        sentences.append(f"Much was in {what}: {format_size(death.parts[part])}.")
    sentences += _context(job, death, kill.victims + kill.holders)
    return Explanation(" ".join(filter(None, sentences)), cure, memory)


def _finding(job: Job, death: Death) -> Finding:
    """Return the finding for one death, whichever tool reported it.

    It is `gpu-hoarding` if the text shows a GPU taken by another process, and no refusal.
    """
    kill = _kill_of(job, death)
    if death.killer in RUNTIMES:
        explanation = explain_error(death, kill.victims[0].label)
    elif death.source == "gpu":
        kill = kill._replace(holders=[])  # these are its neighbours, which need not be at fault
        explanation = Explanation(*explain_refusal(job, death), memory="gpu")
    else:
        explanation = _explain_kill(job, kill)
    has_failed = death.parts.get("refusals") != 0
    kind = "out-of-memory" if has_failed else "gpu-hoarding"
    finding = Finding(
        severity=severity_of(kind),
        kind=kind,
        memory=explanation.memory,
        processes=tuple(dict.fromkeys(process.id for process in kill.victims + kill.holders)),
        limit=_limit_id(job, death),
        summary=explanation.summary,
        advice=f"{explanation.cure} {_next_step(kill)}",
    )
    return replace(finding, victims=death.victims, seconds_to_limit=0) if has_failed else finding


def find(job: Job) -> Iterator[Finding]:
    return (_finding(job, death) for death in job.recording.pasted.deaths)
