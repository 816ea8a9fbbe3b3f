"""Side processes, for work that may hang, crash or take long.
They may import `launch`, the probes and the store."""
