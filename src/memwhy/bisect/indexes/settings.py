"""Reads uv's and pip's index settings into the order in which uv will ask.

uv does the installing, and reads its own settings. It is told pip's, which fill in what those
leave open.
"""

import configparser
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from memwhy.errors import MemwhyError
from memwhy.masking.secrets import mask_text

PYPI = "https://pypi.org/simple"
# In uv's order, and whether each gives the default index. They all come before its files.
_VARIABLES = {
    "UV_DEFAULT_INDEX": True,
    "UV_INDEX": False,
    "UV_EXTRA_INDEX_URL": False,
    "UV_INDEX_URL": True,
}

# A table of uv's settings, and the folder that its relative paths start in.
_Table = tuple[dict[str, Any], Path]


@dataclass(frozen=True)
class Index:
    url: str
    name: str | None = None
    is_flat: bool = False  # a page or a folder of files, as for --find-links
    is_default: bool = False
    is_explicit: bool = False
    ignored_statuses: tuple[int, ...] = ()

    @property
    def login(self) -> tuple[str, str] | None:
        stem = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", (self.name or "").upper())
        user, password = (os.environ.get(f"{stem}_{part}", "") for part in ("USERNAME", "PASSWORD"))
        return (user, password) if self.name and (user or password) else None


@dataclass(frozen=True)
class Indexes:
    ordered: list[Index]
    links: list[Index]
    pinned: dict[str, Index]  # packages that come from one index and no other
    stops_at_first: bool
    trusted: list[str]
    certificate: str | None
    is_offline: bool
    for_uv: dict[str, str]

    def project(self, requirement: str, others: Iterable[str]) -> str:
        """A pyproject.toml that needs `requirement`: only there can uv be told of pins."""
        needs = [requirement, *(name for name in others if name in self.pinned)]
        lines = ['[project]\nname = "trial"\nversion = "0"', f"dependencies = {json.dumps(needs)}"]
        lines.append("[tool.uv.sources]")
        lines += [f'"{name}" = {{ index = "{each.name}" }}' for name, each in self.pinned.items()]
        for each in set(self.pinned.values()):
            lines += ["[[tool.uv.index]]", f'name = "{each.name}"', f"url = {json.dumps(each.url)}"]
            lines += ["explicit = true", *['format = "flat"'] * each.is_flat]
        return "\n".join(lines)


def _config_folders() -> list[Path]:
    """The one that counts most comes first."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"), *map(Path, shared)]


def _pip_settings(prefix: Path) -> dict[str, str]:
    named = os.environ.get("PIP_CONFIG_FILE", "")
    own, *shared = (folder / "pip/pip.conf" for folder in _config_folders())
    users = [] if os.path.isfile(named) else [Path.home() / ".pip/pip.conf", own]
    files = [*shared, "/etc/pip.conf", *users, prefix / "pip.conf", named]
    parser = configparser.RawConfigParser()
    parser.read(map(str, files) if named != os.devnull else [], encoding="utf-8-sig")
    pairs = [
        pair for name in ("global", "install") if name in parser for pair in parser.items(name)
    ]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}


def _uv_table(file: Path) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    table = tomllib.loads(file.read_text("utf-8-sig"))
    return table.get("tool", {}).get("uv") if file.name == "pyproject.toml" else table


def _projects() -> list[_Table]:
    """The nearest project, and the workspace that it is in."""
    folders = Path.cwd(), *Path.cwd().parents
    found = [(_uv_table(each / "pyproject.toml") or {}, each) for each in folders]
    found = [(table, folder) for table, folder in found if (folder / "pyproject.toml").is_file()]
    return [*found[:1], *(each for each in found[1:2] if "workspace" in each[0])]


def _uv_tables() -> list[_Table]:
    """The one that counts most comes first: the project's, the user's, and the system's."""

    def first(files: Iterable[Path]) -> list[_Table]:
        return [(table, each.parent) for each in files if (table := _uv_table(each)) is not None][
            :1
        ]

    if named := os.environ.get("UV_CONFIG_FILE"):
        tables = first([Path(named).absolute()])
    elif _is_on(os.environ.get("UV_NO_CONFIG")):
        tables = []
    else:
        start = [Path.cwd(), *(folder for _, folder in _projects())][-1]
        names = ("uv.toml", "pyproject.toml")
        own, *shared = (folder / "uv/uv.toml" for folder in _config_folders())
        tables = first(folder / name for folder in (start, *start.parents) for name in names)
        tables += first([own]) + first([*shared, Path("/etc/uv/uv.toml")])
    return [(table.get("pip", {}), folder) for table, folder in tables] + tables


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _url(text: str, folder: Path) -> str:
    return text if "://" in text else (folder / os.path.expanduser(text)).absolute().as_uri()


def _defined(tables: Iterable[_Table]) -> Iterator[Index]:
    for table, folder in tables:
        for each in table.get("index", ()):
            yield Index(
                *(_url(each["url"], folder), each.get("name"), each.get("format") == "flat"),
                is_default=each.get("default", False),
                is_explicit=each.get("explicit", False),
                ignored_statuses=tuple(each.get("ignore-error-codes", ())),
            )


def _from_variable(variable: str, defined: Mapping[str | None, Index]) -> Iterator[Index]:
    """Each is a URL or a path, which may follow `name=`, or the name of one that is defined."""
    for word in os.environ.get(variable, "").split():
        name, url = re.fullmatch(r"(?:([\w.-]+)=)?(.*)", word).groups()  # type: ignore[union-attr]
        if url in defined and not os.path.exists(url):
            name, url = url, defined[url].url
        yield Index(_url(url, Path.cwd()), name, is_default=_VARIABLES[variable])


def _pinned(defined: Mapping[str | None, Index]) -> dict[str, Index]:
    projects = [] if _is_on(os.environ.get("UV_NO_SOURCES")) else _projects()
    defined = {each.name: each for each in _defined(projects)} | dict(defined)
    return {
        canonicalize_name(name): defined[source["index"]]
        for table, _ in reversed(projects)
        for name, sources in table.get("sources", {}).items()
        for source in (reversed(sources) if isinstance(sources, list) else [sources])
        if source.get("index") in defined.keys() - {None}
        if "marker" not in source or Marker(source["marker"]).evaluate()
    }


def _read(prefix: Path) -> Indexes:
    env, pip, tables = os.environ, _pip_settings(prefix), _uv_tables()

    def setting(name: str) -> Any:
        values = [
            env.get("UV_" + name.upper().replace("-", "_")),
            *(t.get(name) for t, _ in tables),
        ]
        return next(filter(None, values), None)

    def urls(name: str, words: Iterable[str]) -> list[str]:
        listed = [(word, Path.cwd()) for word in words if word]
        for table, folder in tables:
            value = table.get(name, [])
            listed += [(word, folder) for word in ([value] if isinstance(value, str) else value)]
        return [_url(*each) for each in listed]

    by_name = {each.name: each for each in reversed([*_defined(tables)])}
    given = [each for name in _VARIABLES for each in _from_variable(name, by_name)]
    by_name |= {each.name: each for each in given}
    own = [
        each for each in (*given, *_defined(tables)) if by_name[each.name] == each or not each.name
    ]
    own += [Index(url) for url in urls("extra-index-url", [])]
    own += [Index(url, is_default=True) for url in urls("index-url", [])]
    mains = [each for each in own if each.is_default]
    extras = [each for each in own if not (each.is_default or each.is_explicit)]
    # uv would ask those that it is told of before its own, so they are used only if it has none.
    pips = [_url(each, Path.cwd()) for each in pip.get("extra-index-url", "").split() if not extras]
    pips_main = _url(pip.get("index-url", PYPI), Path.cwd())
    # pip asks all of its indexes, its main one first. Settings of uv's keep uv's caution.
    is_pips = bool(pips) and not own
    if is_pips:
        *pips, pips_main = pips_main, *pips
    strategy = setting("index-strategy") or ("unsafe-first-match" if is_pips else "first-index")
    ordered = [*extras, *map(Index, pips), mains[0] if mains else Index(pips_main)]
    links = [*env.get("UV_FIND_LINKS", "").split(","), *pip.get("find-links", "").split()]
    links = [each for each in links if "://" in each or os.path.exists(each)]
    trusted = [*env.get("UV_INSECURE_HOST", "").split(), *pip.get("trusted-host", "").split()]
    certificate = env.get("SSL_CERT_FILE") or pip.get("cert")
    for_uv = {
        "UV_DEFAULT_INDEX": "" if mains or pips_main == PYPI else pips_main,
        "UV_EXTRA_INDEX_URL": " ".join(pips),
        "UV_FIND_LINKS": ",".join(links),
        "UV_INSECURE_HOST": " ".join(trusted),
        "SSL_CERT_FILE": certificate,
        "UV_INDEX_STRATEGY": strategy,
    }
    is_offline = any(map(_is_on, [pip.get("no-index"), setting("no-index")]))
    return Indexes(
        ordered=[] if is_offline else [each for each in ordered if not each.is_explicit],
        links=[Index(url, is_flat=True) for url in urls("find-links", links)],
        pinned={} if is_offline else _pinned(by_name),
        stops_at_first=strategy == "first-index",
        trusted=trusted + [host for t, _ in tables for host in t.get("allow-insecure-host", ())],
        certificate=certificate,
        is_offline=is_offline,
        for_uv={name: value for name, value in for_uv.items() if value},
    )


def indexes_of(prefix: Path) -> Indexes:
    try:
        return _read(prefix)
    except (configparser.Error, ValueError, OSError, KeyError, TypeError, AttributeError) as error:
        cause = mask_text(str(error).splitlines()[0])
        raise MemwhyError(f"cannot read pip's or uv's settings: {cause}. Repair them.") from None
