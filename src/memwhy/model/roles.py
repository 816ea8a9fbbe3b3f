"""Names each process for its role in the job, such as "rank 3" or "DataLoader worker".

The names come from how a process was started: its command, its title and a launcher's variables.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

MAX_LABEL_CHARS = 48
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and its like have step ids from here up
_WRAPPERS = re.compile(r"(ba|da|z|k|c|tc)?sh|env|time|timeout|numactl|taskset|nice|uv|conda|pixi")
_LAUNCHERS = re.compile(r"mpiexec.*|mpirun|.*hydra.*|prte\w*|orted|srun|slurmstepd|aprun|palsd")
_MPI_LIBRARY = re.compile(r"/libmpi(ch)?([-_.][^/]*)?\.so")
_INTERPRETERS = re.compile(r"python[\d.]*t?|pypy[\d.]*|(ba|da|z)?sh|ruby|perl|Rscript|julia|php")
_OPTIONS_WITH_VALUE = ("-X", "-W", "-cp", "-classpath", "--class-path", "-p", "--module-path")
_ROLES = {
    r"multiprocessing\.resource_tracker": "multiprocessing resource tracker",
    r"multiprocessing\.forkserver": "multiprocessing fork server",
    r"multiprocessing\.spawn": "multiprocessing worker",
}


@dataclass(frozen=True)
class Launch:
    """The facts on how one process was started. `launcher` has variables such as PMI_RANK."""

    key: int
    parent: int | None
    name: str
    command: Sequence[str]
    titles: Sequence[str]
    is_fork: bool
    launcher: Mapping[str, str]
    libraries: Sequence[str]
    life_s: float
    facts: Mapping[str, str] = field(default_factory=dict)  # what its runtime said of it

    @property
    def program(self) -> str:
        return posixpath.basename(self.command[0]) if self.command else self.name


def _rank(launcher: Mapping[str, str], busy_steps: Collection[str]) -> str | None:
    """Return a name such as "rank 3" from a launcher's variables, or None if they give no rank.

    `busy_steps` are the Slurm steps in which a task other than the first was seen.
    """
    number = next((launcher[name] for name in _RANK_VARIABLES if name in launcher), None)
    if number is None and launcher.keys() >= {"RANK", "WORLD_SIZE"}:
        number = launcher["RANK"]
    step = launcher.get("SLURM_STEP_ID", "")
    if number is None and step.isdecimal() and int(step) < _SLURM_SPECIAL_STEPS:
        # The first task of `srun --pty` is someone's shell, and all that it starts is no rank.
        is_shell = "SLURM_PTY_PORT" in launcher and step not in busy_steps
        number = None if is_shell else launcher.get("SLURM_PROCID")
    is_spawned = launcher.get("PMI_SPAWNED") == "1" or "OMPI_PARENT_PORT" in launcher
    if number is None:
        return None
    return f"spawned rank {number}" if is_spawned else f"rank {number}"


def _rank_processes(launches: Mapping[int, Launch]) -> dict[int, str]:
    """Return the rank's name, by key, for the one process that stands for each rank.

    All that a rank starts inherits its variables. The rank itself is the longest-lived process that
    loads MPI or, failing that, that is not a wrapper such as a shell.
    """
    families: dict[int, list[Launch]] = defaultdict(list)
    heads: dict[int, int] = {}
    tasks = (each.launcher for each in launches.values())
    busy_steps = {t.get("SLURM_STEP_ID", "") for t in tasks if t.get("SLURM_PROCID", "0") != "0"}
    for launch in sorted(launches.values(), key=lambda each: each.key):
        parent = launches.get(launch.parent or 0)
        inherits = parent and parent.key in heads and parent.launcher == launch.launcher
        heads[launch.key] = heads[parent.key] if parent and inherits else launch.key
        if _rank(launch.launcher, busy_steps) and not _LAUNCHERS.fullmatch(launch.program):
            families[heads[launch.key]].append(launch)
    ranks = {}
    for family in families.values():
        started = [each for each in family if not each.is_fork] or family
        chosen = [each for each in started if any(map(_MPI_LIBRARY.search, each.libraries))]
        workers = [each for each in started if not _WRAPPERS.fullmatch(each.program)]
        main = max(chosen or workers or started[:1], key=lambda each: each.life_s)
        ranks[main.key] = _rank(main.launcher, busy_steps) or ""
    return ranks


def script_role(launch: Launch, has_short_options: bool = True) -> str:
    """Return the interpreter's name, with the script, module or class that it was asked to run."""
    words, is_option_value = launch.command[1:], False
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in ("-m", "-jar", "--module"):
            return f"{launch.program} {posixpath.basename(following)}".strip()
        if word in ("-c", "-e") or (has_short_options and re.fullmatch(r"-[a-zA-Z]+c", word)):
            return f"{launch.program} -c"
        if not is_option_value and not word.startswith("-"):
            return f"{launch.program} {posixpath.basename(word)}".strip()
        is_option_value = word in _OPTIONS_WITH_VALUE
    return launch.program


def _role(launch: Launch) -> str:
    """Return a role from the process's title, its script or its program, in that order."""
    if launch.titles and not launch.titles[-1].startswith("/"):
        return re.sub(r"\d+", "", " ".join(launch.titles[-1].split()[:2])).strip() or launch.name
    if launch.name == "pt_data_worker":
        return "DataLoader worker"
    if _INTERPRETERS.fullmatch(launch.program):
        whole = " ".join(launch.command)
        known = (role for mark, role in _ROLES.items() if re.search(mark, whole))
        return next(known, None) or script_role(launch)
    return launch.program or "unknown"


def name_roles(
    launches: Sequence[Launch],
    role_of: Callable[[Launch], str | None],
    part_of: Callable[[Launch, Sequence[Launch]], str | None],
) -> dict[int, tuple[str, str]]:
    """Return each process's label and its group's name, by key.

    The callbacks add what a runtime knows. `role_of` may override the role, and `part_of`, which
    also gets the process's children, may give a remark to add to the label.
    """
    by_key = {launch.key: launch for launch in launches}
    ranks = _rank_processes(by_key)
    own = {launch.key: (role_of(launch) or _role(launch))[:MAX_LABEL_CHARS] for launch in launches}
    roles, children = {}, defaultdict(list)
    for launch in launches:
        role, parents_role = own[launch.key], own.get(launch.parent or 0)
        if launch.is_fork and role == parents_role == "multiprocessing fork server":
            role = "multiprocessing worker"
        elif launch.is_fork and role == parents_role:
            role += " worker"
        roles[launch.key] = role
        children[launch.parent].append(launch)
    others = [key for key in sorted(roles) if key not in ranks]
    sizes, seen = Counter(roles[key] for key in others), Counter[str]()
    names = {
        key: (rank, f"{rank.rpartition(' ')[0]}s of {roles[key]}") for key, rank in ranks.items()
    }
    for key in others:
        role = roles[key]
        seen[role] += 1
        label = f"{role} {seen[role]}" if sizes[role] > 1 else role
        part = part_of(by_key[key], children[key])
        names[key] = (f"{label} ({part})" if part else label, role)
    return names
