"""Diagnose a recording, finished or not, or pasted text."""

import argparse
import gc
import sys

from memwhy.cli import cores, hints, output, period, snapshots
from memwhy.cli.arguments import add_allow

EXAMPLE = "example:\n  memwhy report recording --html report.html\n  ps aux | memwhy report -"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a recording, one run in it, a core file, or pasted text (- for stdin)",
    )
    output.add_formats(parser)
    parser.add_argument("--live", action="store_true", help="follow a recording until it ends")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show every finding, and the allocators' calls"
    )
    parser.add_argument(
        "--explain", action="store_true", help="list each account, and the rule that decided it"
    )
    add_allow(parser)
    cores.add_root(parser)
    period.add_arguments(parser)
    hints.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if cores.are_cores(arguments.sources, arguments):
        return cores.show(arguments.sources, arguments)
    if any(map(snapshots.is_snapshot, arguments.sources)):
        return snapshots.show(arguments)
    if arguments.live:
        _follow(arguments.sources, dict(arguments.allow), to_stdout=not arguments.json)
    gc.disable()  # it would walk every row many times over, and the process is about to end
    output.prepare_numpy()
    from memwhy.diagnose import diagnose_job
    from memwhy.diagnose.accounting.job import Job
    from memwhy.render.description import describe
    from memwhy.render.terminal import busy, print_sections
    from memwhy.sources import load

    with busy("Reading"):
        recording = period.apply(load(arguments.sources, hints.given(arguments)), arguments)
        job = Job(recording.allowing(dict(arguments.allow)))
        report = diagnose_job(job, arguments.explain)
        if arguments.html is not None:
            from memwhy.render.page.report import report_page

            page = report_page(job, report, arguments.verbose, arguments.no_mask)
            output.write_file(arguments.html, page, arguments.sources)
    if arguments.json:
        output.print_json(report)
    elif arguments.html != output.STDOUT:
        print_sections(describe(report, job.recording, arguments.verbose).sections(), sys.stdout)
    return 0


def _follow(sources: list[str], allowed: dict[str, int], to_stdout: bool) -> None:
    """Show the verdict live, on stdout or else stderr, until the recording ends."""
    output.prepare_numpy()
    from memwhy.diagnose import diagnose
    from memwhy.render.live import LiveView
    from memwhy.sources import follow

    try:
        with LiveView(sys.stdout if to_stdout else sys.stderr) as view:
            for recording in follow(sources):
                view.show(diagnose(recording.allowing(allowed)), recording)
    except KeyboardInterrupt:
        pass  # the report so far follows


def load_code() -> None:
    """Import the modules that `show` needs, for a caller that would otherwise be waiting."""
    output.prepare_numpy()
    for name in ("diagnose", "render.description", "render.terminal", "sources"):
        __import__(f"memwhy.{name}")


def show(sources: list[str], as_json: bool) -> None:
    """Print the report, as `memwhy report` does with no other option."""
    add_arguments(parser := argparse.ArgumentParser())
    flags = ["--json"] if as_json else []
    execute(parser.parse_args([*flags, "--", *sources]))
