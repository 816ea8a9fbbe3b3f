"""The process that prints the report at the end of `memwhy run`.

It is started early and imports its code meanwhile, so that the report comes quickly. It then reads
the run's path from stdin, and exits in silence if that is empty.
"""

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
        try:
            cli.main()
        except SystemExit as ending:
            # The user is waiting for the prompt, and the output has been flushed.
            os._exit(ending.code if isinstance(ending.code, int) else 1)
