"""One look at what processes really cost, and how many more would fit."""

from __future__ import annotations

import argparse
import gc
import sys

from memwhy.cli import report
from memwhy.cli.arguments import duration, pid, require_linux
from memwhy.cli.output import print_json
from memwhy.errors import MemwhyError

TYPE_CHECKING = False  # the help is printed without these
if TYPE_CHECKING:
    from memwhy.model.contents import Contents, ProcessContents, ProcessGains

EXAMPLE = (
    "examples:\n  memwhy ps --name marian-server\n  memwhy ps --holders 4121\n"
    "  memwhy ps --holders --for 30s 4121"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pids", nargs="*", metavar="PID", type=pid, help="the processes (default: all your own)")
    add("--name", metavar="PATTERN", help="a regular expression over the command line")
    add("--holders", action="store_true", help="list what keeps the most memory in each process")
    add("--for", dest="for_s", metavar="TIME", type=duration, help="with --holders: what grows")
    add("--json", action="store_true", help="print the report as JSON")


def _read_heaps(pids: list[int], for_s: float | None) -> Contents:
    """Return the largest holders in each process, or with `for_s` those that grow in that time."""
    from memwhy.holders.contents import contents_of
    from memwhy.holders.gains import gains_of
    from memwhy.holders.sources.memory import Unreadable
    from memwhy.model.contents import Contents

    found: list[ProcessContents | ProcessGains] = []
    try:
        if for_s:
            found += gains_of(pids, for_s)
        else:
            for each in pids:
                if found:
                    gc.collect()  # the last walk's caches are in cycles
                found.append(contents_of(each))
    except Unreadable as error:
        from memwhy.diagnose.findings.holders.blind import CAUSES

        why, remedy = CAUSES.get(error.cause, ("it has ended", "Give a pid that is running."))
        unread = error.pid or pids[len(found)]
        raise MemwhyError(f"cannot read the heap of pid {unread}: {why}. {remedy}") from None
    return Contents(processes=tuple(found))


def _show_holders(arguments: argparse.Namespace) -> None:
    """Carry out `memwhy ps --holders`."""
    from memwhy.record.processes.process_filter import ProcessFilter

    wanted = ProcessFilter(arguments.pids, arguments.name)
    if not (pids := list(wanted.running())):
        raise MemwhyError(wanted.why_none())
    contents = _read_heaps(pids, arguments.for_s)
    if arguments.json:
        print_json(contents)
        return
    from memwhy.render.contents import section_of
    from memwhy.render.terminal import print_sections

    print_sections(map(section_of, contents.processes), sys.stdout)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.pids and arguments.name is not None:
        arguments.parser.error("give pids or --name, not both")
    if arguments.holders and not arguments.pids and arguments.name is None:
        arguments.parser.error("--holders reads a whole heap, so say whose: give a pid or --name")
    if arguments.for_s and not arguments.holders:
        arguments.parser.error("--for needs --holders. To record for a time, use `memwhy watch`")
    require_linux()
    if not arguments.for_s:
        gc.disable()  # the process is about to end, so it would only cost time
    if arguments.holders:
        _show_holders(arguments)
        return 0
    from tempfile import TemporaryDirectory

    from memwhy.record.service import ps_recording

    with TemporaryDirectory(prefix="memwhy-ps-") as folder:
        recording = ps_recording.record(arguments.pids, arguments.name, folder, report.load_code)
        report.show([recording], arguments.json)
    return 0
