"""Reads the output of other tools, as people paste it, into the same model as a recording. A new
reader is one file in a room here, with a function under `@reader`. It may import runtimes and
model."""

from memwhy.pasted.reader import MAX_BYTES, read_pasted

__all__ = ["MAX_BYTES", "read_pasted"]
