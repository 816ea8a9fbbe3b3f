"""Diagnose a recording, finished or not, or pasted text."""

import argparse
import gc
import sys

from memwhy.cli import output

EXAMPLE = "example:\n  memwhy report recording --html report.html\n  ps aux | memwhy report -"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a recording, one run in it, or pasted text (- for stdin); several are merged",
    )
    output.add_formats(parser)
    parser.add_argument("--live", action="store_true", help="follow a recording until it ends")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.live:
        _follow(arguments.sources, shows=not arguments.json)
    show(arguments.sources, arguments.json, arguments.html)
    return 0


def _follow(sources: list[str], shows: bool) -> None:
    output.prepare_numpy()
    from memwhy.diagnose import diagnose
    from memwhy.render.live import LiveView
    from memwhy.sources import follow

    try:
        with LiveView(sys.stdout if shows else sys.stderr) as view:
            for recording in follow(sources):
                view.show(diagnose(recording), recording)
    except KeyboardInterrupt:
        pass  # the report so far follows


def load_code() -> None:
    """What `show` needs, for a caller that has time to spare."""
    output.prepare_numpy()
    for name in ("compare.side", "render.terminal", "sources"):
        __import__(f"memwhy.{name}")


def show(sources: list[str], as_json: bool, page: str | None = None) -> None:
    gc.disable()  # it would walk every row many times over, and the process is about to end
    output.prepare_numpy()
    from memwhy.comparison.side import Side
    from memwhy.render.blocks import busy
    from memwhy.render.terminal import print_report
    from memwhy.sources import load

    with busy("Reading"):
        side = Side(load(sources))
        if page is not None:
            from memwhy.render.page import report_page

            output.write_file(page, report_page(side), sources)
    if as_json:
        output.print_json(side.report)
    elif page != output.STDOUT:
        print_report(side.report, side.recording, sys.stdout)
