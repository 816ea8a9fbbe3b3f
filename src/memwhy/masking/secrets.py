"""Masks what looks like a secret. Every source of text passes through here on its way in."""

import functools
import posixpath
import re

MASK = "***"

# A name that ends in one of these words: --api-key, DB_PASSWORD, -Dstore.secret, authToken.
# `--max-tokens` and `--tokenizer` do not.
_NAME = (
    r"(?:token|passw(?:or)?d|passphrase|secret|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private|auth|license|account|master|encryption)[-_.]?key(?:[-_]?id)?"
    r"|(?<![a-z])(?:pass|pwd|auth|sig|signature)|requirepass|(?<=[a-z]_)key(?==))"
)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"'&;]+)"""
_SECRET_FLAG = re.compile(rf"-[\w.-]{{0,64}}?{_NAME}", re.IGNORECASE)
_SECRET_SETTING = re.compile(rf"([\w.-]{{0,64}}?{_NAME}=).+", re.IGNORECASE | re.DOTALL)
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)(?:[^/\s:@]*:(?!\d+/)[^\s@]*[^/\s]*|[^/\s]+)(?=@)",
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


@functools.lru_cache(maxsize=256)  # a fleet repeats its words
def mask_text(text: str) -> str:
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{MASK}", text)
    return _KNOWN_SHAPES.sub(MASK, text)


def has_secret(text: str) -> bool:
    return any(pattern.search(text) for pattern in (*_IN_TEXT, _KNOWN_SHAPES))


def mask_command(words: list[str]) -> list[str]:
    masked = []
    previous = ""
    program = posixpath.basename(words[0]) if words else ""
    for word in words:
        if _SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
            masked.append(MASK)
        elif setting := _SECRET_SETTING.fullmatch(word):
            masked.append(setting[1] + MASK)
        elif previous in ("-u", "--user") and re.fullmatch(r"[^:/]+:\D.*|[^:/]+:.*\D.*", word):
            masked.append(f"{word.partition(':')[0]}:{MASK}")
        elif program.startswith(("mysql", "mariadb")) and re.match("-p.", word):
            masked.append(f"-p{MASK}")
        else:
            masked.append(mask_text(word))
        previous = word
    return masked
