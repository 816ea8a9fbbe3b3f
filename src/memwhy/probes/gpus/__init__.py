"""Reads GPU memory from the drivers, by device and by process. This package may import the other
probes."""
