"""How one trial is started, so that it meets the copies wherever it names the originals."""

import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import memwhy
from memwhy.bisect.isolation.confinement import Confinement, Protection
from memwhy.bisect.isolation.landlock import on_the_way_to
from memwhy.bisect.isolation.links import in_copy, mirror
from memwhy.bisect.isolation.mounts import Mount
from memwhy.bisect.isolation.spellings import paths_in, way_in, with_copies
from memwhy.errors import MemwhyError

MOST_SCRIPT_BYTES = 1 << 20
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
# These are the shell's notes on where it was, and lead to nothing that a job uses.
_NOT_MOVED = ("PWD", "OLDPWD", "_")


@dataclass(frozen=True)
class Stage:
    command: Sequence[str]
    environment: Mapping[str, str]
    folder: Path | None = None
    confinement: Confinement = field(default_factory=Confinement)
    # If there are no mounts: the originals that the trial could still reach, and their copies.
    exposed: Mapping[Path, Path] = field(default_factory=dict)


def words_of(texts: Sequence[str]) -> set[str]:
    return {word for text in texts for word in [text, *re.split(r"[\s=;&|\"'()<>]+", text)] if word}


@dataclass
class Shield:
    """`moves` maps real paths to their copies, or to themselves if they have none."""

    scratch: Path
    protection: Protection
    moves: dict[Path, Path] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    checkout: Path | None = None

    def cover(self, original: Path, copy: Path) -> None:
        self.moves[original.resolve()] = copy
        self.mounts.append((str(copy), str(original.resolve()), True))

    def guard(self, original: Path) -> None:
        """It has no copy, so it may only be read."""
        self.moves[original.resolve()] = original.resolve()
        self.mounts.append((str(original.resolve()), str(original.resolve()), False))

    def moved(self, text: str) -> str:
        result = with_copies(text, {self.scratch: self.scratch} | self.moves, self.checkout)
        is_plain = shlex.quote(str(self.scratch)) == str(self.scratch)
        if result != text and not is_plain and re.search(r"\s", text) and not os.path.exists(text):
            raise MemwhyError(
                f"a shell would misread the path of the copies, {str(self.scratch)!r}. Set "
                "XDG_CACHE_HOME to a folder with a plain name."
            )
        return result

    def _uncovered(self) -> list[Mount]:
        """A copy may cover the search's own files, or the tracer."""
        folders = [Path(each).resolve() for each in memwhy.__path__]
        tracers = [each for each in folders if any(each.glob("libmemwhy*.so"))]
        return [
            (str(each), str(each), each not in tracers)
            for each in (self.scratch.parent, *tracers)
            if in_copy(each, self.moves)
        ]

    def _check_scripts(self, texts: Sequence[str]) -> None:
        words = words_of(texts)
        files = map(os.path.expanduser, sorted({*words, *_MAKEFILES * ("make" in words)}))
        moved = {each: copy for each, copy in self.moves.items() if each != copy}
        environments = {each: copy for each, copy in moved.items() if each != self.checkout}
        for file in filter(os.path.isfile, files):
            is_rewritten = in_copy(Path(file).absolute().parent.resolve(), environments)
            if is_rewritten or os.path.getsize(file) > MOST_SCRIPT_BYTES:
                continue
            text = os.fsdecode(Path(file).read_bytes())
            for steps in () if "\0" in text else paths_in(text):
                step, original = way_in(steps, self.moves) or (None, None)
                if step and original in moved and not (self.checkout and step.is_relative):
                    raise MemwhyError(
                        f"{file} names {step.place}, so a trial would use that and not its copy. "
                        "Pass the path to it in the command, or in a variable."
                    )

    def _originals(self) -> list[Path]:
        """All that mounts would cover, or show read-only."""
        paths = {Path(target) for _, target, _ in self.mounts}
        paths |= {Path(source) for source, _, is_writable in self.mounts if not is_writable}
        return sorted(path for path in paths if not path.is_relative_to(self.scratch))

    def _under_landlock(self, stage: Stage) -> Stage:
        """Nothing can be made directly in a folder above an original. Where that is the temporary
        or the working folder, the trial gets another."""
        originals, folder = self._originals(), stage.folder
        closed, environment = on_the_way_to(originals), dict(stage.environment)
        if Path(tempfile.gettempdir()).resolve() in closed:
            (temporary := self.scratch / "tmp").mkdir(exist_ok=True)
            environment["TMPDIR"] = str(temporary)
        if folder is None and Path.cwd() in closed:
            folder = mirror(Path.cwd(), self.scratch / "here", self.moves)
            environment["PWD"] = str(folder)
        confinement = Confinement((), tuple(map(str, originals)), (str(self.scratch.parent),))
        return Stage(stage.command, environment, folder, confinement, stage.exposed)

    def stage(
        self,
        command: Sequence[str],
        own: Mapping[str, str | None],
        folder: Path | None = None,
    ) -> Stage:
        """`own` are variables that the trial gets as they are, or with None does not get."""
        moved = {k: v if k in _NOT_MOVED else self.moved(v) for k, v in os.environ.items()}
        # The user's folders would gain caches. And a cache from a commit that was checked out in
        # the same second would pass for this one's.
        moved["PYTHONDONTWRITEBYTECODE"] = "1"
        environment = {k: v for k, v in {**moved, **own}.items() if v is not None}
        words = [self.moved(word) for word in command]
        if self.protection is Protection.MOUNTS:
            return Stage(
                words, environment, folder, Confinement((*self.mounts, *self._uncovered()))
            )
        self._check_scripts(command)
        stage = Stage(words, environment, folder, exposed={self.scratch: self.scratch} | self.moves)
        return self._under_landlock(stage) if self.protection is Protection.LANDLOCK else stage
