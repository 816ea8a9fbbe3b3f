"""Names and creates the folders of a recording: RECORDING/RUN/RECORDER/FILE.

The supervisor imports this before the job starts, so it may import only cheap modules.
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
# Problems that have not yet lasted long enough to page anyone, kept for the service's next run.
PENDING = "pending"
# Empty marker files. With them, the `memwhy run` wrappers of one job (one for each rank, say) agree
# on their run and on which of them prints its report.
PARTS, DONE, REPORTED, EXPLAINED = "parts", "done", "reported", "explained"
# An empty file in a run whose job could not be started.
NOT_STARTED = "not-started"
GITIGNORE = ".gitignore"
OWNER_ONLY = 0o700
# A launcher may reuse a job id. A run that ended this long ago belongs to an earlier job.
LATE_START_S = 600


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:64]


def default_name(command: list[str], job_id: str | None = None) -> str:
    """Return a name for the recording from the script or program, and the job id or the time."""
    program = os.path.basename(command[0])
    scripts = [word for word in command[1:] if word.endswith((".py", ".sh", ".jar", ".js"))]
    name = os.path.basename(scripts[0]).rpartition(".")[0] if scripts else program
    if not re.fullmatch(r"[\w.+-]+", name):
        name = "job"
    if job_id is not None:  # the job's wrappers start at different times, yet must agree
        return f"memwhy-{_file_name(name)}-{_job_name(job_id)}"
    return f"memwhy-{_file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"


def _job_name(job_id: str) -> str:
    """Return the id as a file name. A checksum keeps ids apart if characters were replaced."""
    from zlib import crc32

    name = _file_name(job_id)
    return name if name == job_id else f"{name}-{crc32(os.fsencode(job_id)):08x}"


def claim(folder: str, name: str) -> bool:
    """Create a marker file, and return whether this caller was the first. Atomic, on NFS too."""
    try:
        os.close(os.open(os.path.join(folder, name), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


def recorder_folders(run: str) -> list[str]:
    paths = [os.path.join(run, name) for name in os.listdir(run) if name != PARTS]
    return [path for path in paths if os.path.exists(os.path.join(path, LOG))]


def make_folder(path: str) -> bool:
    """Create a private folder, and return whether it is new. Only a new one gets a .gitignore."""
    try:
        os.makedirs(path, OWNER_ONLY)
    except FileExistsError:
        return False
    with open(os.path.join(path, GITIGNORE), "w") as file:
        file.write("# Made by memwhy. A recording may hold paths and lines of code.\n*\n")
    return True


def _has_ended_for(run: str, age_s: float) -> bool:
    """Whether all of a run's recorders have finished, more than `age_s` ago."""
    try:
        ends = [os.stat(f"{folder}/{DONE}").st_mtime for folder in recorder_folders(run)]
    except FileNotFoundError:
        return False
    return bool(ends) and (not age_s or time.time() - max(ends) > age_s)


def _join_run(recording: str, job_id: str, part: str, late_start_s: float) -> str:
    """Claim `part` in the first run of this job id that lacks it, and return that run.

    One task may run several commands in turn, and each of those gets a run of its own.
    """
    number = 1
    while True:
        suffix = f"+{number}" if number > 1 else ""
        run = os.path.join(recording, f"job-{_job_name(job_id)}{suffix}")
        make_folder(run)
        os.makedirs(parts := os.path.join(run, PARTS), OWNER_ONLY, exist_ok=True)
        if not _has_ended_for(run, late_start_s) and claim(parts, _job_name(part)):
            return run
        number += 1


def _create_run(recording: str, job_id: str | None) -> str:
    """Return the job id's folder or, with no id, a new `run-N` after the last."""
    if job_id is not None:
        run = os.path.join(recording, f"job-{_job_name(job_id)}")
        make_folder(run)
        return run
    numbers = [re.fullmatch(r"run-([0-9]+)", name) for name in os.listdir(recording)]
    number = max((int(n[1]) for n in numbers if n), default=0) + 1
    while not make_folder(run := os.path.join(recording, f"run-{number}")):
        number += 1
    return run


def _create_numbered_folder(parent: str, prefix: str, number: int) -> str:
    """Create the first free folder from `number` on. mkdir is atomic, on NFS too."""
    while True:
        try:
            folder = os.path.join(parent, f"{prefix}{number}")
            os.mkdir(folder, OWNER_ONLY)
        except FileExistsError:
            number += 1
        else:
            return folder


def _cannot_record(recording: str, error: OSError) -> MemwhyError:
    cause = "It is a file" if os.path.isfile(recording) else error.strerror
    return MemwhyError(
        f"cannot record into {recording!r}: {cause}. Give -o a folder that you can write to.",
        CANNOT_RECORD,
    )


def create_run(
    recording: str, job_id: str | None, part: str | None = None, ends_together: bool = False
) -> str:
    """Create or find the folder of this job's run, and return its absolute path.

    Wrappers with one `job_id` share a run, each as its own `part`. With `ends_together` no part can
    start after the others have ended, so a finished run is never joined. Raises MemwhyError.
    """
    try:
        make_folder(recording)
        if job_id is None or part is None:
            return _create_run(os.path.abspath(recording), job_id)
        late_start_s = 0 if ends_together else LATE_START_S
        return _join_run(os.path.abspath(recording), job_id, part, late_start_s)
    except OSError as error:
        raise _cannot_record(recording, error) from None


def cut_short_before(run: str) -> str | None:
    """Return the previous run's path if one of its recorders never finished, or else None."""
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
    """Return the prefix of the folder names of this host's recorders."""
    return f"{_file_name(os.uname().nodename)}."


def create_recorder_in(run: str) -> str:
    """Create a folder in the run that no other recorder has, with an empty log in it."""
    try:
        folder = _create_numbered_folder(run, recorder_prefix(), os.getpid())
        for name in (LOG, MARKS):
            claim(folder, name)
    except OSError as error:
        raise _cannot_record(os.path.dirname(run), error) from None
    return folder


def create_recorder_folder(recording: str, job_id: str | None) -> str:
    return create_recorder_in(create_run(recording, job_id))


def note_refusal(recording: str | None) -> None:
    """Add a run marked as not started, so that the previous run is not mistaken for this one."""
    try:
        if recording and any(re.match("(run|job)-", name) for name in os.listdir(recording)):
            claim(_create_run(recording, None), NOT_STARTED)
    except OSError:
        pass


def note_failed_start(folder: str, is_new_recording: bool) -> None:
    """Remove the recorder's folder of a job that could not be started.

    A recording that was made for this job is removed too. In an older one the run stays, marked as
    not started, so that the previous run is not mistaken for it.
    """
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
