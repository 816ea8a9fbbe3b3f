"""Builds the `out-of-memory` finding for a kill that another tool reported in pasted text.

The text may come from the kernel's log, Kubernetes, Slurm or Ray. The process that asked for
memory, the one that held it and the one that died are often three different ones. `Death.parts` has
whatever further figures and flags the tool gave. Errors from a language runtime go to
`pasted_runtime`, and PyTorch's to `gpu.refusal_causes`.
"""

from collections import defaultdict
from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings import pasted_runtime
from memwhy.diagnose.findings.gpu.refusal_causes import explain_refusal
from memwhy.model.naming import name_processes, name_with_pid, shell_line
from memwhy.model.pasted import RUNTIMES, Death
from memwhy.model.recording import Process
from memwhy.model.report import Finding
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
_HOW_TO_RAISE = {
    "cgroup": "raise the limit",
    "host": "give the host more",
    "ray": "use a larger node",
}


def _largest_users(job: Job, death: Death) -> tuple[list[Process], int]:
    """Return the processes to blame, and their bytes.

    They are those of the role that held the most, or only its largest if that dominates the role.
    """
    groups = defaultdict(list)
    for id_ in sorted(death.held, key=death.held.__getitem__, reverse=True):
        groups[job.recording.processes[id_].group].append(job.recording.processes[id_])
    bytes_by_role = {
        role: sum(death.held[each.id] for each in members) for role, members in groups.items()
    }
    role = max(bytes_by_role, key=bytes_by_role.__getitem__, default=None)
    if role is None:
        return [], 0
    first_bytes = death.held[groups[role][0].id]
    is_alone = first_bytes > DOMINANT_SHARE * bytes_by_role[role]
    return (groups[role][:1], first_bytes) if is_alone else (groups[role], bytes_by_role[role])


def _is_overcounted(death: Death, holders: list[Process], held_bytes: int) -> bool:
    """True if the holders' RSS adds up to more than the limit, so that it counts shared pages
    twice."""
    return len(holders) > 1 and held_bytes > (death.limit_bytes or held_bytes)


def _limit_phrase(death: Death) -> str:
    """Return the words that follow "was killed": by whom, and at which limit."""
    size = format_size(death.limit_bytes) if death.limit_bytes else ""
    parts = death.parts
    if death.killer == "ray":
        used = f"{format_size(death.used_bytes)} of the node's " if death.used_bytes else ""
        node = f"{used}{format_size(parts['total'])} was in use" if "total" in parts else ""
        past = f", past its threshold of {size}" if size else ""
        return f"by Ray's memory monitor when {node or 'the node ran low on memory'}{past}"
    if death.killer == "slurm":
        limit = f"{format_size(parts['each cpu'])} for each CPU" if "each cpu" in parts else size
        limit += " on each node" if "nodes" in parts and size else ""
        limit += f" over {parts['summed nodes']} nodes" if "summed nodes" in parts else ""
        return f"at Slurm's limit of {limit}" if limit else "at Slurm's memory limit"
    if death.source == "cgroup":
        whose = "container's" if death.killer == "container" else "cgroup's"
        whose = "pod's" if "pod" in parts else whose
        by = "by the kernel " if death.killer == "kernel" else ""
        return f"{by}at the {whose} {size or 'memory'} limit"
    if death.killer == "container":
        reason = "" if "evicted" in parts else ", as it has no limit"
        return f"when its node ran out of memory{reason}"
    if "bound" in parts:
        return "by the kernel when the NUMA nodes that it was bound to ran out of memory"
    installed = format_size(parts.get("installed", 0))
    capacity = (
        f"{size} usable of {installed}" if "installed" in parts and installed != size else size
    )
    host = f"the host ({capacity})" if size else "the host"
    return f"by the kernel when {host} ran out of memory"


def _what_happened(death: Death, victims: list[Process]) -> str:
    names = name_processes(victims, with_pid=True) if victims else "a process"
    verb = "were" if len(victims) > 1 else "was"
    how = "evicted" if "evicted" in death.parts else "killed"
    after = f", after {format_time(death.life_s)}" if death.life_s else ""
    return f"{names} {verb} {how} {_limit_phrase(death)}{after}."


def _who_held(death: Death, victims: list[Process], holders: list[Process], held_bytes: int) -> str:
    """Return a sentence on who held the memory, or "" if the text does not say."""
    if not holders:
        return ""
    if death.killer == "slurm":
        who = (
            f"The largest of its {death.parts.get('tasks')} tasks"
            if "tasks" in death.parts
            else "It"
        )
        return f"{who} was last seen at {format_size(held_bytes)}."
    if _is_overcounted(death, holders, held_bytes):
        names = name_processes(holders)
        return f"{names} had an RSS of {format_size(held_bytes)} in all, with shared pages in each."
    if {*holders} == {*victims}:
        swapped = death.parts.get("swapped", 0)
        more = (
            f", and {format_size(swapped)} in swap"
            if swapped > SIGNIFICANT_SHARE * held_bytes
            else ""
        )
        return f"{'They' if len(holders) > 1 else 'It'} held {format_size(held_bytes)}{more}."
    victims_bytes = sum(death.held.get(each.id, 0) for each in victims)
    between = " between them" if len(holders) > 1 else ""
    died = f", and what was killed {format_size(victims_bytes)}" if victims_bytes else ""
    return (
        f"{name_processes(holders, with_pid=True)} held {format_size(held_bytes)}{between}{died}."
    )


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


def _cure(death: Death, victims: list[Process], holders: list[Process], held_bytes: int) -> str:
    """Return the advice that fits the killer, and the processes that held the memory."""
    limit_bytes = death.limit_bytes or 0
    if death.killer == "slurm":
        if 0 < held_bytes < SAMPLED_SHARE * limit_bytes and "tasks" not in death.parts:
            return (
                "Slurm looks only now and then, so it missed a sudden rise at the end. Make that "
                "step smaller, or raise `--mem`."
            )
        return "If it needs that much, raise `--mem`. If it leaks, more only delays this."
    if death.killer == "container":
        if death.source == "cgroup":
            where = ", which all the pod's containers share" if "pod" in death.parts else ""
            return (
                f"If it needs that much, raise `resources.limits.memory`{where}. If it dies after "
                "about the same time again and again, it leaks, and more only delays this."
            )
        request = death.parts.get("request")
        return (
            f"It asks for {format_size(request) if request else 'no memory'}, and pods that use "
            "more than they ask for go first. Set `resources.requests.memory` to its real use."
        )
    if "bound" in death.parts:
        return "Other nodes may have had room: widen `numactl --membind` or `cpuset.mems`."
    if not holders:
        where = "the lines above it" if death.killer == "kernel" else "`ray logs raylet.out`"
        return f"The text does not say who held the memory: {where} would."
    if len(holders) > 1:
        return f"Run fewer of {holders[0].group} at once, or make each smaller."
    if len(death.held) > 1 and held_bytes < SIGNIFICANT_SHARE * limit_bytes > sum(
        death.held.values()
    ):
        return (
            "The listed processes hold little of it: look at tmpfs files, drivers and the kernel."
        )
    other = ", not with what was killed" if holders[0] not in victims else ""
    return (
        f"Start with {name_with_pid(holders[0])}{other}. Bound what it keeps, or "
        f"{_HOW_TO_RAISE[death.source]} if all of it is needed."
    )


def _next_step(death: Death, holders: list[Process]) -> str:
    """Return a sentence with the `memwhy run` command that would show the allocating line."""
    command = holders[0].command if holders and holders[0].command else ()
    # Ray's workers are started by the driver, and its lists cut long commands short.
    if not command or command[0].startswith("ray::") or command[-1].endswith("..."):
        line = "python DRIVER.py" if death.killer == "ray" else "COMMAND"
    else:
        line = shell_line(command)
    where = _WHERE_TO_RECORD.get(death.killer, "")
    return f"To see what grows, and on which line, use `memwhy run -- {line}`{where}."


def _limit_id(job: Job, death: Death) -> str | None:
    """Return the id of the report's limit at which this death happened, if it is listed."""
    matching = (
        limit.id
        for limit in (ceiling.limit for ceiling in job.ceilings)
        if (limit.source, limit.value) == (death.source, death.limit_bytes)
        and limit.process in (None, *death.victims)
    )
    return next(matching, None)


def _finding(job: Job, death: Death) -> Finding:
    """Return the finding for one death, whichever tool reported it."""
    victims = [job.recording.processes[id_] for id_ in death.victims]
    if death.killer in RUNTIMES:
        return pasted_runtime.finding_of(death, victims[0])
    holders: list[Process] = []
    memory = "heap"
    if death.source == "gpu":
        memory = "gpu"
        summary, cure = explain_refusal(job, death)
    else:
        holders, held_bytes = _largest_users(job, death)
        sentences = [_what_happened(death, victims), _who_held(death, victims, holders, held_bytes)]
        cure = _cure(death, victims, holders, held_bytes)
        if part := _dominant_non_rss_kind(
            death, 0 if _is_overcounted(death, holders, held_bytes) else held_bytes
        ):
            what, cure = _NON_RSS_MEMORY[part]
            sentences.append(f"Much was in {what}: {format_size(death.parts[part])}.")
            memory = "shared" if part in ("shared", "objects") else memory
        summary = " ".join(filter(None, [*sentences, *_context(job, death, victims + holders)]))
    return Finding(
        severity=severity_of("out-of-memory"),
        kind="out-of-memory",
        memory=memory,
        processes=tuple(dict.fromkeys(process.id for process in [*victims, *holders])),
        victims=death.victims,
        limit=_limit_id(job, death),
        seconds_to_limit=0,
        summary=summary,
        advice=f"{cure} {_next_step(death, holders)}",
    )


def find(job: Job) -> Iterator[Finding]:
    return (_finding(job, death) for death in job.recording.pasted.deaths)
