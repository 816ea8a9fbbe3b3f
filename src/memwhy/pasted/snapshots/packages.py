"""`pip freeze`, `pip list`, `conda list`, and conda's environment and explicit files."""

import re

from memwhy.masking.secrets import mask_text
from memwhy.model.recording import UNKNOWN_VERSION
from memwhy.pasted.evidence import Reader

_NAME = r"([A-Za-z0-9_][\w.-]*)"
_VERSION = r"(v?\d[\w.!+*-]*)"
_PINNED = re.compile(rf"(?:- )?{_NAME}(?:\[[\w, -]*\])? ?===? ?{_VERSION}(?: ?[;#\\].*)?")
_CONDA_PINNED = re.compile(rf"(?:- )?(?:[\w/-]+::)?{_NAME}={_VERSION}(=\S+)?(?: #.*)?")
_DIRECT = re.compile(rf"{_NAME} @ (\S+)|-e \S+[#&]egg={_NAME}\S*")
_LOOSE = re.compile(rf"- (?:[\w/-]+::)?{_NAME}(?: ?[<>~!].*)?")
_ARCHIVE = re.compile(r"\w+://\S+/([^/]+)-([^/-]+)-[^/-]+\.(?:conda|tar\.bz2)(?:#\S+)?")
_ROW = re.compile(rf"{_NAME} {_VERSION}((?: \S+){{0,2}})")
_TYPED = re.compile(r"(pip|conda|mamba) list", re.IGNORECASE)
_IN_FILE_NAME = re.compile(r"/[^/]+?-(\d[\w.!+%]*?)(?:-[^/]+\.whl|\.tar\.gz|\.zip)")


class Packages(Reader):
    def begin(self) -> None:
        self._table: str | None = None  # pip, conda or dependencies

    def _add(self, name: str, version: str, is_conda: bool) -> None:
        self.evidence.facts += 1
        (self.evidence.conda if is_conda else self.evidence.pip)[name] = mask_text(version)

    def _take_heading(self, text: str) -> bool:
        if re.match(r"package version\b", text):
            self._table = "pip"
        elif re.match(r"(# ?)?name version build", text):
            self._table = "conda"
        elif re.fullmatch(r"\w+:( .*)?", text):
            self._table = "dependencies" if text == "dependencies:" else None
            return self._table is not None
        else:
            return False
        return True

    def take(self, line: str) -> bool:
        if self._take_heading(line.lower()):
            return True
        if pinned := _PINNED.fullmatch(line):
            self._add(pinned[1], pinned[2], is_conda=False)
        elif pinned := _CONDA_PINNED.fullmatch(line):
            if not pinned[3] and self._table != "dependencies":
                return False  # it may be a shell's variable
            self._add(pinned[1], pinned[2], is_conda=True)
        elif direct := _DIRECT.fullmatch(line):
            named = _IN_FILE_NAME.search(direct[2] or "")
            version = named[1].replace("%2B", "+") if named else UNKNOWN_VERSION
            self._add(direct[1] or direct[3], version, is_conda=False)
        elif archive := _ARCHIVE.fullmatch(line):
            self._add(archive[1], archive[2], is_conda=True)
        elif self._table == "dependencies" and (loose := _LOOSE.fullmatch(line)):
            self._add(loose[1], UNKNOWN_VERSION, is_conda=True)
        elif (row := _ROW.fullmatch(line)) and (self._table or self.text.typed(_TYPED)):
            self._add(row[1], row[2], self._table == "conda" and "pypi" not in row[3])
        else:
            return False
        return True
