"""The parser class, the types of option values, and the checks that several commands share."""

from __future__ import annotations

import argparse
import sys

from memwhy import units
from memwhy.errors import BAD_USE, CANNOT_RECORD, MemwhyError

TYPE_CHECKING = False  # importing typing would delay the job
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

LEAST_RECORDING_BYTES = 64 << 10


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Formats help at a fixed width, and keeps the line breaks of examples."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=80)  # finding the real width would import shutil


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line that points to `--help`."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(formatter_class=_Formatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USE, f"memwhy: {message}. See `{self.prog} --help`.\n")


def _explained(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Wrap a parser of values so that argparse shows its ValueError's own message."""

    def convert(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    return convert


def pid(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a pid. To go by a name, use --name")
    return int(text)


def interrupt_on_termination() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that trials are cleaned up after."""
    import signal

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def require_linux() -> None:
    if sys.platform != "linux":
        raise MemwhyError("recording needs Linux. `memwhy report` works here.", CANNOT_RECORD)


size = _explained(units.parse_size)
duration = _explained(units.parse_time)
delay = _explained(lambda text: units.parse_time(text, may_be_zero=True))
rate = _explained(units.parse_rate)


def allowance(text: str) -> tuple[str, int]:
    """Parse the NAME=SIZE of `--allow`, into a name and bytes."""
    name, _, given = text.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE. Write it like shop.CACHE=2G")
    return name.strip(), int(size(given))


def add_allow(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        metavar="NAME=SIZE",
        type=allowance,
        action="append",
        default=[],
        help="a holder or a role that may grow to this size; may be repeated",
    )


def _recording_size(text: str) -> float:
    """Parse the SIZE of `--max-size`, into bytes."""
    if (size_bytes := size(text)) < LEAST_RECORDING_BYTES:
        raise argparse.ArgumentTypeError("must be 64K or more, to hold what is never dropped")
    return size_bytes


def add_max_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        type=_recording_size,
        help="the most that the run may take on disk",
    )
