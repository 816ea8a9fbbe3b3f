"""Sites, under the lines of the user's code that they belong to, and in plain words."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from memwhy.model.report import Caller, ReportedSite
from memwhy.model.sites import CUDA_LIBRARY
from memwhy.render.description.calls import call_path, calls_below_caller, native_entry
from memwhy.render.parts import Place, Places, Section
from memwhy.units import KIB, format_size

LEAST_SHOWN_SHARE = 0.05
# A sampling error is shown from this share of a site's size.
NOTABLE_ERROR_SHARE = 0.25
CAPPED_BLOCK_BYTES = 2**31 - 1  # the tracer keeps no larger size
NAMING_DEPTH = 6  # frames further from the allocator only lead to whatever made the block
# What these allocators' blocks are called by those who use them.
_THINGS = {
    r"PyDataMem_|npy_alloc_cache": "numpy arrays",
    r"c10::alloc_cpu|c10::DefaultCPUAllocator": "PyTorch tensors",
    r"arrow::.*(MemoryPool|PoolBuffer|Allocator)": "Arrow buffers",
    r"^bytes_(new|repeat|concat)|^_?PyBytes_": "bytes objects",
    r"^bytearray_|^PyByteArray_": "bytearray objects",
    r"^unicode_(repeat|concat|join)|^_?PyUnicode_": "strings",
    r"^list_(resize|append|extend|repeat)|^_?PyList_": "lists",
    r"^dictresize|^new_keys_object": "dicts",
}


def _things(site: ReportedSite) -> str | None:
    if site.is_tensor:
        return "tensors"
    if site.object_type:
        return f"{site.object_type} objects"
    native = takewhile(lambda frame: frame.library, site.stack[:NAMING_DEPTH])
    functions = [frame.function or "" for frame in native]
    found = (
        words for each in functions for mark, words in _THINGS.items() if re.search(mark, each)
    )
    return next(found, None)


def _short_name(library: str) -> str:
    return posixpath.basename(library).partition(".")[0]


def _origin(site: ReportedSite) -> str:
    """The library, and the call by which the user's own code entered it."""
    frames = calls_below_caller(site)
    is_python = site.caller and any(
        f.file == site.caller.file and not f.library for f in site.stack
    )
    if any(CUDA_LIBRARY.search(frame.library or "") for frame in frames):
        call = call_path(site).strip("?")
    elif site.call or site.is_inferred:
        call = site.call or ""
    elif not site.caller:
        call = call_path(site).strip("?")
    else:
        call = native_entry(site, bool(is_python))
    libraries = (_short_name(f.library) for f in frames[::-1] if f.library and not f.folded)
    library = f"{site.package} {site.version}" if site.package else next(libraries, "")
    if site.call_package not in (None, site.package):
        return f"{call} in {site.call_package}, through {library}"
    return " in ".join(filter(None, [call, library * (library not in call)]))


def what_of(site: ReportedSite, verbose: bool = False) -> str:
    """Such as "numpy arrays of 78 KiB each"."""
    if any(
        (frame.file or "").startswith("<frozen importlib") for frame in calls_below_caller(site)
    ):
        return f"importing {site.package or 'modules'}"
    things, origin = _things(site), _origin(site)
    is_telling = (
        0 < (site.block_bytes or 0) < CAPPED_BLOCK_BYTES
        and round(abs(site.bytes) / (site.block_bytes or 1)) > 1
    )
    if site.count is not None:
        what = f"from {origin}" * bool(origin and not site.caller)
    else:
        has_size = is_telling and not (things and (site.block_bytes or 0) < KIB)
        size = f" of {format_size(site.block_bytes or 0)} each" if has_size else ""
        if has_size and site.has_several_sizes:
            size = " of several sizes"
        is_named = things and (not site.package or site.package.lower() in things.lower())
        is_said = is_named and site.caller and site.call_package in (None, site.package)
        origin = origin.partition(", through ")[0] if is_named else origin
        source = f" from {origin}" if origin and not is_said else ""
        is_one = site.block_bytes not in (None, CAPPED_BLOCK_BYTES) and not site.has_several_sizes
        plain = "blocks" if is_telling else "one block" if is_one else "blocks"
        what = (things or plain) + size + source
    if site.is_inferred:
        what += (
            ", inferred from when its pool's pages were filled" if site.caller else "'s own pool"
        )
    if verbose:
        package = f"{site.package} {site.version}: " * bool(site.package)
        what += f" ({package}{call_path(site)})" * bool(package or call_path(site) not in what)
    if site.error_bytes and site.error_bytes > NOTABLE_ERROR_SHARE * abs(site.bytes) > 0:
        what += f" (sampled, +/-{min(1, site.error_bytes / abs(site.bytes)):.0%})"
    return what.strip()


def place_name(caller: Caller) -> str:
    place = posixpath.basename(caller.file) + (f":{caller.line}" if caller.line else "")
    if caller.file == "<dynamic-code>":  # cloudpickle sent it by value, with no file
        place = f"line {caller.line}"
    if not (caller.line or caller.function):
        return f"many lines of {place}"
    return f"{place} in {caller.function}" if caller.function else place


def leading(sites: Sequence[ReportedSite], most: int) -> list[ReportedSite]:
    least_bytes = LEAST_SHOWN_SHARE * sum(abs(site.bytes) for site in sites)
    return [*sites[:1], *(site for site in sites[1:most] if abs(site.bytes) >= least_bytes)]


def places_of(
    sites: Sequence[ReportedSite],
    amount: Callable[[float], str] = format_size,
    what: Callable[[ReportedSite], str] = what_of,
) -> list[Place]:
    """Sites of one line that read alike are one row."""
    lines: dict[Caller | None, dict[str, list[ReportedSite]]] = defaultdict(dict)
    for site in sites:
        lines[site.caller].setdefault(what(site), []).append(site)

    def amount_of(alike: list[ReportedSite]) -> str:
        if alike[0].count is None:
            return amount(sum(site.bytes for site in alike))
        return f"{sum(site.count or 0 for site in alike):,} times"

    return [
        Place(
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
    places = places_of(leading(sites, most), amount, lambda site: what_of(site, verbose))
    return [Places("", places)] if places else []
