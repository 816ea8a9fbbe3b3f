"""Starts or attaches to a job and writes what the probes read. It neither judges nor loads numpy.
Its rooms import downward: service, collectors, processes, helpers, launch."""
