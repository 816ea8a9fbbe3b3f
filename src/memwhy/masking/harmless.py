"""Keeps only what is known to be harmless, for what is made to be passed on.

A list of secret-looking names always misses some, so here the list is of what may be shown.
"""

import posixpath
import re
from collections.abc import Collection, Sequence

from memwhy.masking.secrets import MASK

MOST_SUBCOMMANDS = 2  # as in `docker compose up`
# Longer than any size, count or address that people type, and so perhaps a key or an account.
_DIGITS = r"\d{1,12}"
_NUMBER = re.compile(
    rf"[-+]?\.?{_DIGITS}([-.,:x_]{_DIGITS}){{0,7}}(e[-+]?\d\d?)?([kKmMgGtT]i?[bB]?|[sdh%]|ms|min)?"
)
_WORD = re.compile(r"[a-z]{1,16}([-_][a-z]{1,16})?")
_NAME = r"[A-Za-z_][\w.-]{0,63}"
_FLAG = re.compile(rf"--({_NAME})?|-[A-Za-z0]?|-(?!p)[a-z][a-z_-]{{1,15}}|-p(ort|ath|pn)")
# -j4, -Xmx2g and -XX:+UseZGC. After -p, a program may expect its password in the same word.
_FLAG_WITH_NUMBER = re.compile(r"(-[A-Za-oq-z]|-X[a-z]{2,3})(.+)")
_JAVA_SWITCH = re.compile(r"-XX:[-+]\w+")
_SETTING = re.compile(rf"((?:--|-XX:|-(?!p))?{_NAME}=)([^=].*)", re.DOTALL)
_PATH_START = re.compile(r"(\.\.?|~)?/|\.\.?$|[a-z\d_.-]+/[a-z\d_./-]*$")
_FILE_NAME = re.compile(
    r".*\.(py|pyz|ipynb|[cm]?js|ts|sh|jar|rb|pl|php|R|jl|lua|exe|so|txt|log|out|in|dat|csv|tsv"
    r"|jsonl?|ya?ml|toml|ini|cfg|conf|xml|html|md|sql|db|sqlite3?|parquet|arrow|h5|hdf5|nc|np[yz]"
    r"|pt|pth|pkl|ckpt|bin|onnx|safetensors|gguf|pdf|png|jpe?g|wav|mp4|gz|zip|tar|zst|sock|pid)"
)
_PATH_CHARACTERS = re.compile(r"[\w./~+ -]+")
# Base64 has slashes too. What tells it from a path is that about half of its letters are capitals.
_BASE64 = re.compile(r"[A-Za-z\d+/]{16,}")
_LEAST_CAPITALS_SHARE = 0.25
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*t?|(ba|da|z)?sh|java|node|ruby|perl|Rscript|julia")
# Of an interpreter's options, these take no value, so the script may follow.
_SWITCH = re.compile(r"-[bBdEiIOPqsSuvx]+|-server|-ea|-[XD].+|--\S+=.*")
_MODULE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_SERVER = re.compile(r"gunicorn|uvicorn|hypercorn|daphne|granian|waitress-serve")
_APPLICATION = re.compile(rf"{_MODULE.pattern}:\w+(\(\))?")

_LITERAL = re.compile(
    # A literal in which quotes may nest runs to the line's last quote.
    r"""(?P<nested>\b(?:[rR]?[fFtT]|[fFtT][rR])(?=["'][^"']*\{[^}]*["'])|\bR(?="\w*\()|\br\#+)"""
    r"""(?P<first>["']).*["']"""
    r"""|(?P<quote>\"\"\"|'''|["'`])(?P<inside>(?:\\.?|(?!(?P=quote))[^\\])*)(?P<end>(?P=quote)?)"""
)
_OPEN_FROM_ABOVE = re.compile(r"""(?!.*[(=,\[{+%]\s*[a-zA-Z]{0,2}(?:\"\"\"|''')).+?(\"\"\"|''')""")


def _is_path(word: str) -> bool:
    is_random = any(
        sum(map(str.isupper, run)) >= _LEAST_CAPITALS_SHARE * len(run)
        for run in _BASE64.findall(word)
    )
    is_shaped = _PATH_START.match(word) or _FILE_NAME.fullmatch(word)
    return bool(is_shaped and _PATH_CHARACTERS.fullmatch(word)) and not is_random


def _value(word: str) -> str:
    if _NUMBER.fullmatch(word) or all(map(_is_path, word.split(":"))) or not word:
        return word
    scheme = re.match(r"[a-z][a-z\d+]{1,23}://", word)
    return (scheme[0] if scheme else "") + MASK


def harmless_word(word: str) -> str:
    """A flag's name, a number or a path, where nothing around the word says more."""
    if _FLAG.fullmatch(word) or _JAVA_SWITCH.fullmatch(word):
        return word
    if setting := _SETTING.fullmatch(word):
        return setting[1] + _value(setting[2])
    if re.match("-[A-Za-z]", word):
        joined = _FLAG_WITH_NUMBER.fullmatch(word)
        return word if joined and _value(joined[2]) == joined[2] else word[:2] + MASK
    return _value(word)


def harmless_command(words: Sequence[str], programs: Collection[str] = ()) -> list[str]:
    """`programs` are those that the job is known to have run, as a launcher may start them."""
    if words and " " in words[0] and not (words[0].startswith("/") and len(words) > 1):
        return [
            " ".join(harmless_command(words[0].split(), programs)),
            *map(harmless_word, words[1:]),
        ]
    shown: list[str] = []
    program = previous = ""
    subcommands, awaits_script = 0, False
    for word in words:
        name, is_flag = posixpath.basename(word), word.startswith("-")
        is_value = previous.startswith("-") and previous != "--" and "=" not in previous
        is_known = name in programs or _INTERPRETER.fullmatch(name) or _SERVER.fullmatch(name)
        if not shown or (is_known and not is_flag and (word == name or _is_path(word))):
            program, subcommands = name, MOST_SUBCOMMANDS
            awaits_script = bool(_INTERPRETER.fullmatch(name))
            shown.append(word)
        elif (
            awaits_script
            and not is_flag
            and (previous == "-m" or not is_value or _SWITCH.fullmatch(previous))
        ):
            program, subcommands, awaits_script = name, MOST_SUBCOMMANDS, False
            shown.append(word if _MODULE.fullmatch(word) else harmless_word(word))
        elif subcommands and _WORD.fullmatch(word):
            subcommands -= 1
            shown.append(word)
        elif not is_value and _SERVER.fullmatch(program) and _APPLICATION.fullmatch(word):
            shown.append(word)
        else:
            subcommands = 0
            awaits_script &= not (is_value and previous in ("-c", "-e", "-jar")) and (
                is_flag or previous in ("-cp", "-classpath", "--class-path", "-X", "-W")
            )
            shown.append(harmless_word(word))
        previous = word
    return shown


def harmless_mark(name: str) -> str:
    """Its first word, its numbers and paths, and the plain word before each number."""
    words = name.split()
    shown = []
    for index, (word, following) in enumerate(zip(words, [*words[1:], ""], strict=False)):
        is_plain = re.fullmatch(rf"(?i:{_WORD.pattern})([-_:#/]{_DIGITS})*[:,]?", word)
        is_kept = is_plain and (not index or _NUMBER.fullmatch(following.rstrip(",")))
        is_count = re.fullmatch(rf"{_DIGITS}(/{_DIGITS})?[:,]?", word)
        shown.append(word if is_kept or is_count else harmless_word(word))
    return " ".join(shown)


def _emptied(literal: re.Match[str]) -> str:
    if literal["nested"]:
        return f"{literal['nested']}{literal['first']}{MASK}{literal['first']}"
    return literal["quote"] + MASK * bool(literal["inside"]) + literal["end"]


def harmless_source(line: str, file: str) -> str:
    """The code of one line, without its comment or what is inside its string literals."""
    start = ""
    if line.count('"""') + line.count("'''") == 1 and (tail := _OPEN_FROM_ABOVE.match(line)):
        start, line = MASK + tail[1], line[tail.end() :]
    extension = posixpath.splitext(file)[1].lower()
    is_compiled = re.fullmatch(r"\.([ch](c|h|pp|xx|uh?)?|rs|go|java|kt|scala|[jt]s|zig)", extension)
    comment = (
        "!" if re.fullmatch(r"\.f(or|\d\d)?", extension) else "//|/\\*" if is_compiled else "#"
    )
    code = _LITERAL.sub(_emptied, line)
    return start + re.split(rf"(?<!\br)(?:{comment})", code)[0].rstrip()
