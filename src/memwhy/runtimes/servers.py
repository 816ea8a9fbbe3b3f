"""Reads the recorded size that a cache or a database is configured to fill, such as `maxmemory`."""

import re
from typing import NamedTuple

from memwhy.model.recording import Process


class Declared(NamedTuple):
    setting: str
    memory: str  # heap or shared
    size_bytes: int


def declared_bound(process: Process) -> Declared | None:
    """Return the size that the process was configured with, or None if it declares none."""
    found = re.fullmatch(r"(\S+) (\w+) (\d{1,18})", process.facts.get("declared-bound", ""))
    return found and Declared(found[1], found[2].replace("anonymous", "heap"), int(found[3]))
