"""Reads what the tracer writes: its table of samples, and its events.
It may import the other probes."""
