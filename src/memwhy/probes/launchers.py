"""Which job a launcher started this process for, and as which of its parts.

The supervisor imports this before the job starts, so it stays with the cheapest modules.
"""

import os
import re

SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and its like have step ids from here up
MOST_ANCESTORS = 8


class Place:
    def __init__(self, job: str, part: str, parts: str, ends_together: bool = False) -> None:
        self.job = job
        self.part = part
        self.parts = int(parts) if parts.isdecimal() else 0
        self.ends_together = ends_together  # no part can start once the others have ended


def _option(words: list[str], name: str) -> str:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") == f"--{name}":
            return value if equals else following
    return ""


def _ancestors() -> list[list[str]]:
    """Their commands, the parent's first."""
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
    """MPICH exports no job id. This is the same on every host, and differs between jobs."""
    proxy = next((words for words in _ancestors() if "hydra" in words[0]), [""])
    return _option(proxy, "control-port") or _option(proxy, "upstream-port")


def _is_typed_in_slurms_shell() -> bool:
    """`srun --pty bash` makes a step whose first task is a shell. A step that is started from that
    shell inherits its variables, but has no shell without a script between it and its daemon."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    for program, *words in _ancestors():
        if "slurmstepd" in program:
            return False
        if program.endswith("sh") and all(word.startswith("-") for word in words):
            break
    return True


def _of_mpi() -> Place | None:
    get = os.environ.get
    if rank := get("OMPI_COMM_WORLD_RANK"):
        job = get("PMIX_NAMESPACE") or get("OMPI_MCA_ess_base_jobid") or ""
        return Place(f"ompi-{job}", rank, get("OMPI_COMM_WORLD_SIZE", ""))
    if (rank := get("PMI_RANK")) and (job := get("I_MPI_HYDRA_UUID") or _hydra_port()):
        return Place(f"hydra-{job}", rank, get("PMI_SIZE", ""))
    return None


def _of_torch_worker() -> Place | None:
    get = os.environ.get
    if not (get("TORCHELASTIC_RUN_ID") and (rank := get("RANK"))):
        return None
    names = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return Place(
        "-".join(["torch", *(get(n, "") for n in names)]), rank, get("WORLD_SIZE", ""), True
    )


def _of_slurm() -> Place | None:
    get = os.environ.get
    step = get("SLURM_STEP_ID", "")
    if not (step.isdecimal() and int(step) < SLURM_SPECIAL_STEPS and get("SLURM_JOB_ID")):
        return None
    if _is_typed_in_slurms_shell():
        return None
    restarts = get("SLURM_RESTART_COUNT", "0")
    job = f"slurm-{get('SLURM_JOB_ID')}.{step}" + f"-restart-{restarts}" * (restarts != "0")
    size = get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS", "")
    return Place(job, get("SLURM_PROCID", "0"), size)


def _of_pals() -> Place | None:
    """Cray's mpiexec and aprun. They tell the job's size only to some kinds of MPI."""
    get = os.environ.get
    if not ((job := get("PALS_APID")) and (rank := get("PALS_RANKID"))):
        return None
    return Place(f"pals-{job}", rank, get("PMI_SIZE", ""))


def _of_torchrun(command: list[str]) -> Place | None:
    if not any(re.search(r"(^|/)torchrun$|^torch.distributed.(run|launch)$", w) for w in command):
        return None

    def setting(name: str) -> str:
        return _option(command, name) or os.environ.get(f"PET_{name.upper().replace('-', '_')}", "")

    least, _, most = setting("nnodes").partition(":")
    names = ("rdzv-id", "rdzv-endpoint", "master-port")
    job = "-".join(["torchrun", *filter(None, map(setting, names))])
    # Without a rendezvous of its own, a node that is given no rank is the first.
    part = setting("node-rank") or (os.uname().nodename if setting("rdzv-backend") else "0")
    return Place(job, part, least if least != "1" else most, True)


def find_place(command: list[str]) -> Place | None:
    """None unless the job has several parts. The innermost launcher is the one that counts."""
    pals = _of_pals()
    places = (_of_torch_worker(), _of_mpi(), _of_slurm(), pals, _of_torchrun(command))
    several = (p for p in places if p and (p.parts > 1 or (p is pals and not p.parts)))
    return next(several, None)
