"""The flags that say how to read pasted text where it is ambiguous, such as its unit."""

from __future__ import annotations

import argparse

from memwhy import units

TYPE_CHECKING = False  # importing typing would delay the job
if TYPE_CHECKING:
    from memwhy.model.pasted import Hints


def _unit(text: str) -> int:
    """Return the number of bytes in a unit such as MiB."""
    try:
        return 1 if text.lower() == "bytes" else units.parse_size(f"1 {text}")
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a unit. Write it like bytes, KiB, MiB or GB"
        ) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("pasted text").add_argument
    add(
        "--column",
        metavar="NAME",
        action="append",
        default=[],
        help="the column, or the log's field, that holds the sizes; may be repeated",
    )
    add("--unit", type=_unit, help="the unit of the sizes, such as bytes, KiB, MiB or GB")
    add("--meaning", choices=("used", "available", "gpu"), help="what the sizes measure")
    add("--dates", choices=("day-first", "month-first"), help="how to read 01/02/2026")
    add("--decimal", choices=("point", "comma"), help="the decimal mark, which settles 1,234")


def given(arguments: argparse.Namespace) -> Hints:
    """Return the hints that the user gave."""
    from memwhy.model.pasted import Hints

    return Hints(
        tuple(arguments.column),
        arguments.unit,
        arguments.meaning,
        arguments.dates,
        arguments.decimal,
    )
