"""Sizes as tools print them. One tool's `GB` is binary and another's is decimal."""

import re

PREFIXES = "kmgtpe"
# A size with its unit, for use in a reader's own patterns.
SIZE = r"\d{1,20}(?:[.,]\d+)? ?(?:[kmgtpe]i?b|bytes?|b)\b"
_SIZE = re.compile(
    rf"(\d{{1,20}}(?:[.,]\d+)?(?:e[-+]?\d\d?)?) ?(?:([{PREFIXES}])(i?)b?|(b|bytes?))?",
    re.IGNORECASE,
)
# More than any machine has: tools print such a figure for "no limit" and for "unknown".
MOST_BYTES = 2**56


def _size(text: str, bare_bytes: int, base: int) -> int | None:
    match = _SIZE.fullmatch(text)
    if not match:
        return None
    number, prefix, is_binary, is_bytes = match.groups()
    unit_bytes = 1 if is_bytes else bare_bytes
    if prefix:
        unit_bytes = (1024 if is_binary else base) ** (PREFIXES.index(prefix.lower()) + 1)
    size_bytes = round(float(number.replace(",", ".")) * unit_bytes)
    return size_bytes if size_bytes < MOST_BYTES else None


def binary_size(text: str, bare_bytes: int = 1024) -> int | None:
    """As Linux's tools, Slurm and Ray mean it: even `kB` and `G` are binary."""
    return _size(text, bare_bytes, 1024)


def standard_size(text: str) -> int | None:
    """As Docker and Kubernetes mean it: `Gi` is binary, and `G` is decimal."""
    return _size(text, 1, 1000)


def quantity(text: str) -> int | None:
    """Kubernetes turns 1.2Gi into thousandths of a byte, and writes those with a small `m`."""
    return int(text[:-1]) // 1000 if re.fullmatch(r"\d{1,20}m", text) else standard_size(text)
