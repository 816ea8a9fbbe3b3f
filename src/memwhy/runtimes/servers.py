"""Caches and databases that declare how much memory they will fill."""

import re
from typing import NamedTuple

from memwhy.model.recording import Process


class Declared(NamedTuple):
    setting: str
    memory: str  # heap or shared
    size_bytes: int


def declared_bound(process: Process) -> Declared | None:
    found = re.fullmatch(r"(\S+) (\w+) (\d{1,18})", process.facts.get("declared-bound", ""))
    return found and Declared(found[1], found[2].replace("anonymous", "heap"), int(found[3]))
