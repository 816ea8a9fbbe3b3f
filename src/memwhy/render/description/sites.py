"""Describes allocation sites in plain words, grouped under the lines of the user's code.

A site is one allocation stack. Its "caller" is the innermost frame in the user's own code.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from memwhy.model.report import Caller, ReportedSite
from memwhy.model.sites import CUDA_LIBRARY
from memwhy.render.description.calls import call_path, calls_below_caller, native_entry
from memwhy.render.parts import Section, SourceLine, SourceLines
from memwhy.units import KIB, format_size

LEAST_SHOWN_SHARE = 0.05  # of all the sites' bytes, for any but the first to be listed
# A sampling error is shown from this share of a site's size.
NOTABLE_ERROR_SHARE = 0.25
CAPPED_BLOCK_BYTES = 2**31 - 1  # the tracer records any larger block as this size
NAMING_DEPTH = 6  # only this many frames next to the allocator can say what a block is
# What users call the blocks that come from these functions.
_BLOCK_NAMES = {
    r"PyDataMem_|npy_alloc_cache": "numpy arrays",
    r"c10::alloc_cpu|c10::DefaultCPUAllocator": "PyTorch tensors",
    r"arrow::.*(MemoryPool|PoolBuffer|Allocator)": "Arrow buffers",
    r"^bytes_(new|repeat|concat)|^_?PyBytes_": "bytes objects",
    r"^bytearray_|^PyByteArray_": "bytearray objects",
    r"^unicode_(repeat|concat|join)|^_?PyUnicode_": "strings",
    r"^list_(resize|append|extend|repeat)|^_?PyList_": "lists",
    r"^dictresize|^new_keys_object": "dicts",
}


def _block_name(site: ReportedSite) -> str | None:
    """Return what the site's blocks are, such as "numpy arrays", or None if that is unknown."""
    if site.is_tensor:
        return "tensors"
    if site.object_type:
        return f"{site.object_type} objects"
    native = takewhile(lambda frame: frame.library, site.stack[:NAMING_DEPTH])
    functions = [frame.function or "" for frame in native]
    found = (
        words
        for each in functions
        for pattern, words in _BLOCK_NAMES.items()
        if re.search(pattern, each)
    )
    return next(found, None)


def _short_name(library: str) -> str:
    return posixpath.basename(library).partition(".")[0]


def _origin(site: ReportedSite) -> str:
    """Return the call by which the user's code entered a library, and that library's name."""
    frames = calls_below_caller(site)
    is_python = site.caller and any(
        frame.file == site.caller.file and not frame.library for frame in site.stack
    )
    if any(CUDA_LIBRARY.search(frame.library or "") for frame in frames):
        call = call_path(site).strip("?")
    elif site.call or site.is_inferred:
        call = site.call or ""
    elif not site.caller:
        call = call_path(site).strip("?")
    else:
        call = native_entry(site, bool(is_python))
    libraries = (
        _short_name(frame.library) for frame in frames[::-1] if frame.library and not frame.folded
    )
    library = f"{site.package} {site.version}" if site.package else next(libraries, "")
    if site.call_package not in (None, site.package):
        return f"{call} in {site.call_package}, through {library}"
    return call if library in call else " in ".join(filter(None, [call, library]))


def _blocks_phrase(site: ReportedSite) -> str:
    """Return what the blocks are, their size and their origin, as far as each adds anything."""
    name, origin, block_bytes = _block_name(site), _origin(site), site.block_bytes or 0
    has_many_blocks = (
        0 < block_bytes < CAPPED_BLOCK_BYTES and round(abs(site.bytes) / block_bytes) > 1
    )
    size = ""
    if has_many_blocks and not (name and block_bytes < KIB):
        size = (
            " of several sizes"
            if site.has_several_sizes
            else f" of {format_size(block_bytes)} each"
        )
    # "numpy arrays from numpy" would say the same thing twice.
    name_gives_package = name and (not site.package or site.package.lower() in name.lower())
    if name_gives_package:
        is_implied = site.caller and site.call_package in (None, site.package)
        origin = "" if is_implied else origin.partition(", through ")[0]
    has_one_size = site.block_bytes not in (None, CAPPED_BLOCK_BYTES) and not site.has_several_sizes
    noun = name or ("one block" if has_one_size and not has_many_blocks else "blocks")
    return noun + size + (f" from {origin}" if origin else "")


def what_of(site: ReportedSite, verbose: bool = False) -> str:
    """Return a phrase for what the site allocates, such as "numpy arrays of 78 KiB each".

    `verbose` adds the package's version and the allocator's calls.
    """
    if any(
        (frame.file or "").startswith("<frozen importlib") for frame in calls_below_caller(site)
    ):
        return f"importing {site.package or 'modules'}"
    if site.count is None:
        what = _blocks_phrase(site)
    else:  # the site made threads, processes or segments, and not blocks
        origin = _origin(site)
        what = f"from {origin}" if origin and not site.caller else ""
    if site.is_inferred:
        what += (
            ", inferred from when its pool's pages were filled" if site.caller else "'s own pool"
        )
    if verbose:
        package = f"{site.package} {site.version}: " if site.package else ""
        if package or call_path(site) not in what:
            what += f" ({package}{call_path(site)})"
    if site.error_bytes and site.error_bytes > NOTABLE_ERROR_SHARE * abs(site.bytes) > 0:
        what += f" (sampled, +/-{min(1, site.error_bytes / abs(site.bytes)):.0%})"
    return what.strip()


def place_name(caller: Caller) -> str:
    """Return a name for the user's line, such as "train.py:12 in step"."""
    place = posixpath.basename(caller.file) + (f":{caller.line}" if caller.line else "")
    if caller.file == "<dynamic-code>":  # cloudpickle sent the function by value, with no file
        place = f"line {caller.line}"
    if not (caller.line or caller.function):
        return f"many lines of {place}"
    return f"{place} in {caller.function}" if caller.function else place


def leading(sites: Sequence[ReportedSite], most: int) -> list[ReportedSite]:
    """Return the first site, and any others among the first `most` that are large enough to
    list."""
    least_bytes = LEAST_SHOWN_SHARE * sum(abs(site.bytes) for site in sites)
    return [*sites[:1], *(site for site in sites[1:most] if abs(site.bytes) >= least_bytes)]


def source_lines_of(
    sites: Sequence[ReportedSite],
    amount: Callable[[float], str] = format_size,
    what: Callable[[ReportedSite], str] = what_of,
) -> list[SourceLine]:
    """Group sites under their lines of user code. Sites with the same description share a row.

    `amount` formats a row's bytes, and `what` describes a site.
    """
    lines: dict[Caller | None, dict[str, list[ReportedSite]]] = defaultdict(dict)
    for site in sites:
        lines[site.caller].setdefault(what(site), []).append(site)

    def amount_of(alike: list[ReportedSite]) -> str:
        if alike[0].count is None:
            return amount(sum(site.bytes for site in alike))
        return f"{sum(site.count or 0 for site in alike):,} times"

    return [
        SourceLine(
            place_name(caller) if caller else "outside your own code",
            caller.file if caller else "",
            caller.source if caller else None,
            [(amount_of(alike), words) for words, alike in rows.items()],
        )
        for caller, rows in lines.items()
    ]


def site_parts(
    sites: Sequence[ReportedSite],
    most: int,
    amount: Callable[[float], str] = format_size,
    verbose: bool = False,
) -> Section:
    """Return the leading sites as an unlabelled list, or an empty section if there are none."""
    places = source_lines_of(leading(sites, most), amount, lambda site: what_of(site, verbose))
    return [SourceLines("", places)] if places else []
