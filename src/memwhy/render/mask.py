"""What the page, its summary and the exports may show of a job's own words."""

import dataclasses
import posixpath
import re
import shlex
from collections.abc import Iterable
from typing import Any, TypeVar

from memwhy.masking import harmless
from memwhy.masking.secrets import MASK
from memwhy.model.naming import shell_line
from memwhy.model.recording import Recording
from memwhy.model.roles import MAX_LABEL_CHARS
from memwhy.render.parts import Command, Place

T = TypeVar("T")
_PLAIN = re.compile(r"\(?[A-Z]?[a-z]+:?\)?|[A-Z]{2,4}|\d+")


class NoMask:
    """Shows all that was recorded."""

    def command(self, words: Iterable[str]) -> tuple[str, ...]:
        return tuple(words)

    def source(self, line: str | None, file: str | None) -> str | None:
        return line

    def mark(self, name: str) -> str:
        return name

    def text(self, text: str) -> str:
        """Anything that may quote a process's name or command."""
        return text

    def parts(self, found: T) -> T:
        """A description, or any part or list of parts."""
        return found


def _pieces(command: Iterable[str]) -> set[str]:
    words = " ".join(command).split()
    return {*words, *map(posixpath.basename, words)}


def _masked_name(name: str, given: set[str], shown: set[str]) -> str:
    """A process is named for its program and its script, of the `given` words of its command. But
    a flag's value can pass for a script, and a title that it set for itself can hold anything."""
    hidden = given - shown

    def masked(place: int, word: str) -> str:
        if word.startswith("-"):
            return harmless.harmless_word(word)
        is_cut_short = len(name) >= MAX_LABEL_CHARS and any(x.startswith(word) for x in hidden)
        is_title = given and place == 1 and word not in shown and not _PLAIN.fullmatch(word)
        return MASK if word != "worker" and (word in hidden or is_cut_short or is_title) else word

    return " ".join(word and masked(place, word) for place, word in enumerate(name.split(" ")))


class Mask(NoMask):
    """Shows only what is known to be harmless."""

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
            words = _pieces(process.command), _pieces(masked[process.command])
            quoted |= {x: _masked_name(x, *words) for x in (process.label, process.group)}
        changed = ((old, new) for old, new in quoted.items() if old != new)
        self._replacements = sorted(changed, key=lambda pair: -len(pair[0]))

    def command(self, words: Iterable[str]) -> tuple[str, ...]:
        return tuple(harmless.harmless_command(list(words), self._programs))

    def source(self, line: str | None, file: str | None) -> str | None:
        return line and harmless.harmless_source(line, file or "")

    def mark(self, name: str) -> str:
        return harmless.harmless_mark(name)

    def text(self, text: str) -> str:
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def parts(self, found: Any) -> Any:
        if isinstance(found, str):
            return self.text(found)
        if isinstance(found, list | tuple):
            return type(found)(map(self.parts, found))
        if isinstance(found, Command):
            return Command(found.words, self.command(found.job))
        if not dataclasses.is_dataclass(found) or isinstance(found, type):
            return found
        fields = {name: self.parts(value) for name, value in vars(found).items()}
        if isinstance(found, Place):
            fields["source"] = self.source(found.source, found.file)
        return dataclasses.replace(found, **fields)


def mask_for(is_unmasked: bool, *recordings: Recording) -> NoMask:
    return NoMask() if is_unmasked else Mask(*recordings)
