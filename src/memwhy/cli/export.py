"""Hand the data to other tools: the series, the sites or the timeline."""

import argparse
import sys

from memwhy.cli import hints, output, period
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
    output.add_no_mask(parser)
    period.add_arguments(parser)
    hints.add_arguments(parser)


def _install_command(package: str) -> str:
    """Return a command that installs `package` beside memwhy.

    An environment that uv or pipx made has no pip, but memwhy brings uv along.
    """
    import shlex

    python = sys.executable
    return shlex.join([python, "-m", "uv", "pip", "install", "--python", python, package])


def execute(arguments: argparse.Namespace) -> int:
    output.prepare_numpy()
    from importlib import import_module

    from memwhy.diagnose import diagnose_job
    from memwhy.diagnose.accounting.job import Job
    from memwhy.render.mask import mask_for
    from memwhy.render.terminal import busy
    from memwhy.sources import load

    name = arguments.format
    try:
        writer = import_module(f"memwhy.render.exports.{name}")
    except ImportError:
        raise MemwhyError(
            f"{name} needs the package {PACKAGES[name]}. Install it with "
            f"`{_install_command(PACKAGES[name])}`."
        ) from None
    with busy("Exporting"):
        job = Job(period.apply(load([arguments.source], hints.given(arguments)), arguments))
        data = writer.export(job, diagnose_job(job), mask_for(arguments.no_mask, job.recording))
    output.write_file(arguments.output, data, [arguments.source], writer.is_own)
    return 0
