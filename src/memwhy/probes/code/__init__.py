"""Whose code a file is, and its symbols, source lines and package.
It may import the other probes."""
