"""Reads what the tracer, the library that is preloaded into the job, writes: its table of sampled
allocations, and its events. This package may import the other probes."""
