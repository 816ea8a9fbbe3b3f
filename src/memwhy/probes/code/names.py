"""The check that every name from a Python program passes before it is recorded.

`type`, `namedtuple`, `setattr`, `globals()` and `exec` all make names out of the job's data. So a
name is recorded only if each of its words is written in the program's code.
"""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

MAX_FILE_BYTES = 8 << 20
# Underscores at a word's ends are left out, and two in a row split it. A private attribute's
# mangled name, `_Class__name`, then consists of two words that the source has.
_WORD = re.compile(r"[^\W_]+(?:_[^\W_]+)*")
_NAME = re.compile(r"[\w -~]+")
# The interpreter makes its own names from these, so no source needs to have them.
_INTERPRETER_WORDS = frozenset(
    _WORD.findall(
        "<module> <lambda> <locals> <genexpr> <listcomp> <dictcomp> <setcomp> <string> __main__ "
        "__mp_main__ builtins __init__ __new__ __annotate__ __warningregistry__"
    )
)
_SOURCE_SUFFIXES = (".py", ".pyw", ".wsgi", ".cgi", ".fcgi", ".tac")
_COMPILED_SUFFIXES = (".pyc", ".so")
# Code that a person wrote, and that has no file: a prompt, a cell, or what a cluster sent.
_FILELESS = re.compile(
    r"<(stdin|console|python-input|ipython-input|command-\d|dynamic-code|frozen )"
)
_INLINE_FLAG = re.compile(r"-[bBdEiIOPqsSuvx]*c")

Words = frozenset[str]


def words_in(text: str) -> Words:
    return frozenset(_WORD.findall(text))


def is_python_source(path: str) -> bool:
    """Whether a file is Python, as far as its name or its first line tells."""
    if path.endswith(_SOURCE_SUFFIXES):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return bool(re.match(rb"#!.*\b(python|uv run)", file.readline(256)))
    except OSError:
        return False


def is_written_by_hand(file: str) -> bool:
    """True if code with this `co_filename` was written by a person, so that its names can be
    trusted with no source to check them against."""
    return file.endswith(_SOURCE_SUFFIXES) or bool(_FILELESS.match(file))


def words_in_file(path: str) -> Words:
    """Return the words of a Python module, and none for other files: a template or a settings file
    holds data."""
    if not (os.path.isfile(path) and (path.endswith(_COMPILED_SUFFIXES) or is_python_source(path))):
        return frozenset()
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return words_in(file.read(MAX_FILE_BYTES))
    except OSError:
        return frozenset()


def words_in_command(command: Sequence[str]) -> Words:
    """Return the words of the code after `python -c`. The other arguments are the job's data."""
    pairs = pairwise(command)
    return words_in(next((code for flag, code in pairs if _INLINE_FLAG.fullmatch(flag)), ""))


def is_from_code(name: str, vocabularies: Iterable[Words]) -> bool:
    """Whether each word of `name` is in one of the vocabularies, which are read only as needed."""
    if not _NAME.fullmatch(name):
        return False
    missing = words_in(name) - _INTERPRETER_WORDS
    for words in vocabularies if missing else ():
        if not (missing := missing - words):
            break
    return not missing
