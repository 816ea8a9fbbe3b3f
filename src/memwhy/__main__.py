import os
import sys

# PYTHONPATH is meant for the job, and may hold another interpreter's numpy.
_jobs = {os.path.abspath(entry) for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry}
sys.path.sort(key=_jobs.__contains__)

from memwhy.cli import main  # noqa: E402

main()
