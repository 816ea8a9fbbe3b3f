"""Advice for leaks of C libraries' handles, such as HDF5's, which need a matching call to free."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memwhy.model.recording import Process
from memwhy.model.sites import FOREIGN_CALL, Site
from memwhy.runtimes.callers import MAX_SITES_CHECKED, at_line, source_of
from memwhy.runtimes.interface import Runtime


class _Handle(NamedTuple):
    made_by: str  # a pattern for the whole name of a call
    what: str
    freed_by: str  # this and `what` may refer to the pattern's groups


_HANDLES = (
    _Handle(
        r"H5P(create|copy|set_\w+)|H5[DFG]get_(create|access)_plist",
        "HDF5 property list",
        "H5Pclose",
    ),
    _Handle(r"H5S(create\w*|copy|select_\w+)|H5[AD]get_space", "HDF5 dataspace", "H5Sclose"),
    _Handle(r"H5T(create|copy|\w+_create\d?)|H5[AD]get_type", "HDF5 datatype", "H5Tclose"),
    _Handle(r"H5([ADFGO])(create|open)\w*", "HDF5 handle", r"H5\1close"),
    _Handle(
        r"(?:d2i|PEM_read(?:_bio)?)_(?:PUBKEY|\w*PrivateKey)\w*", "OpenSSL key", "EVP_PKEY_free"
    ),
    _Handle(
        r"(?:d2i|PEM_read(?:_bio)?)_(X509(?:_CRL|_REQ)?)(?:_bio|_fp|_AUX)?",
        r"OpenSSL \1",
        r"\1_free",
    ),
    _Handle(
        r"(X509\w*?|SSL|SSL_CTX|EVP_\w+?|BN|BN_CTX|BIO)_(?:new|dup)\w*", r"OpenSSL \1", r"\1_free"
    ),
    _Handle(r"sqlite3_prepare\w*", "SQLite statement", "sqlite3_finalize"),
    _Handle(r"sqlite3_open\w*", "SQLite connection", "sqlite3_close"),
    _Handle(r"(de|in)flateInit\w*", "zlib stream", r"\1flateEnd"),
    _Handle(r"curl_(easy|multi)_init", "curl handle", r"curl_\1_cleanup"),
    _Handle(
        r"(?:xml|html)(?:Read|Parse)(?:Memory|File|Doc|Fd)|xmlNewDoc",
        "libxml2 document",
        "xmlFreeDoc",
    ),
    _Handle(r"(Vec|Mat|KSP|SNES|DM|IS)(?:Create\w*|Duplicate)", r"PETSc \1", r"\1Destroy"),
)


def _direct_calls(site: Site) -> Iterator[str]:
    """Yield the library functions that the user's own line called.

    What a library allocates for itself is not the user's to free. A Fortran binding or a foreign
    function call only passes a call on, and is skipped.
    """
    below = site.stack[: site.stack.index(site.caller)][::-1] if site.caller else ()
    foreign = [frame for frame in below if FOREIGN_CALL.search(frame.library or "")]
    # A Python module's objects free their handles themselves.
    if any(frame.is_python for frame in below) or (site.is_python and not foreign):
        return
    entered = [
        x for x in below if x.origin in ("package", "system") and x.library and x not in foreign
    ]
    libraries = dict.fromkeys(
        each.library for each in entered if "fortran" not in str(each.library)
    )
    for library in [*libraries][:1]:
        yield next(frame.function or "" for frame in entered if frame.library == library)
        yield from re.findall(r"(\w+) *\(", source_of(site))


def _created_at(site: Site) -> tuple[str, str] | None:
    """Return the kind of handle that the site creates, and the call that frees it, or None."""
    calls = (
        (each, re.fullmatch(each.made_by, call))
        for call in _direct_calls(site)
        for each in _HANDLES
    )
    return next(((x.expand(each.what), x.expand(each.freed_by)) for each, x in calls if x), None)


class Handles(Runtime):
    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        if not any(_direct_calls(sites[0])):
            return None
        made: dict[tuple[str, str], Site] = {}
        for site in sites[:MAX_SITES_CHECKED]:
            if handle := _created_at(site):
                made.setdefault(handle, site)
        sentences = []
        for (what, free_call), site in made.items():
            is_fortran = any(
                "hdf5" in x.library and "fortran" in x.library for x in site.stack if x.library
            )
            call = f"{free_call.lower()}_f" if is_fortran else free_call
            sentences.append(
                f"Each {what} made or used{at_line(site)} stays until it is closed with `{call}`."
            )
        return " ".join([*sentences, "Call that when you are done with each."]) if made else None
