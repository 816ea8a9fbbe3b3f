"""The folders of a recording: RECORDING/RUN/RECORDER/FILE.

The supervisor imports this before the job starts, so it stays with the cheapest modules.
"""

import os
import re
import time

from memwhy.errors import CANNOT_RECORD, MemwhyError

SIGNATURE = b"memwhy recording "  # then the format and a newline, at the start of each file
LOG = "log"
SYMBOLS = "symbols"
TAIL_PREFIX = "tail-"
MARKS = "marks"
# The problems that had yet to last long enough to page, for the service's next run.
PENDING = "pending"
# Empty files by which the wrappers of one job agree on their run, and on who reports it.
PARTS, DONE, REPORTED, EXPLAINED = "parts", "done", "reported", "explained"
# An empty file in a run whose job could not be started.
NOT_STARTED = "not-started"
GITIGNORE = ".gitignore"
OWNER_ONLY = 0o700
# A launcher may use an id again. A run that ended this long ago is another job's.
LATE_START_S = 600


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:64]


def default_name(command: list[str], job_id: str | None = None) -> str:
    program = os.path.basename(command[0])
    scripts = [word for word in command[1:] if word.endswith((".py", ".sh", ".jar", ".js"))]
    name = os.path.basename(scripts[0]).rpartition(".")[0] if scripts else program
    if not re.fullmatch(r"[\w.+-]+", name):
        name = "job"
    if job_id is not None:  # its wrappers start at different times, and must agree
        return f"memwhy-{_file_name(name)}-{_job_name(job_id)}"
    return f"memwhy-{_file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"


def _job_name(job_id: str) -> str:
    from zlib import crc32

    name = _file_name(job_id)
    return name if name == job_id else f"{name}-{crc32(os.fsencode(job_id)):08x}"


def claim(folder: str, name: str) -> bool:
    """Whether this caller was the first to. It is atomic, on NFS too."""
    try:
        os.close(os.open(os.path.join(folder, name), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


def recorder_folders(run: str) -> list[str]:
    paths = [os.path.join(run, name) for name in os.listdir(run) if name != PARTS]
    return [path for path in paths if os.path.exists(os.path.join(path, LOG))]


def make_folder(path: str) -> bool:
    """Returns whether it is new. Only then is it ours, and told to keep itself out of git."""
    try:
        os.makedirs(path, OWNER_ONLY)
    except FileExistsError:
        return False
    with open(os.path.join(path, GITIGNORE), "w") as file:
        file.write("# Made by memwhy. A recording may hold paths and lines of code.\n*\n")
    return True


def _ended_over(run: str, age_s: float) -> bool:
    try:
        ends = [os.stat(f"{folder}/{DONE}").st_mtime for folder in recorder_folders(run)]
    except FileNotFoundError:
        return False
    return bool(ends) and (not age_s or time.time() - max(ends) > age_s)


def _join_run(recording: str, job_id: str, part: str, late_start_s: float) -> str:
    """The first run of this id that lacks this part: a task may run several commands in turn."""
    number = 1
    while True:
        run = os.path.join(recording, f"job-{_job_name(job_id)}" + f"+{number}" * (number > 1))
        make_folder(run)
        os.makedirs(parts := os.path.join(run, PARTS), OWNER_ONLY, exist_ok=True)
        if not _ended_over(run, late_start_s) and claim(parts, _job_name(part)):
            return run
        number += 1


def _create_run(recording: str, job_id: str | None) -> str:
    if job_id is not None:
        run = os.path.join(recording, f"job-{_job_name(job_id)}")
        make_folder(run)
        return run
    numbers = [re.fullmatch(r"run-([0-9]+)", name) for name in os.listdir(recording)]
    number = max((int(n[1]) for n in numbers if n), default=0) + 1
    while not make_folder(run := os.path.join(recording, f"run-{number}")):
        number += 1
    return run


def _create_next(parent: str, prefix: str, number: int) -> str:
    """mkdir is atomic, on NFS too, so rivals never get the same folder."""
    while True:
        try:
            folder = os.path.join(parent, f"{prefix}{number}")
            os.mkdir(folder, OWNER_ONLY)
        except FileExistsError:
            number += 1
        else:
            return folder


def _refusal(recording: str, error: OSError) -> MemwhyError:
    cause = "It is a file" if os.path.isfile(recording) else error.strerror
    return MemwhyError(
        f"cannot record into {recording!r}: {cause}. Give -o a folder that you can write to.",
        CANNOT_RECORD,
    )


def create_run(
    recording: str, job_id: str | None, part: str | None = None, ends_together: bool = False
) -> str:
    """Make or find the folder of this job's run, and return its absolute path."""
    try:
        make_folder(recording)
        if job_id is None or part is None:
            return _create_run(os.path.abspath(recording), job_id)
        late_start_s = 0 if ends_together else LATE_START_S
        return _join_run(os.path.abspath(recording), job_id, part, late_start_s)
    except OSError as error:
        raise _refusal(recording, error) from None


def cut_short_before(run: str) -> str | None:
    """The run before this one, if a recorder of it never said that it was done."""
    recording, name = os.path.split(run)
    if not (number := re.fullmatch(r"run-([0-9]+)", name)):
        return None
    before = os.path.join(recording, f"run-{int(number[1]) - 1}")
    try:
        is_whole = all(os.path.exists(f"{each}/{DONE}") for each in recorder_folders(before))
    except OSError:
        return None
    return None if is_whole else before


def recorder_prefix() -> str:
    """How the names of this host's recorders' folders start."""
    return f"{_file_name(os.uname().nodename)}."


def create_recorder_in(run: str) -> str:
    """Make a folder that no other writer has."""
    try:
        folder = _create_next(run, recorder_prefix(), os.getpid())
        for name in (LOG, MARKS):
            claim(folder, name)
    except OSError as error:
        raise _refusal(os.path.dirname(run), error) from None
    return folder


def create_recorder_folder(recording: str, job_id: str | None) -> str:
    return create_recorder_in(create_run(recording, job_id))


def note_refusal(recording: str | None) -> None:
    """Adds a run that never started to a recording, so that nobody takes the one before for it."""
    try:
        if recording and any(re.match("(run|job)-", name) for name in os.listdir(recording)):
            claim(_create_run(recording, None), NOT_STARTED)
    except OSError:
        pass


def note_failed_start(folder: str, is_new_recording: bool) -> None:
    """Takes back the recorder's folder of a job that never started. In a recording that was there
    before, its run stays and is marked, so that nobody takes the run before for it."""
    try:
        for name in (LOG, MARKS):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
        if not is_new_recording:
            claim(os.path.dirname(folder), NOT_STARTED)
            return
        for _ in range(2):
            folder = os.path.dirname(folder)
            if os.listdir(folder) != [GITIGNORE]:
                return
            os.unlink(os.path.join(folder, GITIGNORE))
            os.rmdir(folder)
    except OSError:
        pass
