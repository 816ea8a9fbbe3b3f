"""Asks uv which package indexes it would use, so that memwhy never interprets uv's settings.

`--show-settings` prints the result of merging uv's variables and its project, user and system
files. The text is Rust's debug format, which uv does not promise to keep. So every field that is
needed must be found in it, or the search stops: a guess could send a private package's name to a
public index.
"""

import os
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from memwhy.bisect.tools import TrialError, output_tail, run_uv

PYPI = "https://pypi.org/simple"
# uv prints this in place of a password or a token.
MASK = "****"


@dataclass(frozen=True)
class Index:
    """A place that offers packages."""

    url: str
    name: str | None = None
    is_flat: bool = False  # a page or a folder of files, as for --find-links
    is_default: bool = False  # takes the place of PyPI, and is asked last
    is_explicit: bool = False  # serves only the packages that are pinned to it
    ignored_statuses: tuple[int, ...] = ()  # HTTP statuses that mean "no such package" here

    @property
    def login(self) -> tuple[str, str] | None:
        """The user and password in UV_INDEX_<NAME>_USERNAME and _PASSWORD, if either is set."""
        stem = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", (self.name or "").upper())
        user, password = (os.environ.get(f"{stem}_{part}", "") for part in ("USERNAME", "PASSWORD"))
        return (user, password) if self.name and (user or password) else None


@dataclass(frozen=True)
class UvSettings:
    """The settings that `uv pip install` would use in the working folder."""

    indexes: list[Index]  # by priority, without PyPI unless a setting names it
    links: list[Index]  # from `find-links`
    no_index: bool
    stops_at_first: bool  # the first index that has a package is the last to be asked
    insecure_hosts: list[str]


def _field(pattern: str, text: str) -> str:
    """Return the pattern's group. Raises `TrialError` if uv's output has no such field."""
    if match := re.search(pattern, text):
        return match[1]
    raise TrialError("this release of uv prints them in a form that memwhy does not know")


def _parse_index(text: str) -> Index:
    is_local = _field(r'scheme:"(\w+)"', text) == "file"
    name = _field(r'^name:(None|Some\(IndexName\("[^"]*")', text)
    ignored = _field(r"ignore_error_codes:(None|Some\(\[[^]]*)", text)
    return Index(
        # A path as given may be relative to the file that gave it.
        url="file://" + _field(r'\bpath:"([^"]*)"', text)
        if is_local
        else _field(r'given:Some\("([^"]*)"', text),
        name=None if name == "None" else name.split('"')[1],
        is_flat=_field(r"\bformat:(Simple|Flat)", text) == "Flat",
        is_default=_field(r"\bdefault:(true|false)", text) == "true",
        is_explicit=_field(r"\bexplicit:(true|false)", text) == "true",
        ignored_statuses=tuple(map(int, re.findall(r"\d+", ignored))),
    )


def _parse_indexes(text: str) -> list[Index]:
    """Parse a list of indexes. Of several with one name, uv uses only the first."""
    entries = _field(r"^(Index\{.*|)$", text).split("Index{")[1:]
    by_name: dict[str, Index] = {}
    for index in map(_parse_index, entries):
        by_name.setdefault(index.name or repr(index), index)
    return list(by_name.values())


def parse(printed: str) -> UvSettings:
    """Parse the output of `uv pip install --show-settings`. URLs may still hold a `MASK`."""
    text = re.sub(r"\n *|(?<=:) | (?=\{)", "", printed)
    insecure = _field(r"allow_insecure_host:\[(.*?)\],", text)
    hosts = re.findall(r'host:"([^"]*)",port:(?:Some\((\d+))?', insecure)
    return UvSettings(
        indexes=_parse_indexes(_field(r"\bindexes:\[(.*?)\],flat_index:", text)),
        links=_parse_indexes(_field(r"\bflat_index:\[(.*?)\],no_index:", text)),
        no_index=_field(r"\bno_index:(true|false)", text) == "true",
        stops_at_first=_field(r"\bindex_strategy:(\w+)", text) == "FirstIndex",
        insecure_hosts=[f"{host}:{port}" if port else host for host, port in hosts]
        + (["*"] if "Wildcard" in insecure else []),
    )


def _urls_with_logins(variables: Mapping[str, str]) -> list[str]:
    """Return the URLs as uv writes them at the top of a requirements file, with nothing masked."""
    with tempfile.TemporaryDirectory() as folder:
        # Without `-o`, uv would overwrite any `output-file` that the user's settings name.
        output = Path(folder, "requirements.txt")
        flags = ["--offline", "--emit-index-url", "--emit-find-links", "--python", sys.executable]
        run_uv(["pip", "compile", "-q", *flags, "-o", str(output), os.devnull], variables)
        return re.findall(r"^--[\w-]+ (.+)", output.read_text(), re.MULTILINE)


def _unmasked(index: Index, urls: list[str]) -> Index:
    pattern = "[^/]*".join(map(re.escape, index.url.split(MASK)))
    return replace(index, url=next((url for url in urls if re.fullmatch(pattern, url)), index.url))


def ask_uv(variables: Mapping[str, str]) -> UvSettings:
    """Return uv's settings, with `variables` added to its environment. No index is contacted.

    Raises `TrialError` if uv cannot read its settings.
    """
    flags = ["--show-settings", "--dry-run", "--offline", "-r", os.devnull]
    result = run_uv(["pip", "install", *flags], variables)
    # uv only warns of a mistake in pyproject.toml, and then goes on with PyPI for an index.
    if b"Failed to parse" in result.stderr:
        raise TrialError(f"uv cannot parse pyproject.toml: {output_tail(result.stderr)}")
    settings = parse(result.stdout.decode())
    if not any(MASK in index.url for index in (*settings.indexes, *settings.links)):
        return settings
    urls = _urls_with_logins(variables)
    return replace(
        settings,
        indexes=[_unmasked(index, urls) for index in settings.indexes],
        links=[_unmasked(link, urls) for link in settings.links],
    )
