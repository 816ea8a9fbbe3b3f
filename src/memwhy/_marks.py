"""The one call that a job may make."""

import os


def _masked(name: str) -> str:
    try:
        from memwhy.masking.secrets import mask_text
    except Exception:  # the job has changed its user or its root, or is shutting down
        return "step"
    return mask_text(name)


def mark(name: str) -> None:
    """Mark a step, such as a round or an epoch, so that the report can give bytes per step.

    Outside `memwhy run` this does nothing, and it never raises for want of a place to write.
    """
    path = os.environ.get("MEMWHY_MARKS")
    if not path:
        return
    # The pid lets steps be counted once when every rank marks them.
    line = f"{_masked(' '.join(str(name).split()))}\tpid={os.getpid()}\n"
    # The job may have removed the recording's folder, or be another user by now.
    tables = os.environ.get("MEMWHY_TABLES")
    places = [(path, os.O_CREAT), *[(f"{tables}/marks", 0)] * bool(tables)]
    for place, flag in places:
        try:
            with open(os.open(place, os.O_WRONLY | os.O_APPEND | flag, 0o600), "wb") as marks:
                marks.write(line.encode(errors="replace"))
        except OSError:
            continue
        return
