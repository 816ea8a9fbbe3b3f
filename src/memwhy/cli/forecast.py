"""Foretell a larger run's peak and memory request from two or more small runs."""

import argparse
import math
import os
import sys

from memwhy.cli import output

EXAMPLE = (
    "examples:\n  memwhy forecast two-ranks three-ranks --ranks 64\n"
    "  memwhy forecast small=200 medium=400 --size 3000\n"
    "  memwhy forecast batch-16=16 batch-32=32 batch-64=64 --gpu"
)


def _number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it like 500, 2.5 or 1e6")


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks. Write it like 64")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        metavar="RECORDING",
        nargs="+",
        help="a small run; with --size or --gpu, RECORDING=SIZE gives that run's own",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ranks", metavar="N", type=_ranks, help="the larger run's number of ranks")
    add("--size", metavar="N", type=_number, help="its size, in any unit: rows, cells, a side")
    parser.add_argument(
        "--gpu", action="store_true", help="foretell GPU memory, and the largest size that fits"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _with_size(word: str, parser: argparse.ArgumentParser) -> tuple[str, float]:
    """Split RECORDING=SIZE into its path and its number."""
    source, _, size = word.rpartition("=")
    if not source or os.path.exists(word):
        parser.error(f"--size needs each run's own size. Write it like {word}=100")
    try:
        return source, _number(size)
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))


def execute(arguments: argparse.Namespace) -> int:
    if len(arguments.sources) < 2:
        arguments.parser.error("one run shows no trend. Give two or more")
    if arguments.gpu and arguments.ranks:
        arguments.parser.error("--gpu goes by each run's size. Give RECORDING=SIZE, and no --ranks")
    if not (arguments.gpu or arguments.ranks or arguments.size):
        arguments.parser.error("one of the arguments --ranks --size --gpu is required")
    given = [
        (word, None) if arguments.ranks else _with_size(word, arguments.parser)
        for word in arguments.sources
    ]
    output.prepare_numpy()
    from memwhy.comparison.side import Side
    from memwhy.forecast.gpu import predict_gpu
    from memwhy.forecast.predict import predict
    from memwhy.forecast.runs import SmallRun
    from memwhy.render.forecast import forecast_sections
    from memwhy.render.terminal import busy, print_sections
    from memwhy.sources import load

    with busy("Fitting"):
        runs = [SmallRun(source, Side(load([source])), size) for source, size in given]
        if arguments.gpu:
            forecast = predict_gpu(runs, arguments.size)
        elif arguments.size:
            forecast = predict(runs, "size", arguments.size)
        else:
            forecast = predict(runs, "ranks", arguments.ranks)
    if arguments.json:
        output.print_json(forecast)
    else:
        print_sections(forecast_sections(forecast), sys.stdout)
    return 0
