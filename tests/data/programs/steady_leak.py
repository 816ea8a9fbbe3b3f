"""Keeps 4 MB a second, for 12 seconds."""

import time

kept = []
for _ in range(240):
    kept.append(b"x" * 200_000)
    time.sleep(0.05)
