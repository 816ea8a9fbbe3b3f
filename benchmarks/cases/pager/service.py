"""Loads for 15 s, is level for 30 s, then leaks. The pager appends each report to `pages`."""

import os
import sys
import time


def paged():
    return os.path.getsize("pages") if os.path.exists("pages") else 0


def work():
    sum(range(20000))
    time.sleep(0.05)


CATALOG, LEAKED = [], []
for _ in range(300):
    CATALOG.append(b"c" * 300_000)
    work()
for _ in range(600):
    work()
before = paged()
for _ in range(900):
    LEAKED.append(b"l" * 200_000)
    work()
if paged() == before:
    sys.exit(f"NO PAGE for the real leak; paged at start-up: {bool(before)}")
