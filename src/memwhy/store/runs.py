"""Finds the run to read in what the user pointed at."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memwhy.errors import MemwhyError
from memwhy.store import layout, records
from memwhy.store.blocks import BlockReader

WAY_OUT = "Give the folder that `memwhy run -o DIR` wrote."


class Run(NamedTuple):
    path: Path
    recorders: list[Path]
    others: list[str]


def files_of(recorder: Path) -> tuple[list[Path], list[Path]]:
    """The lasting files, and the tails from oldest to newest."""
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


def read_start(recorder: Path) -> records.Start | None:
    lasting, tails = files_of(recorder)
    for path in lasting + tails:
        with suppress(FileNotFoundError):  # the recorder has just removed this tail
            if isinstance(first := next(iter(BlockReader(str(path))), None), records.Start):
                return first
    return None


def newest(tails: list[Path], most_bytes: int) -> list[Path]:
    """The last two, and as many more as fit."""
    count = size_bytes = 0
    with suppress(FileNotFoundError):
        for path in reversed(tails):
            size_bytes += path.stat().st_size
            if count >= 2 and size_bytes > most_bytes:
                break
            count += 1
    return tails[len(tails) - count :]


def _started(recorders: list[Path]) -> float:
    start = next(filter(None, map(read_start, recorders)), None)
    return start.wall_s if start else recorders[0].stat().st_mtime


def _find(source: Path) -> Run:
    if _is_recorder(source):
        return Run(source, [source], [])
    if recorders := _recorders_in(source):
        return Run(source, recorders, [])
    runs = {run: recorders for run in _subfolders(source) if (recorders := _recorders_in(run))}
    if not runs:  # it may hold a copy of each host's recording
        copies: dict[Path, list[Path]] = defaultdict(list)
        for run in sorted(source.glob("*/job-*/")):
            copies[source / run.name] += _recorders_in(run)
        if runs := {run: recorders for run, recorders in copies.items() if recorders}:
            return Run(source, max(runs.values(), key=_started), [])
    if not runs:
        for run in source.glob("run-*/"):
            _subfolders(run)  # raises if that is for want of permission
        raise MemwhyError(f"{str(source)!r} is not a recording: it holds no run. {WAY_OUT}")
    *others, latest = sorted(runs, key=lambda run: _started(runs[run]))
    return Run(latest, runs[latest], [run.name for run in others])


def find_run(source: str) -> Run:
    """`source` is a recording, whose latest run is meant, or a run, or one recorder's folder."""
    try:
        path = Path(source)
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
