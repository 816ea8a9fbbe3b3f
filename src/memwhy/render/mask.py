"""Hides possible secrets in output that is meant to be shared: the page, its summary and the
exports.

Secrets can be in commands, process names, source lines and the names of marks.
"""

import dataclasses
import posixpath
import re
import shlex
from collections.abc import Iterable
from typing import Any, TypeVar

from memwhy import runtimes
from memwhy.masking import harmless
from memwhy.masking.secrets import MASK
from memwhy.model.naming import shell_line
from memwhy.model.recording import Recording
from memwhy.model.roles import MAX_LABEL_CHARS
from memwhy.render.parts import Command, SourceLine

T = TypeVar("T")
# Words that cannot be secrets: ordinary words, short acronyms and numbers.
_PLAIN_WORD = re.compile(r"\(?[A-Z]?[a-z]+:?\)?|[A-Z]{2,4}|\d+")


class NoMask:
    """The mask for `--no-mask`, which returns everything unchanged. See `Mask` for the methods."""

    def command(self, words: Iterable[str]) -> tuple[str, ...]:
        return tuple(words)

    def source(self, line: str | None, file: str | None) -> str | None:
        return line

    def mark(self, name: str) -> str:
        return name

    def text(self, text: str) -> str:
        return text

    def parts(self, value: T) -> T:
        return value


def _command_words(command: Iterable[str]) -> set[str]:
    """Return the words of a command, and the base name of each."""
    words = " ".join(command).split()
    return {*words, *map(posixpath.basename, words)}


def _masked_name(name: str, given: set[str], shown: set[str]) -> str:
    """Return a process's name, with any word that may be a secret masked.

    `given` has the words of its command, and `shown` those that are left once that is masked. A
    name is made from the program and its script. But a flag's value can be mistaken for a script,
    and a title that the process set for itself can hold anything.
    """
    hidden = given - shown

    def masked(index: int, word: str) -> str:
        if word.startswith("-"):
            return harmless.harmless_word(word)
        is_cut_short = len(name) >= MAX_LABEL_CHARS and any(
            each.startswith(word) for each in hidden
        )
        is_title = given and index == 1 and word not in shown and not _PLAIN_WORD.fullmatch(word)
        return MASK if word != "worker" and (word in hidden or is_cut_short or is_title) else word

    return " ".join(word and masked(index, word) for index, word in enumerate(name.split(" ")))


class Mask:
    """Masks everything from these recordings that is not known to be harmless."""

    def __init__(self, *recordings: Recording) -> None:
        recordings = tuple(run for each in recordings for run in (each, *each.pasted.others))
        processes = [process for each in recordings for process in each.processes.values()]
        self._programs = {posixpath.basename(p.command[0]) for p in processes if p.command}
        commands = {each.command for each in recordings} | {each.command for each in processes}
        masked = {words: self.command(words) for words in commands}
        quoted = {
            join(words): join(shown)
            for words, shown in masked.items()
            for join in (" ".join, shlex.join, shell_line)
        }
        for process in processes:
            words = _command_words(process.command), _command_words(masked[process.command])
            quoted |= {each: _masked_name(each, *words) for each in (process.label, process.group)}
        changed = ((old, new) for old, new in quoted.items() if old != new)
        # The longest come first, so that a name inside a command is not replaced ahead of that
        # command.
        self._replacements = sorted(changed, key=lambda pair: -len(pair[0]))

    def command(self, words: Iterable[str]) -> tuple[str, ...]:
        """Return the command with the values of its flags masked."""
        return tuple(harmless.harmless_command(list(words), self._programs, runtimes.INTERPRETERS))

    def source(self, line: str | None, file: str | None) -> str | None:
        """Return a source line with the insides of its strings masked."""
        return line and harmless.harmless_source(line, file or "")

    def mark(self, name: str) -> str:
        """Return the masked name of a `memwhy.mark`."""
        return harmless.harmless_mark(name)

    def text(self, text: str) -> str:
        """Return any text with the commands and process names that it quotes masked."""
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def parts(self, value: Any) -> Any:
        """Return a masked copy of a description, a part, or a list of either."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.parts, value))
        if isinstance(value, Command):
            return Command(value.words, self.command(value.job))
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        fields = {name: self.parts(field) for name, field in vars(value).items()}
        if isinstance(value, SourceLine):
            fields["source"] = self.source(value.source, value.file)
        return dataclasses.replace(value, **fields)


AnyMask = Mask | NoMask


def mask_for(is_unmasked: bool, *recordings: Recording) -> AnyMask:
    return NoMask() if is_unmasked else Mask(*recordings)
