"""The slow `--jfr` commands. Each public function is an errand that a helper process runs."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from memwhy.probes import proc
from memwhy.probes.runtimes.jvm import counters, jars, samples
from memwhy.probes.runtimes.jvm.attach import AttachClient, Refused

NAME = "memwhy"
SETTINGS = os.path.join(os.path.dirname(__file__), "memwhy.jfc")
MAX_CLASSES = 200
_ROW = re.compile(r"^ *\d+: +(\d+) +(\d+) +(\S+)", re.M)


@dataclass(frozen=True)
class JvmContext:
    """What a helper process needs to know of the JVM to inspect it."""

    jvm: AttachClient
    counter_file: str | None
    jars: frozenset[str]
    started: str  # its main class or jar


@dataclass
class InspectionResult:
    """The result of one errand. `refusal` is the reason, if the JVM could not be asked."""

    refusal: str | None = None
    pauses_s: list[float] = field(default_factory=list)
    live_bytes: int | None = None
    classes: dict[str, tuple[int, int]] = field(default_factory=dict)  # objects and bytes
    found: samples.Samples | None = None
    has_paths: bool = False
    libraries: dict[str, tuple[str, str]] = field(
        default_factory=dict
    )  # name and version, by class


@contextmanager
def _catch_refusal(result: InspectionResult) -> Iterator[None]:
    """Turn a failure to attach into the result's `refusal`."""
    try:
        yield
    except Refused as refusal:
        result.refusal = str(refusal)
    except OSError as error:
        result.refusal = f"its attach socket or its /tmp could not be used ({error.strerror})"


@contextmanager
def _private_folder(jvm: AttachClient) -> Iterator[str]:
    """Make a temporary folder that only the JVM's user can read, since Flight Recorder's files may
    quote the job's data. Yield its path as the JVM sees it."""
    folder = tempfile.mkdtemp(prefix="memwhy-jfr-", dir=f"{jvm.root}/tmp")
    # The path through /proc vanishes if the JVM is killed meanwhile, so a descriptor is kept.
    parent = os.open(f"{jvm.root}/tmp", os.O_RDONLY)
    try:
        owner = os.stat(f"/proc/{jvm.pid}")
        os.chown(folder, owner.st_uid, -1, follow_symlinks=False)
        yield folder.removeprefix(jvm.root)
    finally:
        shutil.rmtree(os.path.basename(folder), ignore_errors=True, dir_fd=parent)
        os.close(parent)


def _safepoint_time_s(context: JvmContext) -> float:
    """Return the JVM's total time at safepoints, or the monotonic clock if it has no counters."""
    found = counters.counters_in(proc.read(context.counter_file or "") or b"")
    ticks_per_s = found.total("os.hrt.frequency")
    return found.total("rt.safepointTime") / ticks_per_s if ticks_per_s else time.monotonic()


def _run_and_time_pause(context: JvmContext, result: InspectionResult, command: str) -> str:
    """Run a command that pauses the JVM, record the pause, and return the command's output."""
    before_s, began_s = _safepoint_time_s(context), time.monotonic()
    text = context.jvm.run(command)
    took_s = time.monotonic() - began_s
    paused_s = _safepoint_time_s(context) - before_s
    result.pauses_s.append(paused_s if 0 < paused_s < took_s else took_s)
    return text


def _count_live(context: JvmContext, result: InspectionResult) -> None:
    rows = _ROW.findall(_run_and_time_pause(context, result, "GC.class_histogram"))
    # A collector may fill the gaps between live objects with objects of its own.
    rows = [row for row in rows if "jdk.internal.vm.Filler" not in row[2]]
    result.live_bytes = sum(int(size) for _, size, _ in rows) or None
    result.classes = {
        samples.class_name(name): (int(count), int(size))
        for count, size, name in rows[:MAX_CLASSES]
    }


def _read_file(context: JvmContext, result: InspectionResult, path: str) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        result.found = found = samples.read(file.read())
    if found:
        stacks = [*found.native_stacks, *(each["stack"] for each in found.old_objects)]
        classes = {call[0] for stack in stacks for call in stack}
        owners = jars.libraries_of(classes, context.jars, context.started)
        result.libraries = {name: (each.name, each.version) for name, each in owners.items()}


def _dump(context: JvmContext, result: InspectionResult) -> None:
    with _private_folder(context.jvm) as folder:
        command = f"JFR.dump name={NAME} filename={folder}/dump.jfr path-to-gc-roots="
        if result.has_paths:
            _run_and_time_pause(context, result, f"{command}true")
        else:
            context.jvm.run(f"{command}false")
        with suppress(FileNotFoundError):
            _read_file(context, result, f"{context.jvm.root}{folder}/dump.jfr")


def inspect(
    context: JvmContext, counts_live: bool, paths_from_bytes: float, wants_stacks: bool
) -> InspectionResult:
    """Count the live objects if `counts_live`. Search for their paths to GC roots if they take at
    least `paths_from_bytes`, and dump the samples in that case or if `wants_stacks`."""
    with _catch_refusal(result := InspectionResult()):
        if counts_live:
            _count_live(context, result)
        result.has_paths = (result.live_bytes or 0) >= paths_from_bytes
        if result.has_paths or wants_stacks:
            _dump(context, result)
    return result


def read_last_files(context: JvmContext, paths: list[str]) -> InspectionResult:
    """Read and delete the files that a JVM wrote as it exited."""
    result = InspectionResult(has_paths=True)
    for path in paths:
        with suppress(OSError):
            _read_file(context, result, path)
            os.unlink(path)
    return result


def _is_recording(run: Callable[[str], str]) -> bool:
    return f"name={NAME} " in run("JFR.check")


def start(context: JvmContext) -> InspectionResult:
    """Start recording in a running JVM, unless a killed `watch` left its recording going."""
    jvm = context.jvm
    with _catch_refusal(result := InspectionResult()):
        jvm.start_listener()
        if not _is_recording(jvm.run):
            with _private_folder(jvm) as folder:
                with open(f"{jvm.root}{folder}/memwhy.jfc", "xb") as copy:
                    os.fchmod(copy.fileno(), 0o644)
                    copy.write(Path(SETTINGS).read_bytes())
                jvm.run(f"JFR.start name={NAME} settings={folder}/memwhy.jfc disk=false")
            if not _is_recording(jvm.run):
                raise Refused("it has no Flight Recorder")
    return result


def stop(context: JvmContext) -> None:
    with _catch_refusal(InspectionResult()):
        context.jvm.run(f"JFR.stop name={NAME}")
