"""service.py SECONDS BYTES: 200 MB, which keeps BYTES of each of four requests a second."""

import os
import sys

from pace import ticks

CATALOG = [b"c" * 1000 + os.urandom(8) for _ in range(190_000)]
AUDIT = []
for request in ticks(4):
    body = os.urandom(4000).hex()
    if request % 37 == 0:
        report = [bytes(100_000) + b"r" for _ in range(300)]
        del report
    if size := int(sys.argv[2]):
        AUDIT.append(body[:size])
