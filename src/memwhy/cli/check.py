"""A gate for CI. Exits 1 on a problem, a regression or a limit passed, and 2 if unsure."""

import argparse
import sys

from memwhy.cli import hints, output, period
from memwhy.cli.arguments import add_allow, rate, size

EXAMPLE = "example:\n  memwhy check recording --max-peak 2G --baseline last-release"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a recording, or pasted text (- for stdin)")
    add("--max-peak", metavar="SIZE", type=size, help="fail if the job's peak is above this")
    add("--max-growth", metavar="RATE", type=rate, help="fail on growth above this, such as 10M/h")
    add("--max-gpu", metavar="SIZE", type=size, help="fail if the job takes more of one GPU")
    add_allow(parser)
    add("--baseline", metavar="SOURCE", help="fail on a regression from this")
    period.add_arguments(parser)
    hints.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    output.prepare_numpy()
    from memwhy.comparison.gate import check
    from memwhy.comparison.side import Side
    from memwhy.render.comparison import gate_sections
    from memwhy.render.terminal import busy, print_sections
    from memwhy.sources import load

    def side_of(source: str) -> Side:
        recording = period.apply(load([source], hints.given(arguments)), arguments)
        return Side(recording.allowing(dict(arguments.allow)))

    with busy("Checking"):
        side = side_of(arguments.source)
        baseline = None if arguments.baseline is None else side_of(arguments.baseline)
        gate = check(side, arguments.max_peak, baseline, arguments.max_growth, arguments.max_gpu)
    try:
        runs = side.recording, baseline.recording if baseline else None
        print_sections(gate_sections(gate, *runs), sys.stdout)
    except BrokenPipeError:
        sys.stdout = None  # the status is the answer, and must not turn into 0
    return gate.status
