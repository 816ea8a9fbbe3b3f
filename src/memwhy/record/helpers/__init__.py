"""The recorder's helper processes, for work that may hang, crash or take long. Each module has both
the recorder's side and the helper's `main`. They may import `launch`, the probes and the store."""
