"""The command line. Each command is a module with `add_arguments`, `execute` and `EXAMPLE`.

A command module's docstring is its help text. Every import here delays the job of `memwhy run`. So
argparse is used, only the command that was named is loaded, and that imports its work late.
"""

import argparse
import gc
import io
import os
import sys
from importlib import import_module

from memwhy import __version__
from memwhy.cli import completion
from memwhy.cli.arguments import Parser
from memwhy.errors import MemwhyError

COMMANDS = (
    "run",
    "watch",
    "ps",
    "report",
    "compare",
    "try",
    "bisect",
    "check",
    "forecast",
    "export",
)
INTERRUPTED = 130  # the status that a shell gives for SIGINT


def build_parser(names: tuple[str, ...] = COMMANDS) -> argparse.ArgumentParser:
    """Return a parser for these commands, whose modules are imported for it."""
    parser = Parser(
        prog="memwhy",
        description="Find out why a job's memory grows.",
        epilog="example:\n  memwhy run -- mpiexec -n 4 python job.py",
    )
    parser.add_argument("--version", action="version", version=f"memwhy {__version__}")
    parser.add_argument(
        "--completion",
        action=completion.PrintCompletion,
        choices=completion.SHELLS,
        help="print a completion script for this shell",
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True, prog="memwhy")
    for name in names:
        command = import_module(f"{__name__}.{name}")
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, epilog=command.EXAMPLE
        )
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute, parser=subparser)
    return parser


def _take_over_from_launcher() -> None:
    """Finish the work of launcher/memwhy.c, if that started this Python.

    The launcher hides the job's LD_PRELOAD, so that it is not loaded into memwhy. The job must get
    it back.
    """
    if "memwhy_launcher" not in sys._xoptions:
        return
    if "MEMWHY_LDP" in os.environ:
        os.environ["LD_PRELOAD"] = os.environ.pop("MEMWHY_LDP")
    try:
        with open("/proc/self/comm", "w") as name:
            name.write("memwhy")  # or `killall python3` would reach it
    except OSError:
        pass


def _use_terminal_encoding() -> None:
    """Apply PYTHONIOENCODING to stdout.

    The launcher has Python ignore its variables, which are meant for the job. This one alone
    describes the terminal.
    """
    encoding = os.environ.get("PYTHONIOENCODING", "").partition(":")[0]
    try:
        if encoding and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    except LookupError:
        pass


def _parse(words: list[str]) -> argparse.Namespace:
    given = argparse.Namespace(command=[])
    # argparse cannot take options between a name and a command.
    if words[:1] in (["bisect"], ["try"]) and "--" in words:
        end = words.index("--")
        words, given.command = words[:end], words[end + 1 :]
    names = (words[0],) if words and words[0] in COMMANDS else COMMANDS
    arguments, unknown = build_parser(names).parse_known_args(words, given)
    if unknown and words[0] in ("bisect", "try") and not unknown[0].startswith("-"):
        arguments.parser.error(f"put `--` before the command {unknown[0]!r}")
    if unknown:
        arguments.parser.error(f"unknown option {unknown[0]}")
    return arguments


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    _take_over_from_launcher()
    _use_terminal_encoding()
    try:
        arguments = _parse(sys.argv[1:])
        status = arguments.execute(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except MemwhyError as error:
        print(f"memwhy: {error}", file=sys.stderr)
        status = error.status
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        os._exit(0)
    if sys.flags.inspect:  # PYTHONINSPECT is the job's, and would give a prompt for an exit
        os._exit(status)
    gc.freeze()  # a last collection would only delay the exit
    sys.exit(status)
