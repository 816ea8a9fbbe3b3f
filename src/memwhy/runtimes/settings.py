"""Parses the numbers in a job's own settings, such as its environment, which may hold any text."""

import re

from memwhy.units import parse_size


def whole_number(text: str | None) -> int | None:
    """Return the number, or None if the text is missing, is no number, or does not fit 64 bits."""
    digits = re.fullmatch(r"[0-9]{1,18}", text or "")
    return digits and int(digits[0])


def size_setting(text: str) -> int | None:
    """Return the bytes of a size such as "512m" or "2GiB", or None if it sets no limit."""
    try:
        return parse_size(text)
    except ValueError:
        return None
