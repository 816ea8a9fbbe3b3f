"""The user's index settings, pip's and uv's, and the releases that they offer."""

import configparser
import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from memwhy.bisect.environments import Environment
from memwhy.errors import MemwhyError
from memwhy.masking.secrets import mask_text

PYPI = "https://pypi.org/simple"


def _config_folders() -> list[Path]:
    """The one that counts most comes last."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    own = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [*map(Path, shared), Path(own)]


def _pip_files(prefix: Path) -> dict[str, str]:
    named = os.environ.get("PIP_CONFIG_FILE", "")
    *shared, own = (folder / "pip/pip.conf" for folder in _config_folders())
    files = [
        *shared,
        "/etc/pip.conf",
        Path.home() / ".pip/pip.conf",
        own,
        prefix / "pip.conf",
        named,
    ]
    parser = configparser.RawConfigParser()
    parser.read(map(str, files) if named != os.devnull else [], encoding="utf-8-sig")
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {key.replace("_", "-"): value for each in sections for key, value in each.items()}


def _uv_tables() -> Iterator[dict[str, Any]]:
    files = [Path("/etc/uv/uv.toml"), *(folder / "uv/uv.toml" for folder in _config_folders())]
    names = ("pyproject.toml", "uv.toml")
    files += [folder / name for folder in [*Path.cwd().parents[::-1], Path.cwd()] for name in names]
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    for file in () if os.environ.get("UV_NO_CONFIG") else filter(Path.is_file, files):
        table = tomllib.loads(file.read_text("utf-8-sig"))
        table = table.get("tool", {}).get("uv", {}) if file.name == names[0] else table
        yield from (table, table.get("pip", {}))


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Indexes:
    main: str
    extras: list[str]
    links: list[str]
    trusted: list[str]
    certificate: str | None
    is_offline: bool
    for_uv: dict[str, str]  # pip's settings, which uv does not read by itself


def _read(prefix: Path) -> Indexes:
    env = os.environ
    pip = _pip_files(prefix)
    pip |= {k[4:].lower().replace("_", "-"): v for k, v in env.items() if k.startswith("PIP_")}
    uv = {key: value for table in _uv_tables() for key, value in table.items()}
    named = [each for each in uv.get("index", []) if not each.get("explicit")]
    mains = [env.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")]
    mains += [each["url"] for each in named if each.get("default")]
    main = next(filter(None, [*mains, uv.get("index-url"), pip.get("index-url")]), PYPI)
    pips = pip.get("extra-index-url", "").split()
    plain = [*env.get("UV_EXTRA_INDEX_URL", "").split(), *pips]
    extras = [
        word if "://" in word.partition("=")[0] else word.split("=", 1)[-1]  # name=url
        for word in env.get("UV_INDEX", "").split()
    ]
    extras += [*(each["url"] for each in named), *uv.get("extra-index-url", []), *plain]
    links = [*env.get("UV_FIND_LINKS", "").split(","), *pip.get("find-links", "").split()]
    links = [each for each in links if "://" in each or os.path.exists(each)]
    trusted = [*env.get("UV_INSECURE_HOST", "").split(), *pip.get("trusted-host", "").split()]
    certificate = env.get("SSL_CERT_FILE") or pip.get("cert")
    for_uv = {
        "UV_DEFAULT_INDEX": main if main != PYPI else "",
        "UV_EXTRA_INDEX_URL": " ".join(plain),
        "UV_FIND_LINKS": ",".join(links),
        "UV_INSECURE_HOST": " ".join(trusted),
        "SSL_CERT_FILE": certificate,
        # pip looks in all of its indexes, and uv only in the first that has the package.
        "UV_INDEX_STRATEGY": env.get("UV_INDEX_STRATEGY") or "unsafe-first-match" * bool(pips),
    }
    return Indexes(
        *(main, extras, [*links, *uv.get("find-links", [])], trusted, certificate),
        is_offline=any(
            map(_is_on, [pip.get("no-index"), uv.get("no-index"), env.get("UV_NO_INDEX")])
        ),
        for_uv={name: value for name, value in for_uv.items() if value},
    )


def indexes_of(environment: Environment) -> Indexes:
    try:
        return _read(environment.prefix)
    except (configparser.Error, ValueError, OSError) as error:
        cause = mask_text(str(error).splitlines()[0])
        raise MemwhyError(f"cannot read pip's or uv's settings: {cause}. Repair them.") from None


def final(text: str) -> Version | None:
    try:
        version = Version(text)
    except InvalidVersion:
        return None
    return None if version.is_prerelease else version


def releases(name: str, environment: Environment, indexes: Indexes) -> dict[str, bool]:
    """The releases that may install on this Python, and whether each has a wheel for it."""
    from unearth import PackageFinder, TargetPython
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    urls = [] if indexes.is_offline else list(dict.fromkeys([*indexes.extras, indexes.main]))
    urls = [url if "://" in url else Path(url).absolute().as_uri() for url in urls]
    session: Any = PyPIClient(trusted_hosts=indexes.trusted, verify=indexes.certificate or True)
    session.auth = MultiDomainBasicAuth(prompting=False, index_urls=urls)
    target = TargetPython(py_ver=environment.version)
    finder = PackageFinder(session, index_urls=urls, find_links=indexes.links, target_python=target)
    if not (urls or indexes.links):
        return {}  # given no source at all, the finder would ask PyPI
    found: dict[str, bool] = {}
    try:
        for package in finder.find_all_packages(name, allow_yanked=True):
            version = package.version or ""
            found[version] = found.get(version, False) or package.link.is_wheel
    except Exception as error:  # which HTTP library raises it depends on unearth's version
        raise MemwhyError(
            f"cannot list the releases of {name}: {mask_text(str(error))}. Check your index "
            "settings and your network."
        ) from None
    return found
