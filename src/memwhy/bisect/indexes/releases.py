"""Lists a package's releases, and asks no index that uv would not ask.

uv has no command that lists releases, and its resolver passes over the yanked ones, which are often
the culprit. So unearth reads the pages of the indexes that uv names.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from packaging.version import InvalidVersion, Version

from memwhy.bisect.indexes.settings import Indexes
from memwhy.bisect.indexes.uv_settings import Index
from memwhy.errors import MemwhyError
from memwhy.masking.secrets import mask_text

if TYPE_CHECKING:
    from unearth import Package

# The pauses before an index that is busy is asked again.
RETRY_PAUSES_S = (0.5, 2)
# PyTorch's index answers 403 for a package that it does not have. uv makes the same exception.
_PYTORCH = "download.pytorch.org"
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def final_version(text: str) -> Version | None:
    """Parse a version. Returns None for a pre-release, or for text that is no version."""
    try:
        version = Version(text)
    except InvalidVersion:
        return None
    return None if version.is_prerelease else version


def _fetch(
    index: Index, name: str, python: tuple[int, ...], indexes: Indexes
) -> tuple[int, Sequence[Package]]:
    """Return the index's last HTTP status, which unearth hides, and the package's files."""
    # These are slow to import, and most searches list no releases.
    import ssl

    from unearth import PackageFinder, TargetPython
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    statuses: list[int] = [HTTPStatus.NOT_FOUND]
    address = urlsplit(index.url)
    # unearth silently skips a plain http index unless it is trusted, whereas uv uses it.
    plain = [address.netloc.rpartition("@")[2]] if address.scheme == "http" else []
    session: Any = PyPIClient(
        trusted_hosts=[*indexes.trusted, *plain],
        verify=ssl.create_default_context(cafile=indexes.certificate)
        if indexes.certificate
        else True,
        follow_redirects=True,
        event_hooks={"response": [lambda response: statuses.append(response.status_code)]},
    )
    with session:
        session.auth = index.login or MultiDomainBasicAuth(prompting=False, index_urls=[index.url])
        finder = PackageFinder(
            session,
            index_urls=[] if index.is_flat else [index.url],
            find_links=[index.url] if index.is_flat else [],
            target_python=TargetPython(py_ver=python),
        )
        files = list(finder.find_all_packages(name, allow_yanked=True))
    return HTTPStatus.OK if files else statuses[-1], files


def _files(
    index: Index, name: str, python: tuple[int, ...], indexes: Indexes
) -> Sequence[Package] | None:
    """Return the package's files on one index, or None if the index does not have the package.

    Raises `MemwhyError` if the index refuses or stays busy. Going on to the next index could leak a
    private name.
    """
    where = urlsplit(index.url).netloc.rpartition("@")[2] or index.url
    for pause_s in (*RETRY_PAUSES_S, 0):
        try:
            status, files = _fetch(index, name, python, indexes)
        except Exception as error:  # which HTTP library raises it depends on unearth's version
            raise MemwhyError(
                f"cannot list the releases of {name} at {where}: {mask_text(str(error))}. Check "
                "your index settings and your network."
            ) from None
        is_absent = status in (HTTPStatus.NOT_FOUND, *index.ignored_statuses)
        if is_absent or (status == HTTPStatus.FORBIDDEN and where == _PYTORCH):
            return None
        if status == HTTPStatus.OK:
            return files if files or not index.is_flat else None
        if status in _DENIED:
            break
        time.sleep(pause_s)
    way_out = "Check your credentials for it" if status in _DENIED else "Try again later"
    raise MemwhyError(f"cannot list the releases of {name}: {where} answered {status}. {way_out}.")


def releases(name: str, python: tuple[int, ...], indexes: Indexes) -> dict[str, bool]:
    """Return the releases that may install on this Python, and whether each has a wheel for it."""
    pin = indexes.pinned.get(name)
    found: list[Package] = []
    for link in () if pin else indexes.links:
        found += _files(link, name, python, indexes) or ()
    for index in [pin] if pin else dict.fromkeys(indexes.ordered):
        files = _files(index, name, python, indexes)
        found += files or ()
        if files is not None and indexes.stops_at_first:
            break
    wheels = {each.version for each in found if each.link.is_wheel}
    return {each.version or "": each.version in wheels for each in found}
