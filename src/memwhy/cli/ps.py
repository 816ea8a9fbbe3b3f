"""One look at what processes really cost, and how many more would fit."""

import argparse
import gc

from memwhy.cli import report
from memwhy.cli.arguments import pid, require_linux

EXAMPLE = "example:\n  memwhy ps --name marian-server"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pids", nargs="*", metavar="PID", type=pid, help="the processes (default: all your own)")
    add("--name", metavar="PATTERN", help="a regular expression over the command line")
    add("--json", action="store_true", help="print the report as JSON")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.pids and arguments.name is not None:
        arguments.parser.error("give pids or --name, not both")
    require_linux()
    gc.disable()
    from tempfile import TemporaryDirectory

    from memwhy.record.service import one_look

    with TemporaryDirectory(prefix="memwhy-ps-") as folder:
        recording = one_look.record(arguments.pids, arguments.name, folder, report.load_code)
        report.show([recording], arguments.json)
    return 0
