"""Hand the data to other tools: the series, the sites or the timeline."""

import argparse
import sys

from memwhy.cli import output
from memwhy.errors import MemwhyError

EXAMPLE = "example:\n  memwhy export recording --format pprof -o sites.pb.gz"
# What each format needs beyond memwhy's own dependencies.
PACKAGES = {"csv": "", "parquet": "pyarrow", "pprof": "protobuf", "perfetto": "perfetto"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a recording, or pasted text (- for stdin)")
    add(
        "--format",
        required=True,
        choices=list(PACKAGES),
        help="csv and parquet hold the series, pprof the sites, and perfetto the timeline",
    )
    add("-o", "--output", metavar="FILE", required=True, help="where to write (- for stdout)")


def execute(arguments: argparse.Namespace) -> int:
    output.prepare_numpy()
    from importlib import import_module

    from memwhy.comparison.side import Side
    from memwhy.render.blocks import busy
    from memwhy.sources import load

    name = arguments.format
    try:
        writer = import_module(f"memwhy.render.exports.{name}")
    except ImportError:
        raise MemwhyError(
            f"{name} needs {PACKAGES[name]}, from the extra memwhy[export]. Install it with "
            f"`{sys.executable} -m pip install {PACKAGES[name]}`, or `pip install '.[export]'` in "
            "memwhy's folder."
        ) from None
    with busy("Exporting"):
        data = writer.export(Side(load([arguments.source])))
    output.write_file(arguments.output, data, [arguments.source])
    return 0
