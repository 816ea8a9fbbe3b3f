"""Keeps the job's own words from being obeyed."""

import unicodedata

_OBEYED = ("Cc", "Cf", "Cs", "Zl", "Zp")


def is_obeyed(char: str) -> bool:
    """Whether a terminal or an editor would act on it: a control, or an override of direction."""
    return unicodedata.category(char) in _OBEYED


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(repr(char)[1:-1] if is_obeyed(char) else char for char in text)
