"""One look at what processes really cost, and how many more would fit."""

import argparse
import gc
import sys

from memwhy.cli import report
from memwhy.cli.arguments import pid, require_linux
from memwhy.cli.output import print_json
from memwhy.errors import MemwhyError

EXAMPLE = "examples:\n  memwhy ps --name marian-server\n  memwhy ps --holders 4121"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pids", nargs="*", metavar="PID", type=pid, help="the processes (default: all your own)")
    add("--name", metavar="PATTERN", help="a regular expression over the command line")
    add("--holders", action="store_true", help="list what keeps the most memory in each process")
    add("--json", action="store_true", help="print the report as JSON")


def _show_holders(arguments: argparse.Namespace) -> None:
    from memwhy.holders.contents import contents_of
    from memwhy.holders.sources.memory import Unreadable
    from memwhy.model.contents import Contents
    from memwhy.record.processes.selection import Selection

    processes = []
    for each in Selection(arguments.pids, arguments.name, None, with_children=False).members:
        try:
            processes.append(contents_of(each))
        except Unreadable as error:
            from memwhy.diagnose.findings.holders.blind import CAUSES

            why, remedy = CAUSES.get(error.cause, ("it has ended", "Give a pid that is running."))
            raise MemwhyError(f"cannot read the heap of pid {each}: {why}. {remedy}") from None
    if arguments.json:
        print_json(Contents(processes=tuple(processes)))
        return
    from memwhy.render.description.contents import contents_section
    from memwhy.render.terminal import print_sections

    print_sections(map(contents_section, processes), sys.stdout)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.pids and arguments.name is not None:
        arguments.parser.error("give pids or --name, not both")
    if arguments.holders and not arguments.pids and arguments.name is None:
        arguments.parser.error("--holders reads a whole heap, so say whose: give a pid or --name")
    require_linux()
    if arguments.holders:
        _show_holders(arguments)
        return 0
    gc.disable()
    from tempfile import TemporaryDirectory

    from memwhy.record.service import one_look

    with TemporaryDirectory(prefix="memwhy-ps-") as folder:
        recording = one_look.record(arguments.pids, arguments.name, folder, report.load_code)
        report.show([recording], arguments.json)
    return 0
