"""Sizes as tools print them. One tool's `GB` is binary and another's is decimal."""

import re
from functools import lru_cache

PREFIXES = "kmgtpe"
# A size with its unit, for use in a reader's own patterns.
SIZE = r"\d{1,20}(?:[.,]\d+)? ?(?:[kmgtpe]i?b|bytes?|b)\b"
_SIZE = re.compile(
    rf"(?i)(\d{{1,20}}(?:[.,]\d+)?(?:e[-+]?\d\d?)?)\.? ?(?:([{PREFIXES}])(i?)b?|(b|bytes?))?"
)
# More than any machine has: tools print such a figure for "no limit" and for "unknown".
HUGE_BYTES = 2**56


@lru_cache(maxsize=4096)
def binary_size(text: str, bare_bytes: int = 1024, base: int = 1024) -> int | None:
    """Parse a size into bytes, or None. `kB` and `G` are powers of `base`, as in Linux's tools."""
    if not (match := _SIZE.fullmatch(text)):
        return None
    number, prefix, is_binary, is_bytes = match.groups()
    unit_bytes = 1 if is_bytes else bare_bytes
    if prefix:
        unit_bytes = (1024 if is_binary else base) ** (PREFIXES.index(prefix.lower()) + 1)
    size_bytes = round(float(number.replace(",", ".")) * unit_bytes)
    return size_bytes if size_bytes < HUGE_BYTES else None


def quantity(text: str) -> int | None:
    """Parse a Docker or Kubernetes size into bytes: `Gi` is binary, and `G` is decimal. Kubernetes
    turns 1.2Gi into thousandths of a byte, and writes those with a small `m`."""
    is_milli = re.fullmatch(r"\d{1,20}m", text)
    return int(text[:-1]) // 1000 if is_milli else binary_size(text, 1, base=1000)


def size_patterns(**patterns: str) -> dict[str, re.Pattern[str]]:
    """Compile patterns for `sizes_in`. In each, `@` marks the place of the size to capture."""
    figure = r"(\d{1,20}(?:[.,]\d+)?\.? ?(?:[kmgtpe]i?b?|bytes?|b)?)(?![a-z\d])"
    return {name: re.compile(x.replace("@", figure), re.IGNORECASE) for name, x in patterns.items()}


def sizes_in(message: str, patterns: dict[str, re.Pattern[str]]) -> dict[str, int]:
    """Return the bytes that each pattern finds in the message. A bare number is in bytes."""
    found = {name: pattern.search(message) for name, pattern in patterns.items()}
    sizes = {name: binary_size(x[x.lastindex or 0].strip(), 1) for name, x in found.items() if x}
    return {name: size_bytes for name, size_bytes in sizes.items() if size_bytes is not None}
