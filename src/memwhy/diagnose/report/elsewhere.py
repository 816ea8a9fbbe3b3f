"""Detects parts of a job that ran where no recorder was: in a container, or on another host.

A job with such a part is never called healthy, and gets no advice on its memory request.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.model.naming import name_processes, shell_line
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot
from memwhy.runtimes.settings import whole_number

# These commands hand their work to a daemon, so the work is not a descendant of the command.
_CONTAINER_CLIENT = re.compile(
    r"(docker|nerdctl|kubectl|docker-compose)( .*)? (run|exec|up|start)\b"
)
_LAUNCHER = re.compile(r"mpiexec\S*|mpirun\S*|prterun|srun|aprun")
_REMOTE_SHELL = re.compile(r"[sr]sh|srun|blaunch|pbs_tmrsh|qrsh")
_SUBMITTER = re.compile(r"sbatch|qsub|bsub")
# Each launcher's variable for the number of ranks, and its variables for the number on one host.
# The innermost launcher comes first.
_SIZE_VARIABLES = {
    "WORLD_SIZE": ("LOCAL_WORLD_SIZE",),
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "PMI_SIZE": ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
    "SLURM_STEP_NUM_TASKS": (),
}
# Launchers' options that take no separate value. Most others take exactly one.
_WITHOUT_VALUE = re.compile(
    r"-[lvquO]|-\w\d+|-.*=.*|--?(allow-.*|over.*|exclusive|exact|label|pty|verbose|use-.*|"
    r"(en|dis)able-.*|g?env(all|none)|prepend-rank|print-.*|report-bindings|tag-output|unbuffered)"
)


# Options such as `--mca NAME VALUE`, without their dashes.
_WITH_TWO_VALUES = ("mca", "genv", "env")


def _program(process: Process) -> str:
    return process.command[0].rpartition("/")[2] if process.command else ""


def _command_with_wrapped_ranks(job: Job) -> str:
    """Return the user's command with `memwhy run` inserted after the launcher and its options."""
    commands = [job.recording.command, *(process.command for process in job.processes)]
    words = next(
        (
            command
            for command in commands
            if command and _LAUNCHER.fullmatch(command[0].rpartition("/")[2])
        ),
        None,
    )
    if words is None:
        return f"LAUNCHER memwhy run -o DIR -- {shell_line(job.recording.command)}"
    end = 1
    while end < len(words) and words[end].startswith("-"):
        if words[end].lstrip("-") in _WITH_TWO_VALUES:
            end += 3
        else:
            end += 1 if _WITHOUT_VALUE.fullmatch(words[end]) else 2
    return f"{shell_line(words[:end])} memwhy run -o DIR -- {shell_line(words[end:]) or 'COMMAND'}"


def _local_size(rank: Process, size_name: str) -> int:
    """Return the number of ranks on this rank's host, or 0 if its launcher does not say."""
    sizes = (whole_number(rank.launcher.get(name)) for name in _SIZE_VARIABLES[size_name])
    return next(filter(None, sizes), 0)


def _missing_ranks(job: Job) -> tuple[int, int]:
    """Return the number of ranks that were not recorded, and the number of ranks in all."""
    worlds = defaultdict(list)
    for process in job.processes:
        name = next((name for name in _SIZE_VARIABLES if name in process.launcher), None)
        # The size may be inherited from the shell of an interactive `srun --pty`, by a launcher
        # that sets none of its own. It then says nothing about these ranks.
        is_pty_shell = (
            name == "SLURM_STEP_NUM_TASKS" and process.launcher.get("SLURM_PROCID") == "0"
        )
        is_pty_shell &= "SLURM_PTY_PORT" in process.launcher
        if name and not is_pty_shell and process.label.startswith("rank "):
            worlds[name, whole_number(process.launcher[name]) or 0].append(process)
    roots = [process for process in job.processes if process.is_root]
    counts = [(0, 0)]
    for (name, size), ranks in worlds.items():
        # A rank may have ended before the first poll. It still counts if its wrapper or its host
        # was recorded.
        local_sizes = {rank.host: _local_size(rank, name) for rank in ranks}
        is_each_rank_wrapped = any(name in root.launcher for root in roots)
        covered = len(roots) if is_each_rank_wrapped else sum(local_sizes.values()) or size
        counts += [(size - max(len(ranks), covered), size)]
    return max(counts)


def _unseen_ranks(job: Job) -> Iterator[BlindSpot]:
    """Yield a blind spot if ranks ran on other hosts, or the job was only submitted to a queue."""
    missing, size = _missing_ranks(job)
    programs = {_program(process) for process in job.processes}
    wraps_launcher = any(map(_LAUNCHER.fullmatch, programs))
    wrap = f"Wrap each rank, with DIR on a shared disk: `{_command_with_wrapped_ranks(job)}`."
    ranks = f"{missing:,} of the {size:,} ranks"
    if missing > 0 and wraps_launcher:
        yield BlindSpot(f"{ranks} ran on other hosts, and were not recorded.", wrap)
    elif missing > 0:
        yield BlindSpot(
            f"{ranks} were not recorded, as on a missing host.",
            "Wrap every rank or node with the same -o DIR. If the hosts share no disk, copy each "
            "one's folder here, and run `memwhy report DIR1 DIR2 ...`.",
        )
    elif wraps_launcher and any(map(_REMOTE_SHELL.fullmatch, programs)):
        yield BlindSpot("The launcher started ranks elsewhere, and those were not recorded.", wrap)
    elif any(map(_SUBMITTER.fullmatch, programs)):
        yield BlindSpot(
            "Only the submission was seen, not the job that the scheduler ran.",
            "In the batch script, use `srun memwhy run -o DIR -- COMMAND`.",
        )


def unseen_parts(job: Job) -> Iterator[BlindSpot]:
    """Yield a blind spot for each part of a `memwhy run` job that was not recorded."""
    if job.recording.mode != "run":
        return
    clients = [
        p for p in job.processes if _CONTAINER_CLIENT.match(" ".join([_program(p), *p.command[1:]]))
    ]
    if clients:
        yield BlindSpot(
            f"Only a client was seen, not its container: {name_processes(clients)}.",
            "Install memwhy in the image, and use `docker run IMAGE memwhy run -- COMMAND`.",
        )
    spots = [spot for host in job.hosts.values() for spot in runtimes.blind_spots_of(host)]
    for spot in dict.fromkeys(filter(None, [runtimes.unseen_work(job.recording.command), *spots])):
        yield BlindSpot(spot.summary, spot.advice)
    yield from _unseen_ranks(job)
