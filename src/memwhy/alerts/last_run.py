"""Tells of the run before this one, if memory ran out and took its recorder too."""

import os
import shlex
import sys


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from memwhy.diagnose import diagnose
    from memwhy.store.reader import read_recording

    run = sys.argv[1]
    for finding in diagnose(read_recording([run], detail_bytes=0)).findings:
        if finding.kind == "out-of-memory":
            print(
                f"memwhy: the run before this one ended abruptly. {finding.summary} "
                f"For the cause: memwhy report {shlex.quote(run)}"
            )
            return
