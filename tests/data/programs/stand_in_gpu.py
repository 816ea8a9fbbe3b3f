"""What a job calls to hold memory on the GPUs of nvml.c."""

import os
from pathlib import Path


def hold(mib, gpu=0):
    folder = Path(os.environ["STAND_IN"], str(gpu))
    (folder / f"new{os.getpid()}").write_text(str(int(mib * 2**20)))
    (folder / f"new{os.getpid()}").rename(folder / str(os.getpid()))
