"""Masks the likely secrets in a line of Python, using the tokenizer.

The literals in a value are masked if the value is given to a name such as `password`: by an
assignment, with or without an annotation, as a keyword argument, or after a key. The code stays.
"""

import re
import tokenize
from collections.abc import Iterator, Sequence
from tokenize import TokenInfo

from memwhy.masking.harmless import harmless_source
from memwhy.masking.secrets import MASK, mask_text, names_a_secret

# A statement that names a secret is looked for this many lines above the one that is shown.
MAX_LINES_BACK = 40
_STRING = re.compile(r"(\w*(\"\"\"|'''|\"|'))(.*)\2", re.DOTALL)
_GIVES_VALUE = ("=", ":", ":=", "+=", "==", "!=")
# From Python 3.12 on, an f-string is several tokens. These are its literal parts.
_STRING_PARTS = ("FSTRING_MIDDLE", "TSTRING_MIDDLE")

# A token, and whether it is part of a secret value.
_Marked = tuple[TokenInfo, bool]


def _text_of(token: TokenInfo) -> str:
    """Return a string token without its quotes, or any other token as it is."""
    found = _STRING.fullmatch(token.string) if token.type == tokenize.STRING else None
    return found[3] if found else token.string


def _marked_tokens(lines: Sequence[str]) -> Iterator[_Marked]:
    """Yield each token, and whether it is in a secret value. Such a value runs from the secret's
    name to the end of the statement, or of the argument."""
    depth, secret_depth, name = 0, None, None
    for token in tokenize.generate_tokens((f"{line}\n" for line in lines).__next__):
        text = token.string if token.type == tokenize.OP else ""
        depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
        ends_argument = text == "," and 0 < depth == secret_depth
        has_left_brackets = secret_depth is not None and depth < secret_depth
        if token.type == tokenize.NEWLINE or text == ";" or ends_argument or has_left_brackets:
            secret_depth = None
        # A key is followed by its value after a comma too, as in `setenv("API_KEY", "...")`.
        follows_key = name and name.type == tokenize.STRING and text == ","
        if secret_depth is None and name and (text in _GIVES_VALUE or follows_key):
            secret_depth = depth
        yield token, secret_depth is not None
        if token.type in (tokenize.NAME, tokenize.STRING):
            name = token if names_a_secret(_text_of(token)) else None
        elif text != "]":  # as in `os.environ["API_KEY"] = "..."`
            name = None


def _mask_token(token: TokenInfo, part: str, is_secret: bool, previous: str) -> str:
    """Return `part`, masked as needed. It is the part of `token`, which may span lines, that lies
    on the line being shown. `previous` is the token before."""
    if token.type == tokenize.NUMBER:
        return MASK if is_secret and previous in _GIVES_VALUE else part
    if token.type == tokenize.COMMENT:
        return mask_text(part)
    if tokenize.tok_name[token.type] in _STRING_PARTS:
        return MASK if is_secret else mask_text(part)
    if token.type != tokenize.STRING:
        return part
    whole = _STRING.fullmatch(token.string)
    start, quote = (whole[1], whole[2]) if whole else ("", "")
    start = start if part.startswith(start) else ""
    end = quote if part[len(start) :].endswith(quote) else ""
    inside = part[len(start) : len(part) - len(end)]
    is_value = (
        is_secret
        and inside
        and not (inside.isidentifier() and names_a_secret(inside) and previous in ("(", "["))
    )
    return start + (MASK if is_value else mask_text(inside)) + end


def _mask_last_line(lines: Sequence[str], following: Sequence[str]) -> str | None:
    """Return the last of `lines` masked, or None if the tokenizer cannot get past that line."""
    row, line = len(lines), lines[-1]
    pieces, done, previous = [], 0, ""
    try:
        for token, is_secret in _marked_tokens([*lines, *following]):
            if token.type == tokenize.ERRORTOKEN and token.start[0] == row:
                return None
            if token.start[0] <= row <= token.end[0] and token.string.strip():
                start = token.start[1] if token.start[0] == row else 0
                end = token.end[1] if token.end[0] == row else len(line)
                pieces += [
                    line[done:start],
                    _mask_token(token, line[start:end], is_secret, previous),
                ]
                done = end
            if token.end[0] > row or (token.start[0] == row and token.string == "\n"):
                return "".join(pieces) + line[done:]
            previous = token.string
    except (tokenize.TokenError, SyntaxError):
        pass
    return None


def mask_python_line(lines: Sequence[str], number: int, first_number: int = 1) -> str:
    """Return line `number` of `lines`, masked. `first_number` is a line at or above it where a
    statement starts, such as its function's first. Both count from 1."""
    above = "\n".join(lines[max(first_number - 1, number - 1 - MAX_LINES_BACK) : number - 1])
    needs_context = any(map(names_a_secret, set(re.findall(r"\w+", above))))
    following = lines[number : number + MAX_LINES_BACK]
    # The lines above matter only if they name a secret, or if this one cannot be read alone.
    for first in (first_number,) if needs_context else (number, first_number):
        # Indentation is dropped, since the tokenizer refuses a dedent below where it began.
        stripped = [line.strip() for line in lines[first - 1 : number]]
        if (masked := _mask_last_line(stripped, following)) is not None:
            return masked
    return harmless_source(lines[number - 1].strip(), ".py")
