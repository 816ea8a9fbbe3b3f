"""Show what changed in memory, and in packages, libraries and settings."""

import argparse
import sys

from memwhy.cli import cores, hints, output, period

EXAMPLE = "example:\n  memwhy compare recording-1.7 recording-1.9"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", help="a recording, a core file, or pasted text (- for stdin)"
    )
    parser.add_argument("after", metavar="AFTER", help="the same, after the change")
    output.add_formats(parser)
    cores.add_root(parser)
    period.add_arguments(parser)
    hints.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.before == arguments.after == "-":
        arguments.parser.error("only one side can come from stdin")
    sources = arguments.before, arguments.after
    if cores.are_cores(sources, arguments):
        return cores.show(sources, arguments, as_change=True)
    output.prepare_numpy()
    from memwhy.comparison.side import Side
    from memwhy.comparison.verdict import compare
    from memwhy.render.comparison import comparison_sections
    from memwhy.render.terminal import busy, print_sections
    from memwhy.sources import load

    with busy("Comparing"):
        before, after = (
            Side(period.apply(load([source], hints.given(arguments)), arguments))
            for source in sources
        )
        comparison = compare(before, after)
        if arguments.html is not None:
            from memwhy.render.page.comparison import comparison_page

            page = comparison_page(comparison, before, after, arguments.no_mask)
            output.write_file(arguments.html, page, [arguments.before, arguments.after])
    if arguments.json:
        output.print_json(comparison)
    elif arguments.html != output.STDOUT:
        print_sections(comparison_sections(comparison, after.recording.command), sys.stdout)
    return 0
