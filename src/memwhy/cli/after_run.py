"""The report at the end of `memwhy run`. It loads first, and is then told which run to read."""

import gc
import os
import sys

from memwhy import cli
from memwhy.cli import report


def main() -> None:
    gc.disable()
    report.load_code()
    if run := os.fsdecode(sys.stdin.buffer.read()):
        sys.argv[1:] = ["report", "--", run]
        cli.main()
