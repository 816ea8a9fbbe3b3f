"""Reads the output of other tools, as people paste it, into the same model as a recording. To add a
reader, put a function under `@reader` in a file in `deaths/`, `series/` or `snapshots/`. This
package may import `masking`, `runtimes` and `model`."""

from memwhy.pasted.reader import MAX_BYTES, read_pasted

__all__ = ["MAX_BYTES", "read_pasted"]
