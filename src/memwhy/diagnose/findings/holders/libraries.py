"""The packages that are involved in a growth. Only one that lost memory is blamed for it."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from memwhy.holder import Holder, Trait
from memwhy.model.recording import Process
from memwhy.model.sites import Frame, Site

MOST_LIBRARIES = 3


def _below_caller(site: Site) -> list[Frame]:
    """Outermost first."""
    return [*takewhile(lambda frame: frame is not site.caller, site.stack)][::-1]


def _called(site: Site) -> str | None:
    """The package that the user's line called or imported."""
    return next((frame.package for frame in _below_caller(site) if frame.package), None)


def native_packages(sites: Sequence[Site]) -> Iterator[str]:
    """Python code cannot lose a block. The extension that it called can, whichever library that
    had make the block, so each site's outermost comes first."""
    calls = (takewhile(lambda frame: not frame.is_python, site.stack) for site in sites)
    return filter(None, (frame.package for native in calls for frame in reversed([*native])))


def _called_extensions(process: Process) -> list[str]:
    """The packages with native code that the user's lines call in a loop, or else call at all, or
    else import. A leaked reference leaves no trace of who took it."""
    sites = [site for site in process.sites.sites if site.caller]
    native = {frame.package for site in sites for frame in site.stack if frame.library}
    loaded = " ".join(process.libraries).lower().replace("_", "-")
    calls = [site for site in sites if not site.is_import]
    looped = [site for site in calls if any(frame.is_looped for frame in site.stack)]
    tiers = (
        [x for x in filter(None, map(_called, each)) if x in native or f"-packages/{x}" in loaded]
        for each in (looped, calls, sites)
    )
    return next(filter(None, tiers), [])


def involved(holder: Holder, sites: Sequence[Site], process: Process) -> tuple[str, ...]:
    """Those of which another release could stop it, the likeliest first. What the user's own code
    keeps involves none."""
    if holder.state == "kept" and not (holder.package or holder.native_path):
        return ()
    found = [holder.package, *native_packages(sites[:1]), *map(_called, sites[:MOST_LIBRARIES])]
    if holder.state == "lost" and Trait.PYTHON in holder.traits:
        found += _called_extensions(process)
    return tuple(dict.fromkeys(filter(None, found)))[:MOST_LIBRARIES]
