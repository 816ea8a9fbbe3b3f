"""Keeps a helper small while it waits: it counts against the job's memory limit."""

import ctypes
import gc


def give_back_free_memory() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
