"""Keeps OpenSSL out of the process that serves the metrics.

prometheus_client and urllib import `ssl` and `hashlib` for TLS and for pushing, and memwhy does
neither. The libraries would take 5 MiB of the job's memory limit for as long as the job runs.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class _Placeholder(ModuleType):
    """A module with any public name, for annotations and default arguments that are never used."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (), {})


@contextmanager
def without_openssl() -> Iterator[None]:
    """Give the modules that are imported inside this block a placeholder for `ssl`, and make
    `hashlib` fall back on Python's own hashes. Later imports get the real `ssl`."""
    stand_ins = {"ssl": _Placeholder("ssl"), "_hashlib": None}
    added = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(added)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]
