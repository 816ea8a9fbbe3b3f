"""Starts a job, or attaches to one, and writes what the probes read into a recording.

Nothing here judges the readings or loads numpy. Each sub-package may import only those after it in
this order: service, collectors, processes, helpers, launch.
"""
