"""Masks the likely secrets in a command line, before it is recorded or shown."""

import posixpath
import re
from collections.abc import Sequence

from memwhy.masking.harmless import is_path
from memwhy.masking.secrets import MASK, SECRET_FLAG, SECRET_SETTING, mask_and_cut

MAX_COMMAND_CHARS = 4096
# These take a password or a key in some programs, and a port, a path or a number in others.
_AMBIGUOUS_FLAGS = ("-p", "-P", "--key", "--pw")
# Where `-p` is known to take a folder, a package, a partition, a process or nothing.
_PLAIN_P_PROGRAMS = re.compile(
    r"mkdir|cp|install|rsync|tar|time|xargs|ps|gdb|strace|perf|taskset|git|make|cargo|pytest|uvx?"
    r"|npx|perl|ruby|(ba|da|z)?sh|conda|(micro)?mamba|srun|sbatch|salloc|systemd-run"
)
# A port, a port mapping, or a small number. Six digits in a row are more likely a PIN.
_PORT_OR_NUMBER = re.compile(r"(localhost:|\[[\da-f:]+\]:|:)?\d{1,5}([-.,:]+\d{1,5})*(/(tcp|udp))?")
_WORD_IN_TEXT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|])+""")
# The program is looked for among this many words before a flag.
_MAX_WORDS_BACK = 16


def _p_takes_no_password(before: Sequence[str]) -> bool:
    """True if the program is one whose `-p` takes no password. `before` are the words before the
    `-p`, and the nearest that is no flag or number is taken for the program."""
    names = (word for word in reversed(before) if not re.match(r"-|\d+$", word))
    return bool(_PLAIN_P_PROGRAMS.fullmatch(posixpath.basename(next(names, ""))))


def _is_ambiguous_secret(before: Sequence[str], flag: str, value: str) -> bool:
    """True if `flag` is one that may take a password, and `value` is no port, number or path."""
    if flag not in _AMBIGUOUS_FLAGS or not value or value.startswith("-"):
        return False
    if _PORT_OR_NUMBER.fullmatch(value) or is_path(value):
        return False
    return flag.lower() != "-p" or not _p_takes_no_password(before)


def _mask_by_flag(before: Sequence[str], word: str) -> str | None:
    """Return `word` masked if its own flag or the words `before` it mark it as a secret, and else
    None."""
    previous = before[-1] if before else ""
    flag, _, value = word.partition("=")
    if _is_ambiguous_secret(before[:-1], previous, word.strip("\"'")):
        return MASK
    if _is_ambiguous_secret(before, flag, value.strip("\"'")):
        return f"{flag}={MASK}"
    programs = (posixpath.basename(each) for each in before)
    if re.match("-p.", word) and any(name.startswith(("mysql", "mariadb")) for name in programs):
        return f"-p{MASK}"
    return None


def _mask_inner_command(text: str) -> str:
    """Mask the flags in a word that is itself a command, as after `sh -c` or in a process title."""
    before: list[str] = []

    def masked(found: re.Match[str]) -> str:
        shown = _mask_by_flag(before[-_MAX_WORDS_BACK:], found[0])
        before.append(found[0])
        return shown or found[0]

    return _WORD_IN_TEXT.sub(masked, text) if " -" in text else text


def _mask_word(before: Sequence[str], word: str) -> str:
    previous = before[-1] if before else ""
    if SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
        return MASK
    if setting := SECRET_SETTING.fullmatch(word):
        return setting[1] + MASK
    user, _, password = word.partition(":")
    is_login = user and "/" not in user and password and not password.isdecimal()
    if previous in ("-u", "--user") and is_login:
        return f"{user}:{MASK}"
    return _mask_by_flag(before, word) or _mask_inner_command(mask_and_cut(word, MAX_COMMAND_CHARS))


def mask_command(words: Sequence[str]) -> list[str]:
    """Return the command with its secrets masked, and then cut to MAX_COMMAND_CHARS in all."""
    masked, room_chars = [], MAX_COMMAND_CHARS
    for index, word in enumerate(words):
        before = [*words[: min(1, index)], *words[max(1, index - _MAX_WORDS_BACK) : index]]
        masked.append(_mask_word(before, word)[:room_chars])
        room_chars -= len(masked[-1]) + 1
        if room_chars <= 0:
            break
    return masked
