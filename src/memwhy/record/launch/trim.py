"""Keeps a helper small while it waits, since its memory counts against the job's limit."""

import ctypes
import gc


def give_back_free_memory() -> None:
    """Run the GC, and have malloc return its free pages to the kernel."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
