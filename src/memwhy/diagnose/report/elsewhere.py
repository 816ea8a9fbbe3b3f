"""Parts of the job that ran where no recorder was. While there are any, nothing is healthy."""

import re
from collections import defaultdict
from collections.abc import Iterator

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.model.naming import name_processes, shell_line
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot

# These hand their work to a daemon, so the work is no descendant of the command.
_CLIENT = re.compile(r"(docker|nerdctl|kubectl|docker-compose)( .*)? (run|exec|up|start)\b")
_LAUNCHER = re.compile(r"mpiexec\S*|mpirun\S*|prterun|srun|aprun")
_REMOTE_SHELL = re.compile(r"[sr]sh|srun|blaunch|pbs_tmrsh|qrsh")
_SUBMITTER = re.compile(r"sbatch|qsub|bsub")
# The size of the job, and of its part on one host. The innermost launcher comes first.
_SIZES = {
    "WORLD_SIZE": ("LOCAL_WORLD_SIZE",),
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "PMI_SIZE": ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
    "SLURM_STEP_NUM_TASKS": (),
}
# Most of a launcher's options take one value.
_WITHOUT_VALUE = re.compile(
    r"-[lvquO]|-\w\d+|-.*=.*|--?(allow-.*|over.*|exclusive|exact|label|pty|verbose|use-.*|"
    r"(en|dis)able-.*|g?env(all|none)|prepend-rank|print-.*|report-bindings|tag-output|unbuffered)"
)


def _program(process: Process) -> str:
    return process.command[0].rpartition("/")[2] if process.command else ""


def _wrapped(job: Job) -> str:
    """The user's own command, with memwhy after the launcher and its options."""
    commands = [job.recording.command, *(process.command for process in job.processes)]
    words = next((c for c in commands if c and _LAUNCHER.fullmatch(c[0].rpartition("/")[2])), None)
    if words is None:
        return f"LAUNCHER memwhy run -o DIR -- {shell_line(job.recording.command)}"
    end = 1
    while end < len(words) and words[end].startswith("-"):
        if words[end].lstrip("-") in ("mca", "genv", "env"):
            end += 1
        elif _WITHOUT_VALUE.fullmatch(words[end]):
            end -= 1
        end += 2
    return f"{shell_line(words[:end])} memwhy run -o DIR -- {shell_line(words[end:]) or 'COMMAND'}"


def _local_size(rank: Process, size_name: str) -> int:
    return next((int(rank.launcher[n][:9]) for n in _SIZES[size_name] if n in rank.launcher), 0)


def _missing_ranks(job: Job) -> tuple[int, int]:
    """How many were not recorded, and of how many."""
    worlds = defaultdict(list)
    for process in job.processes:
        name = next((name for name in _SIZES if name in process.launcher), None)
        # A launcher that gives no size may have been started from the shell of `srun --pty`.
        is_shells = name == "SLURM_STEP_NUM_TASKS" and process.launcher.get("SLURM_PROCID") == "0"
        is_shells &= "SLURM_PTY_PORT" in process.launcher
        if name and not is_shells and process.label.startswith("rank "):
            worlds[name, int(process.launcher[name][:9])].append(process)
    roots = [process for process in job.processes if process.is_root]
    counts = [(0, 0)]
    for (name, size), ranks in worlds.items():
        # A rank may have ended before it was looked at, but its wrapper or its host was there.
        here = {rank.host: _local_size(rank, name) for rank in ranks}
        is_wrapped_each = any(name in root.launcher for root in roots)
        covered = len(roots) if is_wrapped_each else sum(here.values()) or size
        counts += [(size - max(len(ranks), covered), size)]
    return max(counts)


def _ranks(job: Job) -> Iterator[BlindSpot]:
    missing, size = _missing_ranks(job)
    programs = {_program(process) for process in job.processes}
    is_outside = any(map(_LAUNCHER.fullmatch, programs))
    wrap = f"Wrap each rank, with DIR on a shared disk: `{_wrapped(job)}`."
    if missing > 0:
        gather = (
            "Wrap every rank or node with the same -o DIR. If the hosts share no disk, copy each "
            "one's folder here, and run `memwhy report DIR1 DIR2 ...`."
        )
        summary = f"{missing:,} of the {size:,} ranks were not recorded, as on a missing host."
        if is_outside:
            summary = (
                f"{missing:,} of the {size:,} ranks ran on other hosts, and were not recorded."
            )
        yield BlindSpot(summary, wrap if is_outside else gather)
    elif is_outside and any(map(_REMOTE_SHELL.fullmatch, programs)):
        yield BlindSpot("The launcher started ranks elsewhere, and those were not recorded.", wrap)
    elif any(map(_SUBMITTER.fullmatch, programs)):
        yield BlindSpot(
            "Only the submission was seen, not the job that the scheduler ran.",
            "In the batch script, use `srun memwhy run -o DIR -- COMMAND`.",
        )


def unseen_parts(job: Job) -> Iterator[BlindSpot]:
    if job.recording.mode != "run":
        return
    clients = [p for p in job.processes if _CLIENT.match(" ".join([_program(p), *p.command[1:]]))]
    if clients:
        yield BlindSpot(
            f"Only a client was seen, not its container: {name_processes(clients)}.",
            "Install memwhy in the image, and use `docker run IMAGE memwhy run -- COMMAND`.",
        )
    spots = [spot for host in job.hosts.values() for spot in runtimes.blind_spots_of(host)]
    for spot in dict.fromkeys(filter(None, [runtimes.unseen_work(job.recording.command), *spots])):
        yield BlindSpot(spot.summary, spot.advice)
    yield from _ranks(job)
