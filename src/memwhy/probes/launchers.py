"""Finds out whether a launcher, such as mpiexec, srun or torchrun, started this process as one part
of a larger job.

The supervisor imports this before the job starts, so it uses only the cheapest modules.
"""

import os
import re

SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and its like have step ids from here up
MOST_ANCESTORS = 8


class JobPlace:
    """This process's place in a job. `job` is an id that all the parts share, `part` is this one's
    rank, and `parts` is their number, or 0 if that is not known."""

    def __init__(self, job: str, part: str, parts: str, ends_together: bool = False) -> None:
        self.job = job
        self.part = part
        self.parts = int(parts) if parts.isdecimal() else 0
        self.ends_together = ends_together  # no part can start once the others have ended


def _option(words: list[str], name: str) -> str:
    """Return the value of a long option in a command, or an empty string."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") == f"--{name}":
            return value if equals else following
    return ""


def _ancestors() -> list[list[str]]:
    """Return the commands of this process's ancestors, the parent's first."""
    pid, commands = os.getppid(), []
    try:
        for _ in range(MOST_ANCESTORS):
            with open(f"/proc/{pid}/cmdline", errors="replace") as file:
                commands.append(file.read().rstrip("\0").split("\0"))
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                pid = int(file.read().rpartition(")")[2].split()[1])
    except OSError:
        pass
    return commands


def _hydra_port() -> str:
    """Return the control port of MPICH's launcher, to stand in for the job id that MPICH does not
    export. It is the same on every host, and differs between jobs."""
    proxy = next((words for words in _ancestors() if "hydra" in words[0]), [""])
    return _option(proxy, "control-port") or _option(proxy, "upstream-port")


def _is_in_interactive_slurm_shell() -> bool:
    """Whether this command was typed into the shell of `srun --pty bash`, and so is no rank.

    A step that is started from that shell inherits its variables too. But between that step's tasks
    and their slurmstepd there is no interactive shell.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    for program, *words in _ancestors():
        if "slurmstepd" in program:
            return False
        if program.endswith("sh") and all(word.startswith("-") for word in words):
            break
    return True


def _mpi_place() -> JobPlace | None:
    get = os.environ.get
    if rank := get("OMPI_COMM_WORLD_RANK"):
        job = get("PMIX_NAMESPACE") or get("OMPI_MCA_ess_base_jobid") or ""
        return JobPlace(f"ompi-{job}", rank, get("OMPI_COMM_WORLD_SIZE", ""))
    if (rank := get("PMI_RANK")) and (job := get("I_MPI_HYDRA_UUID") or _hydra_port()):
        return JobPlace(f"hydra-{job}", rank, get("PMI_SIZE", ""))
    return None


def _torch_worker_place() -> JobPlace | None:
    get = os.environ.get
    if not (get("TORCHELASTIC_RUN_ID") and (rank := get("RANK"))):
        return None
    names = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return JobPlace(
        "-".join(["torch", *(get(n, "") for n in names)]), rank, get("WORLD_SIZE", ""), True
    )


def _slurm_place() -> JobPlace | None:
    get = os.environ.get
    step = get("SLURM_STEP_ID", "")
    if not (step.isdecimal() and int(step) < SLURM_SPECIAL_STEPS and get("SLURM_JOB_ID")):
        return None
    if _is_in_interactive_slurm_shell():
        return None
    restarts = get("SLURM_RESTART_COUNT", "0")
    job = f"slurm-{get('SLURM_JOB_ID')}.{step}"
    if restarts != "0":
        job += f"-restart-{restarts}"
    size = get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS", "")
    return JobPlace(job, get("SLURM_PROCID", "0"), size)


def _pals_place() -> JobPlace | None:
    """Recognise Cray's mpiexec and aprun. They tell the job's size only to some kinds of MPI."""
    get = os.environ.get
    if not ((job := get("PALS_APID")) and (rank := get("PALS_RANKID"))):
        return None
    return JobPlace(f"pals-{job}", rank, get("PMI_SIZE", ""))


def _torchrun_place(command: list[str]) -> JobPlace | None:
    """Recognise a command that is itself torchrun, on one node of several."""
    if not any(re.search(r"(^|/)torchrun$|^torch.distributed.(run|launch)$", w) for w in command):
        return None

    def setting(name: str) -> str:
        return _option(command, name) or os.environ.get(f"PET_{name.upper().replace('-', '_')}", "")

    least, _, most = setting("nnodes").partition(":")
    names = ("rdzv-id", "rdzv-endpoint", "master-port")
    job = "-".join(["torchrun", *filter(None, map(setting, names))])
    # Without a rendezvous of its own, a node that is given no rank is the first.
    part = setting("node-rank") or (os.uname().nodename if setting("rdzv-backend") else "0")
    return JobPlace(job, part, least if least != "1" else most, True)


def find_place(command: list[str]) -> JobPlace | None:
    """Return this process's place, or None unless the job has several parts. If launchers are
    nested, the innermost counts."""
    pals = _pals_place()
    places = (_torch_worker_place(), _mpi_place(), _slurm_place(), pals, _torchrun_place(command))
    several = (p for p in places if p and (p.parts > 1 or (p is pals and not p.parts)))
    return next(several, None)
