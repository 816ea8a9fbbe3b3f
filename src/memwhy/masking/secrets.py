"""Masks what looks like a secret in any text. All text passes through here before it is
recorded."""

import functools
import re

MASK = "***"
# `mask_and_cut` masks only this many times the length that it keeps, which bounds its work.
MASKED_PER_KEPT = 4

# A name that ends in one of these words: --api-key, DB_PASSWORD, -Dstore.secret, authToken.
# `--max-tokens` and `--tokenizer` do not.
_NAME = (
    r"(?:token|passw(?:or)?d|passphrase|secret|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private|auth|license|account|master|encryption)[-_.]?key(?:[-_]?id)?"
    r"|(?<![a-z])(?:pass|pwd|auth|sig|signature)|requirepass|(?<=[a-z]_)key(?==))"
)
# A quoted value may have lost its end, as in a line of `ps`.
_VALUE = r"""(?:(?:\b[brfu]{1,2})?(?:"[^"]*"?|'[^']*'?)|[^\s"'&;]+)"""
# `secrets` and `api_keys` hold secrets too, but `tokens` usually means a tokenizer's output.
_ENDS_IN_NAME = re.compile(rf"(?:{_NAME}|(?<=[a-z]_)key)(?:(?<!token)s)?$", re.IGNORECASE)
SECRET_FLAG = re.compile(rf"-[\w.-]{{0,64}}?{_NAME}", re.IGNORECASE)
SECRET_SETTING = re.compile(rf"([\w.-]{{0,64}}?{_NAME}=).+", re.IGNORECASE | re.DOTALL)
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)(?:[^/\s:@]*:(?!\d+/)[^\s@]*[^/\s]*|[^/\s]+)(?=@)",
        # A URL that was cut before its "@": what follows the colon is no port.
        r"(://[\w.%+-]*:)(?![\d$%{<*])[^\s@/\"'`]+\Z",
        # Logins with no scheme: `user:secret@tcp(host)/db`, and `user:secret@host`.
        r"((?<![\w.:/-])[\w.-]{1,64}:)(?!//)\S{1,256}(?=@(?:tcp[46]?|unix)\()",
        r"((?<![\w.:/-])[\w.-]{1,64}:)[^\s/@\"']{1,256}(?=@(?!sha\d+:)[\w/\[])",
        r"(\b(?:bearer|authorization:\s*(?:basic|token))\s+)[^\s\"']+",
        rf"({_NAME}[\"']?\s*[=:]\s*)(?!bearer\b|basic\b|token\b|=){_VALUE}",
        rf"((?<![\w-])-[\w.-]{{0,64}}?{_NAME}\s+)(?!-){_VALUE}",
        r"((?<![\w-])(?:-u|--user)[ =][^\s:]+:)(?!\d+\b)\S+",
    )
]
_KNOWN_SHAPES = re.compile(
    r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abprs]-|AKIA|ASIA|eyJ)(?=[\w.-]*[0-9A-Z])"
    r"[\w.-]{16,}"
)


@functools.lru_cache(maxsize=256)  # a job's processes mostly share their arguments
def mask_text(text: str) -> str:
    """Mask passwords in URLs, values given to secret names, and tokens with well-known prefixes."""
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{MASK}", text)
    return _KNOWN_SHAPES.sub(MASK, text)


def mask_and_cut(text: str, most_chars: int) -> str:
    """Mask a text, then cut it. Cutting first could drop the part that identifies a secret."""
    window_chars = MASKED_PER_KEPT * most_chars
    if len(text) <= window_chars:
        return mask_text(text)[:most_chars]
    # The word at the window's end may be a login whose "@" lies beyond it.
    return mask_text(f"{text[:window_chars]}@host").removesuffix("@host")[:most_chars]


def names_a_secret(name: str) -> bool:
    """Whether a variable, an argument or a key with this name is likely to hold a secret."""
    return bool(_ENDS_IN_NAME.search(name))


def has_secret(text: str) -> bool:
    """True if the text has anything that `mask_text` would mask."""
    return any(pattern.search(text) for pattern in (*_IN_TEXT, _KNOWN_SHAPES))
