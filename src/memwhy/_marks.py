"""`memwhy.mark`, which runs inside the job and appends a line to a file that the recorder polls."""

import os


def _masked(name: str) -> str:
    """Return the name with any secrets masked, or "step" if the masking code cannot be loaded."""
    try:
        from memwhy.masking.secrets import mask_text
    except Exception:  # the job has changed its user or its root, or is shutting down
        return "step"
    return mask_text(name)


def mark(name: str) -> None:
    """Mark a step, such as a round or an epoch, so that the report can give bytes per step.

    Outside `memwhy run` this does nothing. It never raises if the mark cannot be written.
    """
    path = os.environ.get("MEMWHY_MARKS")
    if not path:
        return
    # The pid lets steps be counted once when every rank marks them.
    line = f"{_masked(' '.join(str(name).split()))}\tpid={os.getpid()}\n"
    places = [(path, os.O_CREAT)]
    # The fallback is for a job that has removed the recording's folder, or changed its user.
    if tables := os.environ.get("MEMWHY_TABLES"):
        places.append((f"{tables}/marks", 0))
    for place, flag in places:
        try:
            with open(os.open(place, os.O_WRONLY | os.O_APPEND | flag, 0o600), "wb") as marks:
                marks.write(line.encode(errors="replace"))
        except OSError:
            continue
        return
