"""Run a job again with each cure that needs no change to its code, and rank them."""

import argparse
import sys

from memwhy.cli import output
from memwhy.cli.arguments import duration, interrupt_on_termination, require_linux

EXAMPLE = "example:\n  memwhy try --for 30s -- python serve.py"
NO_CURE = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--for TIME] [--json] [--unprotected] -- COMMAND"
    add = parser.add_argument
    add("--for", dest="for_s", metavar="TIME", type=duration, help="end each run after this long")
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--unprotected",
        action="store_true",
        help="where mounts are not allowed, let a release's trial change your environment",
    )


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.command:
        arguments.parser.error("no command to run. Put it after `--`")
    require_linux()
    output.prepare_numpy()
    from memwhy.bisect.remedies import try_cures
    from memwhy.render.progress import TrialProgress
    from memwhy.render.terminal import print_sections
    from memwhy.render.trying import trial_sections

    interrupt_on_termination()
    with TrialProgress() as progress:
        result = try_cures(arguments.command, arguments.for_s, progress, arguments.unprotected)
    if arguments.json:
        output.print_json(result)
    else:
        print_sections(trial_sections(result), sys.stdout)
    if result.is_interrupted:
        sys.stdout.flush()
        print("memwhy: interrupted. The same command goes on from here.", file=sys.stderr)
        raise KeyboardInterrupt
    return NO_CURE if result.best is None else 0
