"""Reads package versions from `pip freeze`, `pip list`, `conda list` and conda's own files."""

import re

from memwhy.masking.secrets import mask_text
from memwhy.model.recording import UNKNOWN_VERSION
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.text import Block, Line

_NAME = r"([A-Za-z0-9_][\w.-]*)"
_VERSION = r"(v?\d[\w.!+*-]*)"
_PINNED = re.compile(rf"(?:- )?{_NAME}(?:\[[\w, -]*\])? ?===? ?{_VERSION}(?: ?[;#\\].*)?")
_CONDA_PINNED = re.compile(rf"(?:- )?(?:[\w/-]+::)?{_NAME}={_VERSION}(=\S+)?(?: #.*)?")
_DIRECT = re.compile(rf"{_NAME} @ (\S+)|-e \S+[#&]egg={_NAME}\S*")
_LOOSE = re.compile(rf"- (?:[\w/-]+::)?{_NAME}(?: ?[<>~!].*)?")
_ARCHIVE = re.compile(r"\w+://\S+/([^/]+)-([^/-]+)-[^/-]+\.(?:conda|tar\.bz2)(?:#\S+)?")
_ROW = re.compile(rf"{_NAME} {_VERSION}((?: \S+){{0,2}})")
_HEADER = re.compile(r"(?i)(package) version\b|(?:# ?)?name version (build)|(\w+):(?: |$)")
_TYPED = re.compile(r"(pip|conda|mamba) list", re.IGNORECASE)
_IN_FILE_NAME = re.compile(r"/[^/]+?-(\d[\w.!+%]*?)(?:-[^/]+\.whl|\.tar\.gz|\.zip)")


def _package(line: Line, table: str) -> tuple[str, str, bool] | None:
    """Return (name, version, is_conda) for a package line. `table` is a word of the last header."""
    text, is_listed = line.whole, table in ("package", "build", "dependencies")
    if pinned := _PINNED.fullmatch(text):
        return pinned[1], pinned[2], False
    if pinned := _CONDA_PINNED.fullmatch(text):  # with no build, it may be a shell's variable
        return (pinned[1], pinned[2], True) if pinned[3] or table == "dependencies" else None
    if direct := _DIRECT.fullmatch(text):
        named = _IN_FILE_NAME.search(direct[2] or "")
        version = named[1].replace("%2B", "+") if named else UNKNOWN_VERSION
        return direct[1] or direct[3], version, False
    if archive := _ARCHIVE.fullmatch(text):
        return archive[1], archive[2], True
    if table == "dependencies" and (loose := _LOOSE.fullmatch(text)):
        return loose[1], UNKNOWN_VERSION, True
    if (row := _ROW.fullmatch(text)) and (is_listed or line.above(_TYPED)):
        return row[1], row[2], table == "build" and "pypi" not in row[3]
    return None


@reader(Phase.PACKAGES)
def read(block: Block, parsed: Parsed) -> None:
    table = ""
    for line in block:
        if header := _HEADER.match(line.whole):
            table = header[header.lastindex or 0].lower()
            if not header[3] or table == "dependencies":
                line.take()
        elif line.at not in block.text.prose and (package := _package(line, table)):
            name, version, is_conda = package
            (parsed.conda if is_conda else parsed.pip)[name] = mask_text(version)
            line.take()
