"""Works out how one trial is started, so that it gets the copies and cannot change the originals.

The kernel does the protecting: a mount namespace shows each copy at its original's path, or else
Landlock makes the originals read-only. Paths in the command and its variables are also rewritten,
to send the trial to the right code: see `shell_paths` for why the kernel cannot do that alone.
"""

import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import memwhy
from memwhy.bisect.isolation.confinement import Confinement, Protection
from memwhy.bisect.isolation.landlock import ancestors_of
from memwhy.bisect.isolation.links import in_copy, mirror
from memwhy.bisect.isolation.mounts import Mount
from memwhy.bisect.isolation.shell_paths import last_entry, paths_in, with_copies
from memwhy.errors import MemwhyError

# A larger file is taken for data, and is not searched for the originals' paths.
MOST_SCRIPT_BYTES = 1 << 20
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
# The shell keeps these variables for itself. They lead to nothing that a job uses.
_NOT_REDIRECTED = ("PWD", "OLDPWD", "_")


@dataclass(frozen=True)
class TrialSetup:
    """All that is needed to start one trial: its command, variables, folder and confinement."""

    command: Sequence[str]
    environment: Mapping[str, str]
    folder: Path | None = None
    confinement: Confinement = field(default_factory=Confinement)
    # If there are no mounts: the originals that the trial could still reach, and their copies.
    exposed: Mapping[Path, Path] = field(default_factory=dict)


def words_of(texts: Sequence[str]) -> set[str]:
    """Return each text, and each word that a shell might split it into."""
    return {word for text in texts for word in [text, *re.split(r"[\s=;&|\"'()<>]+", text)] if word}


@dataclass
class Sandbox:
    """Collects the originals and their copies, and then makes the `TrialSetup` of a trial.

    `redirects` maps each original's real path to its copy, or to itself if it has none. `scratch`
    is the folder that holds the copies.
    """

    scratch: Path
    protection: Protection
    redirects: dict[Path, Path] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    checkout: Path | None = None

    def cover(self, original: Path, copy: Path) -> None:
        """Show `copy` in place of `original`."""
        self.redirects[original.resolve()] = copy
        self.mounts.append((str(copy), str(original.resolve()), True))

    def protect(self, original: Path) -> None:
        """Make an original that has no copy read-only."""
        self.redirects[original.resolve()] = original.resolve()
        self.mounts.append((str(original.resolve()), str(original.resolve()), False))

    def redirected(self, text: str) -> str:
        """Return a word or a shell command, with its paths into originals changed to the copies."""
        result = with_copies(text, {self.scratch: self.scratch} | self.redirects, self.checkout)
        is_plain = shlex.quote(str(self.scratch)) == str(self.scratch)
        if result != text and not is_plain and re.search(r"\s", text) and not os.path.exists(text):
            raise MemwhyError(
                f"a shell would misread the path of the copies, {str(self.scratch)!r}. Set "
                "XDG_CACHE_HOME to a folder with a plain name."
            )
        return result

    def _hidden_own_files(self) -> list[Mount]:
        """Return mounts that show the search's files and the tracer, where a copy hides them."""
        folders = [Path(each).resolve() for each in memwhy.__path__]
        tracers = [each for each in folders if any(each.glob("libmemwhy*.so"))]
        return [
            (str(each), str(each), each not in tracers)
            for each in (self.scratch.parent, *tracers)
            if in_copy(each, self.redirects)
        ]

    def _check_scripts(self, texts: Sequence[str]) -> None:
        """Refuse a command whose script or makefile names an original.

        Without mounts the trial would run the original, and every trial would measure the same
        code.
        """
        words = words_of(texts)
        if "make" in words:
            words.update(_MAKEFILES)
        files = map(os.path.expanduser, sorted(words))
        copied = {each: copy for each, copy in self.redirects.items() if each != copy}
        environments = {each: copy for each, copy in copied.items() if each != self.checkout}
        for file in filter(os.path.isfile, files):
            is_rewritten = in_copy(Path(file).absolute().parent.resolve(), environments)
            if is_rewritten or os.path.getsize(file) > MOST_SCRIPT_BYTES:
                continue
            text = os.fsdecode(Path(file).read_bytes())
            for parts in () if "\0" in text else paths_in(text):
                part, original = last_entry(parts, self.redirects) or (None, None)
                if part and original in copied and not (self.checkout and part.is_relative):
                    raise MemwhyError(
                        f"{file} names {part.place}, so a trial would use that and not its copy. "
                        "Pass the path to it in the command, or in a variable."
                    )

    def _originals(self) -> list[Path]:
        """Return every path that mounts would have covered or shown read-only."""
        paths = {Path(target) for _, target, _ in self.mounts}
        paths |= {Path(source) for source, _, is_writable in self.mounts if not is_writable}
        return sorted(path for path in paths if not path.is_relative_to(self.scratch))

    def _under_landlock(self, setup: TrialSetup) -> TrialSetup:
        """Return the setup with Landlock rules that protect the originals.

        Landlock then lets nothing be made directly in a folder above an original. Where that is the
        temporary or the working folder, the trial gets another.
        """
        originals, folder = self._originals(), setup.folder
        closed, environment = ancestors_of(originals), dict(setup.environment)
        if Path(tempfile.gettempdir()).resolve() in closed:
            (temporary := self.scratch / "tmp").mkdir(exist_ok=True)
            environment["TMPDIR"] = str(temporary)
        if folder is None and Path.cwd() in closed:
            folder = mirror(Path.cwd(), self.scratch / "here", self.redirects)
            environment["PWD"] = str(folder)
        confinement = Confinement((), tuple(map(str, originals)), (str(self.scratch.parent),))
        return TrialSetup(setup.command, environment, folder, confinement, setup.exposed)

    def setup(
        self,
        command: Sequence[str],
        overrides: Mapping[str, str | None],
        folder: Path | None = None,
    ) -> TrialSetup:
        """Return how to run `command` in `folder`, or else in the working folder.

        The trial gets the variables in `overrides` as they are, with no rewriting. A value of None
        unsets one.
        """
        inherited = {
            k: v if k in _NOT_REDIRECTED else self.redirected(v) for k, v in os.environ.items()
        }
        # Bytecode caches would litter the user's folders. And Python would accept the cache of
        # another commit that was checked out in the same second.
        inherited["PYTHONDONTWRITEBYTECODE"] = "1"
        environment = {k: v for k, v in {**inherited, **overrides}.items() if v is not None}
        words = [self.redirected(word) for word in command]
        if self.protection is Protection.MOUNTS:
            return TrialSetup(
                words, environment, folder, Confinement((*self.mounts, *self._hidden_own_files()))
            )
        self._check_scripts(command)
        setup = TrialSetup(
            words, environment, folder, exposed={self.scratch: self.scratch} | self.redirects
        )
        return self._under_landlock(setup) if self.protection is Protection.LANDLOCK else setup
