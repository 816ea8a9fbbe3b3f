"""Finds the run to read, given a path to a recording, to a run, or to one recorder's folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from memwhy.errors import MemwhyError
from memwhy.store import layout, records, staging
from memwhy.store.blocks import BlockReader

WAY_OUT = "Give the folder that `memwhy run -o DIR` wrote."
_OWN_RUN = re.compile(r"run-[0-9]+|job-.+")
_NUMBERED = re.compile(r"(?:(run)-|(job-.+)\+)([0-9]{1,18})")
# Kubernetes waits up to five minutes before it restarts a container.
RESTART_GAP_S, MAX_RESTARTS = 360, 8


class RunFolders(NamedTuple):
    """A run's folder, its recorders' folders, and the names of the recording's other runs."""

    path: Path
    recorders: list[Path]
    others: list[str]


def files_of(recorder: Path) -> tuple[list[Path], list[Path]]:
    """Return a recorder's permanent files (log and symbols), and its tails, oldest first."""
    tails = {
        int(number): path
        for path in recorder.glob(f"{layout.TAIL_PREFIX}*")
        if (number := path.name.removeprefix(layout.TAIL_PREFIX)).isdecimal() and path.is_file()
    }
    lasting = [path for name in (layout.LOG, layout.SYMBOLS) if (path := recorder / name).is_file()]
    return lasting, [tails[number] for number in sorted(tails)]


def _is_recorder(folder: Path) -> bool:
    lasting, tails = files_of(folder)
    has_marks = (folder / layout.MARKS).is_file()
    for path in lasting + tails:
        with suppress(FileNotFoundError), path.open("rb") as file:
            if has_marks or file.read(len(layout.SIGNATURE)) == layout.SIGNATURE:
                return True
    return False


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir())


def _recorders_in(run: Path) -> list[Path]:
    try:
        return [folder for folder in _subfolders(run) if _is_recorder(folder)]
    except PermissionError:
        return []


def read_start(recorder: Path) -> records.StartRecord | None:
    """Return the first intact start record among a recorder's files, if there is one."""
    lasting, tails = files_of(recorder)
    for path in lasting + tails:
        with suppress(FileNotFoundError):  # the recorder has just removed this tail
            if isinstance(first := next(iter(BlockReader(str(path))), None), records.StartRecord):
                return first
    return None


def restarted_from(run: RunFolders, start: records.StartRecord) -> Iterator[tuple[str, float]]:
    """Yield the path and start time of each run that this one is a restart of, latest first.

    These are earlier runs of the same command, each followed by the next within minutes.
    """
    path = (run.path.parent if run.path in run.recorders else run.path).absolute()
    numbered = _NUMBERED.fullmatch(path.name)
    if not (numbered and numbered[1] and start.mode == "run"):
        return
    with suppress(OSError, MemwhyError):  # it may have been removed, or be another user's
        for number in range(int(numbered[3]) - 1, 0, -1)[:MAX_RESTARTS]:
            recorders = _recorders_in(earlier := path.with_name(f"run-{number}"))
            before = read_start(recorders[0]) if recorders else None
            if not before or before.command != start.command:
                return
            ended_s = max(file.stat().st_mtime for file in chain(*files_of(recorders[0])))
            if start.wall_s - ended_s > RESTART_GAP_S:
                return
            yield str(earlier), before.wall_s
            start = before


def newest(tails: list[Path], most_bytes: int) -> list[Path]:
    """Return the last two tails, and as many before them as fit in `most_bytes`."""
    count = size_bytes = 0
    with suppress(FileNotFoundError):
        for path in reversed(tails):
            size_bytes += path.stat().st_size
            if count >= 2 and size_bytes > most_bytes:
                break
            count += 1
    return tails[len(tails) - count :]


def _start_wall_s(run: Path, recorders: list[Path]) -> float:
    """Return a run's start by the wall clock, or else its folder's modification time."""
    start = next(filter(None, map(read_start, recorders)), None)
    return start.wall_s if start else (recorders[0] if recorders else run).stat().st_mtime


def _oldest_first(runs: dict[Path, list[Path]]) -> list[Path]:
    """Sort runs, oldest first.

    A clock may be set back, so the runs of one series go by their numbers. Only different series,
    such as a launcher's jobs, are ordered by when their last runs started.
    """
    series: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for run in runs:
        numbered = _NUMBERED.fullmatch(run.name)
        name, number = (numbered[1] or numbered[2], int(numbered[3])) if numbered else (run.name, 1)
        series[name].append((number, run))
    ordered = [[run for _, run in sorted(each)] for each in series.values()]
    ordered.sort(key=lambda each: _start_wall_s(each[-1], runs[each[-1]]))
    return [run for each in ordered for run in each]


def _empty_run_error(source: Path, run: Path, earlier: list[Path]) -> MemwhyError:
    """Return the error for a latest run that is empty, pointing to the run before it."""
    is_failed = (run / layout.NOT_STARTED).exists()
    cause = "could not be started" if is_failed else "holds no record yet, or could not write one"
    way_out = f" For the run before, give {str(earlier[-1])!r}." if earlier else ""
    return MemwhyError(
        f"the latest run in {str(source)!r}, {run.name}, {cause}. Record the job again.{way_out}"
    )


def _find(source: Path) -> RunFolders:
    if _is_recorder(source):
        return RunFolders(source, [source], [])
    if recorders := _recorders_in(source):
        return RunFolders(source, recorders, [])
    folders = {run: _recorders_in(run) for run in _subfolders(source)}
    if not any(folders.values()):  # the source may hold a copy of each host's recording
        copies: dict[Path, list[Path]] = defaultdict(list)
        for run in sorted(source.glob("*/job-*/")):
            copies[source / run.name] += _recorders_in(run)
        if runs := {run: recorders for run, recorders in copies.items() if recorders}:
            return RunFolders(source, runs[_oldest_first(runs)[-1]], [])
    # A run with no record still counts, or the one before it would pass for the latest.
    runs = {
        run: recorders
        for run, recorders in folders.items()
        if recorders or (_OWN_RUN.fullmatch(run.name) and (run / layout.GITIGNORE).exists())
    }
    for run in source.glob("run-*/"):
        if not folders[run]:
            _subfolders(run)  # raises PermissionError if that is why the run looks empty
    if not runs:
        raise MemwhyError(f"{str(source)!r} is not a recording: it holds no run. {WAY_OUT}")
    *others, latest = _oldest_first(runs)
    if not runs[latest]:
        raise _empty_run_error(source, latest, [run for run in others if runs[run]])
    return RunFolders(latest, runs[latest], [run.name for run in others if runs[run]])


def _find_staged(source: str) -> Path | None:
    """Find a recording with the default name that has not been moved into place yet.

    `source` is its future path, or a glob that the shell could not expand. See `staging`.
    """
    folder, pattern = os.path.split(os.path.abspath(source))
    if not pattern.startswith("memwhy-") or not hasattr(os, "geteuid"):
        return None
    known = [
        *map(Path, staging.staged_for(os.path.realpath(folder))),
        *Path(folder).glob("memwhy-*"),
    ]
    fitting = [each for each in known if fnmatch(each.name, pattern)]
    return max(fitting, key=lambda each: each.stat().st_mtime, default=None)


def find_run(source: str) -> RunFolders:
    """Return the run at `source`, or its latest run if it has several. Raises MemwhyError."""
    try:
        path = Path(source)
        path = path if path.exists() else _find_staged(source) or path
        if not source or not path.exists():
            raise MemwhyError(f"there is no recording at {source!r}: it does not exist. {WAY_OUT}")
        if not path.is_dir():
            raise MemwhyError(f"{source!r} is a file, and a recording is a folder. {WAY_OUT}")
        return _find(path)
    except PermissionError:
        raise MemwhyError(
            f"cannot read {source!r}: a recording is for its owner only. Run as that user, or ask "
            "them for a copy."
        ) from None
    except OSError as error:
        raise MemwhyError(f"cannot read {source!r}: {error.strerror}. {WAY_OUT}") from None
