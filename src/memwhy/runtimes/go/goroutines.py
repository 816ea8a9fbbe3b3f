"""Groups goroutines by the `go` statement that made them, with where they wait and how to end
them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Frame, Site
from memwhy.runtimes.curves import calls
from memwhy.runtimes.interface import TaskGroup

KIND = "goroutine"
_WAITS = {
    "runtime.chansend": "wait to send on a channel",
    "runtime.chanrecv": "wait to receive from a channel",
    "runtime.selectgo": "wait in a `select`",
    "runtime.block": "wait in an empty `select`",
}
_END_THEM = (
    "Give each goroutine a way to end: close its channel, buffer the result that nobody waits for, "
    "or have it return on `ctx.Done()`."
)
# The keys match library functions that start goroutines for their caller, and the values say how to
# end those.
_CURES = {
    r"^http\.\(\*(Transport|http2Transport)\)\.(dialConn|newClientConn)": (
        "Each is part of an open HTTP connection. Close every response's `Body`, and share one "
        "`http.Transport`: a new one for each request keeps its own idle connection."
    ),
    r"^http\.\(\*Server\)\.Serve": (
        "Each serves a connection that its client leaves open, or a handler that never returns. "
        "Set the server's `IdleTimeout` and `ReadTimeout`."
    ),
    r"^sql\.OpenDB": "Call `sql.Open` once and share its pool, or `Close` each one.",
    r"^sql\.\(\*(Rows|DB)\)\.(initContextClose|beginDC)": (
        "`Close` each `sql.Rows`, and `Commit` or `Rollback` each transaction."
    ),
    r"^context\.": "Call the `cancel` function of each context that you make.",
    r"^grpc(sync)?\.": "Share one gRPC connection, or `Close` each one, and cancel each stream.",
}


def _place(frame: Frame) -> str:
    package = f" of {frame.package}" if frame.package else ""
    return f"{posixpath.basename(frame.file or '')}:{frame.line} in `{frame.function}`{package}"


def _state(site: Site) -> str:
    """Describe where they wait, such as "wait in `time.Sleep` at poll.go:12 in `main.poll`"."""
    stack = site.stack[:-1]
    if not stack:
        return "are running, or in a system call"
    own = (n for n, frame in enumerate(stack) if frame.origin != "standard")
    place = next(own, len(stack) - 1)
    call = stack[max(0, place - 1)].function or ""
    known = (words for start, words in _WAITS.items() if call.startswith(start))
    return f"{next(known, f'wait in `{call}`')} at {_place(stack[place])}"


def tasks_of(process: Process) -> Iterator[TaskGroup]:
    """Yield the goroutines of each `go` statement, with their count and stack size over time."""
    profile, by_statement = process.profile, defaultdict(list)
    for column in profile.columns(KIND):
        if stack := profile.sites[column].stack:
            by_statement[stack[-1]].append(column)
    for statement, columns in by_statement.items():
        commonest = profile.sites[max(columns, key=lambda column: profile.low[-1, column])]
        made = Site(KIND, (statement,))
        cures = (cure for pattern, cure in _CURES.items() if calls(made, re.compile(pattern)))
        stacks_bytes = profile.reserved[:, columns].sum(axis=1, dtype=float)
        yield TaskGroup(
            noun="goroutines",
            count=profile.series(columns),
            size=Series.of_points(profile.start_s, stacks_bytes),
            site=made,
            words=f"were started at {_place(statement)}, and {_state(commonest)}",
            cure=next(cures, _END_THEM),
        )
