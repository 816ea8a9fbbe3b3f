"""Opens the sources named on the command line, recordings or pasted text, as a `Recording`."""

import os
import sys
import time
from collections.abc import Iterator, Sequence

from memwhy.errors import MemwhyError
from memwhy.model.pasted import NO_HINTS, Hints
from memwhy.model.recording import Recording
from memwhy.store import layout
from memwhy.store.reader import read_recording

STDIN = "-"
# `follow` waits this long between reads, or the time that the last view took divided by this
# ratio if that is longer, so that following a large job stays cheap.
POLL_INTERVAL_S, WORK_TO_WAIT_RATIO = 1.0, 0.25
# How long a recorder may take to write its first record, or its next one.
FIRST_RECORD_WAIT_S = 10


def _read_text(source: str, max_bytes: int) -> bytes:
    """Read a file or stdin, up to one byte past `max_bytes` so that an excess can be seen."""
    try:
        with open(
            sys.stdin.fileno() if source == STDIN else source, "rb", closefd=source != STDIN
        ) as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise MemwhyError(
            f"cannot read {source!r}: {error.strerror}. Check its permissions."
        ) from None
    if data.startswith(layout.SIGNATURE):
        raise MemwhyError(f"{source!r} is one file of a recording. Give the folder that holds it.")
    return data


def is_text(source: str) -> bool:
    return source == STDIN or (os.path.exists(source) and not os.path.isdir(source))


def load(sources: Sequence[str], hints: Hints = NO_HINTS) -> Recording:
    """Read recordings as the hosts of one job, or parse pasted texts. Raises MemwhyError."""
    texts = list(filter(is_text, sources))
    if not texts:
        return read_recording(sources)
    if len(texts) < len(sources):
        # Raises a more exact error if one of these is no recording at all.
        read_recording([source for source in sources if source not in texts])
        raise MemwhyError("a recording and pasted text cannot be merged. Use `memwhy compare`.")
    from memwhy.comparison.threads import relate
    from memwhy.pasted import MAX_BYTES, read_pasted

    names = {source: "the input" if source == STDIN else repr(source) for source in sources}
    data = {name: _read_text(source, MAX_BYTES) for source, name in names.items()}
    return relate(read_pasted(data, hints))


def _wait_for_recording(sources: Sequence[str]) -> Recording:
    """Read a recording, retrying for a while since its job may only just have started."""
    deadline = time.monotonic() + FIRST_RECORD_WAIT_S
    while True:
        try:
            return read_recording(sources, detail_bytes=0)
        except MemwhyError:
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_INTERVAL_S / 4)


def follow(sources: Sequence[str]) -> Iterator[Recording]:
    """Yield the recording each time it has grown, until it ends or its recorders are gone."""
    if any(map(is_text, sources)):
        raise MemwhyError("--live follows a recording's folder, and not pasted text.")
    recording = _wait_for_recording(sources)
    runs = [recording.path] if len(sources) == 1 else sources
    shown_duration_s, last_change_s = -1.0, time.monotonic()
    while any("unfinished" in host.gaps for host in recording.hosts):
        started = time.monotonic()
        if recording.duration_s != shown_duration_s:
            shown_duration_s, last_change_s = recording.duration_s, started
            yield recording
        elif started - last_change_s > FIRST_RECORD_WAIT_S and not any(
            h.is_live for h in recording.hosts
        ):
            return
        time.sleep(max(POLL_INTERVAL_S, (time.monotonic() - started) / WORK_TO_WAIT_RATIO))
        try:
            recording = read_recording(runs, detail_bytes=0)
        except MemwhyError:
            if len(sources) > 1 or os.path.exists(runs[0]):
                raise
            return  # the job has ended, and its staged recording was moved
