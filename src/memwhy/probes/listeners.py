"""Finds a process's listening sockets, and whether it is waiting for a connection.

Each function takes the process's folder in /proc.
"""

import itertools
import os
from contextlib import suppress

from memwhy.probes import proc

# A server opens its listeners before its connections, so they have low descriptors.
MOST_DESCRIPTORS = 256
# Each protocol's table under /proc/PID/net. Newer kernels name Unix stream sockets apart.
_TABLES = {b"TCP": "tcp", b"TCPv6": "tcp6", b"UNIX": "unix", b"UNIX-STREAM": "unix"}
_TCP_LISTEN, _UNIX_ACCEPTS = b"0A", b"00010000"
# Parts of the names of the kernel functions in which select, poll, epoll and accept sleep.
_WAITS = (b"select", b"poll", b"accept", b"skb_wait_for_more_packets")


def sockets_of(folder: str) -> dict[int, str]:
    """Return the inode of each TCP and Unix socket, with the name of the /proc table that lists
    it."""
    found = {}
    with suppress(OSError), os.scandir(f"{folder}/fd") as entries:
        for entry in itertools.islice(entries, MOST_DESCRIPTORS):
            with suppress(OSError):
                if (target := os.readlink(entry.path)).startswith("socket:["):
                    protocol = os.getxattr(entry.path, "system.sockprotoname").rstrip(b"\0")
                    if protocol in _TABLES:
                        found[int(target.removeprefix("socket:[")[:-1])] = _TABLES[protocol]
    return found


def listening_in(folder: str, table: str) -> set[int]:
    """Return the inodes of the listening sockets in one table of the process's network
    namespace."""
    with suppress(OSError), open(f"{folder}/net/{table}", "rb") as file:
        rows = (line.split() for line in itertools.islice(file, 1, None))
        if table == "unix":  # a path may hold a line break
            return {int(row[6]) for row in rows if len(row) > 6 and row[3] == _UNIX_ACCEPTS}
        # Listeners come first, and a busy host has a great many connections after them.
        return {int(row[9]) for row in itertools.takewhile(lambda x: x[3] == _TCP_LISTEN, rows)}
    return set()


def is_waiting_for_input(folder: str) -> bool:
    """Whether its main thread sleeps where a server waits for its clients."""
    function = proc.read(f"{folder}/wchan") or b""
    return any(part in function for part in _WAITS)
