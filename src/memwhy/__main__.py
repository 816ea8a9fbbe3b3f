"""The entry point of `python -m memwhy`."""

import os
import sys

# PYTHONPATH is meant for the job and may hold another interpreter's numpy, so its entries go last.
_job_paths = {
    os.path.abspath(entry) for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry
}
sys.path.sort(key=_job_paths.__contains__)

from memwhy.cli import main  # noqa: E402

main()
