"""A helper that prints a note if the previous run ran out of memory, and the kill took its recorder
too, so that no report was printed. Its argument is that run's folder."""

import shlex
import sys

from memwhy.diagnose import diagnose
from memwhy.render.text import printable
from memwhy.store.reader import read_recording


def main() -> None:
    run = sys.argv[1]
    for finding in diagnose(read_recording([run], detail_bytes=0)).findings:
        if finding.kind == "out-of-memory":
            text = f"{finding.summary} For the cause: memwhy report {shlex.quote(run)}"
            print(f"memwhy: in the run before this one: {printable(text)}")
            return
