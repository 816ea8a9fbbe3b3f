"""Masks everything that is not known to be harmless, for output that is meant to be shared.

A denylist of secret-looking names always misses some, so this is an allowlist: flags' names,
numbers, paths, programs and subcommands stay, and any other word is masked.
"""

import itertools
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence

from memwhy.masking.secrets import MASK

MAX_SUBCOMMANDS = 2  # as in `docker compose up`
# A longer run of digits is no size, count or address that people type, and may be a key or an
# account number.
_DIGITS = r"\d{1,12}"
_NUMBER = re.compile(
    rf"[-+]?\.?{_DIGITS}([-.,:x_]{_DIGITS}){{0,7}}(e[-+]?\d\d?)?([kKmMgGtT]i?[bB]?|[sdh%]|ms|min)?"
)
_WORD = re.compile(r"[a-z]{1,16}([-_][a-z]{1,16})?")
_NAME = r"[A-Za-z_][\w.-]{0,63}"
_FLAG = re.compile(rf"--({_NAME})?|-[A-Za-z0]?|-(?!p)[a-z][a-z_-]{{1,15}}|-p(ort|ath|pn)")
# -j4, -Xmx2g and -XX:+UseZGC. After -p, a program may expect its password in the same word.
_FLAG_WITH_NUMBER = re.compile(r"(-X[a-z]{2,3}|-[A-Za-oq-z])(.+)")
_SWITCH = re.compile(r"-XX:[-+]\w+")
# With no dash before it, a name that mixes capitals, small letters and digits may be part of a key.
_UNMIXED = r"(?![^=]*\d)|(?![^=]*[a-z])|(?![^=]*[A-Z])"
_SETTING = re.compile(rf"((?:--|-XX:|-(?!p)|{_UNMIXED}){_NAME}=)([^=].*)", re.DOTALL)
_PATH_START = re.compile(r"(\.\.?|~)?/|\.\.?$|[a-z\d_.-]+/[a-z\d_./-]*$")
_FILE_NAME = re.compile(
    r".*\.(py|pyz|ipynb|[cm]?js|ts|sh|jar|rb|pl|php|R|jl|lua|exe|so|txt|log|out|in|dat|csv|tsv"
    r"|jsonl?|ya?ml|toml|ini|cfg|conf|xml|html|md|sql|db|sqlite3?|parquet|arrow|h5|hdf5|nc|np[yz]"
    r"|pt|pth|pkl|ckpt|bin|onnx|safetensors|gguf|pdf|png|jpe?g|wav|mp4|gz|zip|tar|zst|sock|pid"
    r"|pem|key|crt|der|p12|pub)"
)
_PATH_CHARACTERS = re.compile(r"[\w./~+ -]+")
# Base64 has slashes too. Unlike in a path, about half of its letters are capitals.
_BASE64 = re.compile(r"[A-Za-z\d+/]{16,}")
_MIN_CAPITALS_SHARE = 0.25
# Patterns for each interpreter's name, and for the options of its own that the script may follow.
# Any of them may have `--name=value` there.
_INTERPRETERS = {
    r"(python|pypy)[\d.]*t?": r"-([bBdEiIOPqsSuvx]+m?|m|[XW].+)",
    r"(ba|da|z)?sh": r"-[eux]+",
    r"ruby|perl|Rscript|julia": "",
}
_OPTIONS_WITH_VALUE = ("-cp", "-classpath", "--class-path", "-X", "-W")
_MODULE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_SERVER = re.compile(r"gunicorn|uvicorn|hypercorn|daphne|granian|waitress-serve")
_APPLICATION = re.compile(rf"{_MODULE.pattern}:\w+(\(\))?")

# What starts a comment, by a file's extension. In Python `//` divides. For other languages either
# kind counts, since a comment that is missed may hold a secret.
_COMMENTS = {
    r"(\.py\w*|\.pxd|\.ipynb)?": "#",
    r"\.f(or|\d\d)?": "!",
    r"(?s:.*)": r"(?<!\.)#(?![#).,;])|//|/\*",
}
_LITERAL = re.compile(
    # A literal in which quotes may nest runs to the line's last quote.
    r"""(?P<nested>\b(?:[rR]?[fFtT]|[fFtT][rR])(?=["'][^"']*\{[^}]*["'])|\bR(?="\w*\()|\br\#+)"""
    r"""(?P<first>["']).*["']"""
    r"""|(?P<quote>\"\"\"|'''|["'`])(?P<inside>(?:\\.?|(?!(?P=quote))[^\\])*)(?P<end>(?P=quote)?)"""
)
_END_OF_MULTILINE_STRING = re.compile(
    r"""(?!.*[(=,\[{+%]\s*[a-zA-Z]{0,2}(?:\"\"\"|''')).+?(\"\"\"|''')"""
)


def is_path(word: str) -> bool:
    """Whether a word is shaped like a path or a file's name, and not like an encoded key."""
    is_random = any(
        sum(map(str.isupper, run)) >= _MIN_CAPITALS_SHARE * len(run)
        for run in _BASE64.findall(word)
    )
    is_shaped = _PATH_START.match(word) or _FILE_NAME.fullmatch(word)
    return bool(is_shaped and _PATH_CHARACTERS.fullmatch(word)) and not is_random


def _mask_value(word: str) -> str:
    """Return a number or a list of paths as it is. Mask any other value, but for a URL's scheme."""
    if _NUMBER.fullmatch(word) or all(map(is_path, word.split(":"))) or not word:
        return word
    scheme = re.match(r"[a-z][a-z\d+]{1,23}://", word)
    return (scheme[0] if scheme else "") + MASK


def harmless_word(word: str) -> str:
    """Mask one word, without context, keeping only a flag's name, a number or a path."""
    if _FLAG.fullmatch(word) or _SWITCH.fullmatch(word):
        return word
    if setting := _SETTING.fullmatch(word):
        return setting[1] + _mask_value(setting[2])
    if re.match("-[A-Za-z]", word):
        joined = _FLAG_WITH_NUMBER.fullmatch(word)
        return word if joined and _mask_value(joined[2]) == joined[2] else word[:2] + MASK
    return _mask_value(word)


def _options_of(name: str, interpreters: Mapping[str, str]) -> str | None:
    """Return the pattern of an interpreter's own options, or None for any other program."""
    return next((x for program, x in interpreters.items() if re.fullmatch(program, name)), None)


def _script_index(words: Sequence[str], options: str) -> int:
    """Return the index of the script, module or class in an interpreter's command, or 0 if that
    is not certain."""
    for index, (previous, word) in enumerate(itertools.pairwise(words), 1):
        if not word.startswith("-") and previous not in _OPTIONS_WITH_VALUE:
            is_certain = previous[:1] != "-" or re.fullmatch(rf"--\S+=.*|{options}", previous)
            return index if is_certain else 0
    return 0


def _mask_program(words: Sequence[str], interpreters: Mapping[str, str]) -> list[str]:
    """Mask one program's words, keeping its script, its subcommands and a server's `module:app`."""
    shown = [words[0], *map(harmless_word, words[1:])]
    options = _options_of(posixpath.basename(words[0]), interpreters)
    start = 0 if options is None else _script_index(words, options)
    subcommands = itertools.takewhile(_WORD.fullmatch, words[start + 1 :][:MAX_SUBCOMMANDS])
    kept = [start] if _MODULE.fullmatch(words[start]) else []
    kept += [index for index, _ in enumerate(subcommands, start + 1)]
    if _SERVER.fullmatch(posixpath.basename(words[start])):
        kept += [
            index
            for index, (previous, word) in enumerate(itertools.pairwise(words), 1)
            if _APPLICATION.fullmatch(word) and not _FLAG.fullmatch(previous)
        ]
    return [words[index] if index in kept else word for index, word in enumerate(shown)]


def harmless_command(
    words: Sequence[str], programs: Collection[str], interpreters: Mapping[str, str]
) -> list[str]:
    """Return the command with all but its harmless words masked. `programs` are those that the job
    is known to have run: their names are kept where a launcher has them as arguments.
    `interpreters` adds to `_INTERPRETERS`."""
    interpreters = {**_INTERPRETERS, **interpreters}
    if words and " " in words[0] and (" -" in words[0] or not is_path(words[0])):
        # A process that sets its title puts all of it into the first word.
        title = " ".join(harmless_command(words[0].split(), programs, interpreters))
        return [title, *map(harmless_word, words[1:])]

    def is_program(word: str) -> bool:
        name = posixpath.basename(word)
        is_interpreter = _options_of(name, interpreters) is not None
        is_known = name in programs or is_interpreter or _SERVER.fullmatch(name)
        return bool(is_known) and (word == name or is_path(word))

    starts = [index for index, word in enumerate(words) if not index or is_program(word)]
    stretches = itertools.pairwise([*starts, len(words)])
    return [
        word for start, end in stretches for word in _mask_program(words[start:end], interpreters)
    ]


def harmless_mark(name: str) -> str:
    """Mask the name of a mark (a label that the job gave to a moment). Its first word, its numbers
    and paths, and the plain word before each number are kept."""
    words = name.split()
    shown = []
    for index, (word, following) in enumerate(zip(words, [*words[1:], ""], strict=False)):
        is_plain = re.fullmatch(rf"(?i:{_WORD.pattern})([-_:#/]{_DIGITS})*[:,]?", word)
        is_kept = is_plain and (not index or _NUMBER.fullmatch(following.rstrip(",")))
        is_count = re.fullmatch(rf"{_DIGITS}(/{_DIGITS})?[:,]?", word)
        shown.append(word if is_kept or is_count else harmless_word(word))
    return " ".join(shown)


def _mask_literal(literal: re.Match[str]) -> str:
    """Return a string literal with its contents masked."""
    if literal["nested"]:
        return f"{literal['nested']}{literal['first']}{MASK}{literal['first']}"
    return literal["quote"] + (MASK if literal["inside"] else "") + literal["end"]


def harmless_source(line: str, file: str) -> str:
    """Return a line of code without its comment, and with its string literals masked. The extension
    of `file` gives the comment syntax."""
    start = ""
    if line.count('"""') + line.count("'''") == 1 and (
        tail := _END_OF_MULTILINE_STRING.match(line)
    ):
        start, line = MASK + tail[1], line[tail.end() :]
    extension = posixpath.splitext(file)[1].lower()
    comment = next(x for kind, x in _COMMENTS.items() if re.fullmatch(kind, extension))
    code = _LITERAL.sub(_mask_literal, line)
    return start + re.split(rf"(?<!\br)(?:{comment})", code)[0].rstrip()
