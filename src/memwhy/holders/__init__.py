"""Reads a live process's heap from outside, and finds what keeps its blocks. It never stops or
writes to the process. It may import the probes and the store's records, and judges nothing."""
