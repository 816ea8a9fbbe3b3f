"""Opens what the user pointed at: recordings, or pasted text."""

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
LOOK_S, LOOKING_SHARE = 1.0, 0.25
FIRST_RECORD_WAIT_S = 10


def _text(source: str, most_bytes: int) -> bytes:
    try:
        with open(
            sys.stdin.fileno() if source == STDIN else source, "rb", closefd=source != STDIN
        ) as file:
            data = file.read(most_bytes + 1)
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
    texts = list(filter(is_text, sources))
    if not texts:
        return read_recording(sources)
    if len(texts) < len(sources):
        read_recording([source for source in sources if source not in texts])
        raise MemwhyError("a recording and pasted text cannot be merged. Use `memwhy compare`.")
    from memwhy.comparison.threads import relate
    from memwhy.pasted import MAX_BYTES, read_pasted

    names = {source: "the input" if source == STDIN else repr(source) for source in sources}
    data = {name: _text(source, MAX_BYTES) for source, name in names.items()}
    return relate(read_pasted(data, hints))


def _first_look(sources: Sequence[str]) -> Recording:
    """The job may have been started only a moment ago."""
    deadline = time.monotonic() + FIRST_RECORD_WAIT_S
    while True:
        try:
            return read_recording(sources, detail_bytes=0)
        except MemwhyError:
            if time.monotonic() > deadline:
                raise
        time.sleep(LOOK_S / 4)


def follow(sources: Sequence[str]) -> Iterator[Recording]:
    """The recording as it grows, until it has ended or its recorders are no longer at work."""
    if any(map(is_text, sources)):
        raise MemwhyError("--live follows a recording's folder, and not pasted text.")
    recording = _first_look(sources)
    runs = [recording.path] if len(sources) == 1 else sources
    seen_s, news = -1.0, time.monotonic()
    while any("unfinished" in host.gaps for host in recording.hosts):
        started = time.monotonic()
        if recording.duration_s != seen_s:
            seen_s, news = recording.duration_s, started
            yield recording
        elif started - news > FIRST_RECORD_WAIT_S and not any(h.is_live for h in recording.hosts):
            return
        time.sleep(max(LOOK_S, (time.monotonic() - started) / LOOKING_SHARE))
        try:
            recording = read_recording(runs, detail_bytes=0)
        except MemwhyError:
            if len(sources) > 1 or os.path.exists(runs[0]):
                raise
            return  # it was staged, and its job has ended
