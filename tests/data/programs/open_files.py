"""Usage: open_files.py sockets|files|closed SECONDS. It opens 50 descriptors a second."""

import socket
import sys
import time

kind, seconds = sys.argv[1:]
kept = []
for _ in range(50 * int(seconds)):
    try:
        kept.append(socket.socket() if kind == "sockets" else open(__file__, "rb", buffering=0))  # noqa: SIM115
    except OSError:
        pass  # as a server does, it goes on failing
    if kind == "closed":
        kept.pop().close()
    time.sleep(0.02)
