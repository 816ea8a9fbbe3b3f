"""Starts a cache server with a 64 MB bound and writes 20 KB values, 20 a second, for 45 s."""

import os
import socket
import subprocess
import sys
import time

server = subprocess.Popen(
    [
        sys.argv[1],
        "--bind",
        "127.0.0.1",
        "--port",
        "8000",
        "--save",
        "",
        "--maxmemory",
        "64mb",
        "--maxmemory-policy",
        "allkeys-lru",
    ],
    stdout=subprocess.DEVNULL,
)
try:
    time.sleep(4)
    s = socket.create_connection(("127.0.0.1", 8000), timeout=20)
    for i in range(900):
        s.sendall(b"*3\r\n$3\r\nSET\r\n$6\r\n%06d\r\n$20000\r\n" % i + os.urandom(20000) + b"\r\n")
        assert s.recv(99) == b"+OK\r\n"
        time.sleep(0.05)
finally:
    server.terminate()
    server.wait()
