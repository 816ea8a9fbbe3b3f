"""Record processes that already run, and their children, then print the report."""

import argparse
import os
import sys

from memwhy.cli import alerting, report
from memwhy.cli.arguments import add_allow, add_max_size, duration, pid, require_linux, size
from memwhy.errors import MemwhyError

EXAMPLE = "example:\n  memwhy watch --for 10m --name 'gunicorn.*shop'"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="where to record (default: memwhy-watch-TIMESTAMP)")
    add("--for", dest="for_s", metavar="TIME", type=duration, help="stop watching after this long")
    add("--limit", metavar="SIZE", type=size, help="a memory limit that memwhy cannot see")
    add_allow(parser)
    add("pids", nargs="*", metavar="PID", type=pid, help="the processes to watch")
    add("--name", metavar="PATTERN", help="a regular expression over the command line")
    add("--cgroup", metavar="PATH", help="a cgroup, with all below it")
    add("--no-holders", action="store_true", help="do not read their memory to find what keeps it")
    add_max_size(parser)
    add(
        "--jfr",
        dest="profilers",
        action="append_const",
        const="jfr",
        help="attach to JVMs to name a leak's line and field; this pauses them now and then",
    )
    alerting.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if bool(arguments.pids) + (arguments.name is not None) + (arguments.cgroup is not None) != 1:
        arguments.parser.error("say what to watch: pids, --name or --cgroup, and only one of them")
    require_linux()
    from memwhy.record.processes.selection import Selection
    from memwhy.record.service import attached
    from memwhy.store import layout
    from memwhy.units import count_of

    try:
        selection = Selection(arguments.pids, arguments.name, arguments.cgroup, with_children=True)
        if alerts := alerting.alerts_for(arguments):
            alerts.prepare()
    except MemwhyError:
        layout.note_refusal(arguments.output)
        raise
    recording = layout.default_name(["watch"]) if arguments.output is None else arguments.output
    folder = layout.create_recorder_folder(recording, None)
    if alerts:
        selection.ignore(alerts.start(folder, next(iter(selection.members))))
    count = count_of(len(selection.members), "process")
    print(f"memwhy: watching {count}. Ctrl-C gives the report.", file=sys.stderr)
    attached.watch(
        selection,
        folder,
        arguments.for_s,
        arguments.limit,
        not arguments.no_holders,
        arguments.max_size,
        dict(arguments.allow),
        alerts.wake if alerts else None,
        arguments.profilers or (),
    )
    report.show([os.path.join(recording, os.path.basename(os.path.dirname(folder)))], as_json=False)
    if alerts:
        alerts.finish()
    return 0
