"""Decides which indexes are asked for a package, both to list its releases and to install it.

uv does the installing, and answers for its own settings. Two things are read here, since uv cannot
be asked for them. uv ignores pip's settings, and the job's environment need not have a pip. And
`uv pip install NAME` ignores the `tool.uv.sources` by which a project pins NAME to a private index.
"""

import configparser
import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from memwhy.bisect.indexes.uv_settings import MASK, PYPI, Index, UvSettings, ask_uv
from memwhy.bisect.tools import TrialError
from memwhy.errors import MemwhyError
from memwhy.masking.secrets import mask_text

_BAD_SETTINGS = (configparser.Error, ValueError, OSError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Indexes:
    """The user's indexes, and what uv must be told so that it asks the same ones."""

    ordered: list[Index]  # in the order in which they are asked
    links: list[Index]  # from `find-links`, which are always asked
    pinned: dict[str, Index]  # packages that come from one index and no other
    stops_at_first: bool  # the first index that has a package is the last to be asked
    trusted: list[str]  # hosts whose certificates are not checked
    certificate: str | None
    is_offline: bool
    for_uv: dict[str, str]  # variables that pass pip's settings on to uv

    def project(self, requirement: str, others: Iterable[str]) -> str:
        """Return a pyproject.toml that needs `requirement`: only there can uv be told of pins.

        uv applies a pin only to a direct dependency, so the pinned ones of `others` are listed too.
        """
        needs = [requirement, *(name for name in others if name in self.pinned)]
        lines = ['[project]\nname = "trial"\nversion = "0"', f"dependencies = {json.dumps(needs)}"]
        lines.append("[tool.uv.sources]")
        lines += [f'"{name}" = {{ index = "{each.name}" }}' for name, each in self.pinned.items()]
        for each in set(self.pinned.values()):
            lines += ["[[tool.uv.index]]", f'name = "{each.name}"', f"url = {json.dumps(each.url)}"]
            lines += ["explicit = true", f'format = "{"flat" if each.is_flat else "simple"}"']
        return "\n".join(lines)


def _is_on(value: str | None) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _config_folders() -> list[Path]:
    """Return the user's XDG folder of settings, and then the system's."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"), *map(Path, shared)]


def _pip_settings(prefix: Path) -> dict[str, str]:
    """Return the options of `pip install` in the environment at `prefix`, by their long names."""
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


def _may_set_strategy() -> bool:
    """Whether the user may have set `index-strategy`. uv shows its default as if it were set."""
    folders = Path.cwd(), *Path.cwd().parents
    files = [folder / name for folder in folders for name in ("uv.toml", "pyproject.toml")]
    files += [folder / "uv/uv.toml" for folder in (*_config_folders(), Path("/etc"))]
    files.append(Path(os.environ.get("UV_CONFIG_FILE", "")))
    texts = (file.read_bytes() for file in files if file.is_file())
    return bool(os.environ.get("UV_INDEX_STRATEGY")) or any(b"index-strategy" in t for t in texts)


def _extra_indexes(uv: UvSettings) -> list[Index]:
    """Return the indexes that uv asks before its default one."""
    return [each for each in uv.indexes if not (each.is_default or each.is_explicit)]


def _variables_for_uv(pip: Mapping[str, str], uv: UvSettings) -> dict[str, str]:
    """Return variables that give uv those of pip's settings that its own leave open."""
    # uv would ask an index from a variable before its own, so pip's are used only if it has none.
    extras = [] if _extra_indexes(uv) else pip.get("extra-index-url", "").split()
    default = pip.get("index-url", PYPI)
    # pip asks all of its indexes, the main one first. Any index of uv's keeps uv's safer rule.
    follows_pip = bool(extras) and not uv.indexes
    if follows_pip:
        *extras, default = default, *extras
    has_default = any(each.is_default for each in uv.indexes)
    links = [*os.environ.get("UV_FIND_LINKS", "").split(","), *pip.get("find-links", "").split()]
    hosts = [*os.environ.get("UV_INSECURE_HOST", "").split(), *pip.get("trusted-host", "").split()]
    variables = {
        "UV_DEFAULT_INDEX": None if has_default or default == PYPI else default,
        "UV_EXTRA_INDEX_URL": " ".join(extras),
        "UV_FIND_LINKS": ",".join(each for each in links if "://" in each or os.path.exists(each)),
        "UV_INSECURE_HOST": " ".join(hosts),
        "SSL_CERT_FILE": os.environ.get("SSL_CERT_FILE") or pip.get("cert"),
    }
    if follows_pip and not _may_set_strategy():
        variables["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    return {name: value for name, value in variables.items() if value}


def _projects() -> list[tuple[dict[str, Any], Path]]:
    """Return `tool.uv` and the folder of the nearest project, after those of its workspace."""
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    projects = [
        (tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("uv", {}), file.parent)
        for file in files
        if file.is_file()
    ]
    return [*(each for each in projects[1:2] if "workspace" in each[0]), *projects[:1]]


def _pinned_packages(uv: UvSettings) -> dict[str, Index]:
    """Return the index to which `tool.uv.sources` pins each package."""
    projects = [] if _is_on(os.environ.get("UV_NO_SOURCES")) else _projects()
    # uv leaves a project's indexes out under UV_NO_CONFIG, and never unmasks an explicit one.
    by_name: dict[str, Index] = {}
    for table, folder in projects:
        for each in table.get("index", ()):
            url = each["url"]
            url = url if "://" in url else (folder / os.path.expanduser(url)).as_uri()
            if name := each.get("name"):
                by_name[name] = Index(url, name, is_flat=each.get("format") == "flat")
    by_name |= {each.name: each for each in uv.indexes if each.name and MASK not in each.url}
    return {
        canonicalize_name(name): by_name[source["index"]]
        for table, _ in projects
        for name, sources in table.get("sources", {}).items()
        for source in (reversed(sources) if isinstance(sources, list) else [sources])
        if source.get("index") in by_name
        if "marker" not in source or Marker(source["marker"]).evaluate()
    }


def _read(prefix: Path) -> Indexes:
    pip = _pip_settings(prefix)
    variables = _variables_for_uv(pip, ask_uv({}))
    uv = ask_uv(variables)
    is_offline = uv.no_index or any(map(_is_on, [pip.get("no-index"), os.getenv("UV_NO_INDEX")]))
    default = next((each for each in uv.indexes if each.is_default), Index(PYPI))
    ordered = _extra_indexes(uv) if default.is_explicit else [*_extra_indexes(uv), default]
    return Indexes(
        ordered=[] if is_offline else ordered,
        links=uv.links,
        pinned={} if is_offline else _pinned_packages(uv),
        stops_at_first=uv.stops_at_first,
        trusted=uv.insecure_hosts,
        certificate=variables.get("SSL_CERT_FILE"),
        is_offline=is_offline,
        for_uv=variables,
    )


def indexes_of(prefix: Path) -> Indexes:
    """Return the indexes that serve the environment at `prefix`, from the working folder."""
    try:
        return _read(prefix)
    except (TrialError, *_BAD_SETTINGS) as error:
        cause = mask_text(str(error).splitlines()[0])
        raise MemwhyError(f"cannot read pip's or uv's settings: {cause}. Repair them.") from None
