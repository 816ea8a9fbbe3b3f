"""Escapes control characters in the job's text, so that no terminal or editor acts on them."""

import unicodedata

# Unicode's categories for controls, format characters, surrogates, and line and paragraph
# separators.
_CONTROL_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def is_control(char: str) -> bool:
    """True for a character that a terminal may act on, such as ESC or a bidirectional override."""
    return unicodedata.category(char) in _CONTROL_CATEGORIES


def printable(text: str) -> str:
    """Return the text with each control character replaced by its Python escape."""
    if text.isprintable():
        return text
    return "".join(repr(char)[1:-1] if is_control(char) else char for char in text)
