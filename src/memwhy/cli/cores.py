"""`report` and `compare`, when they are given core files."""

import argparse
import os
import sys
from collections.abc import Sequence

from memwhy.cli import output
from memwhy.errors import MemwhyError

# The flags that make no sense for a core file.
_FOR_RECORDINGS = ("html", "live", "explain", "since", "until")


def add_root(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root", metavar="DIR", help="for a core file: where the process's own files are"
    )


def are_cores(sources: Sequence[str], arguments: argparse.Namespace) -> bool:
    """Whether the sources are core files.

    Refuses a mix of core files and other sources, and flags that do not suit the sources.
    """
    found = [each for each in sources if os.path.isfile(each)]
    if found:
        from memwhy.holders.sources.compression import is_core

        found = [*filter(is_core, found)]
    if arguments.root is not None and not found:
        arguments.parser.error("--root is for a core file")
    if found and len(found) < len(sources):
        raise MemwhyError(f"{found[0]!r} is a core file, which goes only with other core files.")
    for flag in _FOR_RECORDINGS if found else ():
        if getattr(arguments, flag, None) not in (None, False):
            arguments.parser.error(f"--{flag} is for a recording, and a core file is one moment")
    if arguments.root is not None and not os.path.isdir(arguments.root):
        raise MemwhyError(
            f"{arguments.root!r} is no folder. Give the one that was the process's /."
        )
    return bool(found)


def show(sources: Sequence[str], arguments: argparse.Namespace, as_change: bool = False) -> int:
    """Print what holds memory in each core file or, with `as_change`, how two of them differ."""
    from memwhy.holders.cores import change_between, contents_of_core
    from memwhy.model.contents import Contents
    from memwhy.render.contents import section_of
    from memwhy.render.terminal import busy, print_sections

    root = arguments.root or ""
    with busy("Reading"):
        if as_change:
            contents = Contents(processes=(change_between(sources[0], sources[1], root),))
        else:
            contents = Contents(processes=tuple(contents_of_core(x, root) for x in sources))
    if arguments.json:
        output.print_json(contents)
    else:
        print_sections(map(section_of, contents.processes), sys.stdout)
    return 0
