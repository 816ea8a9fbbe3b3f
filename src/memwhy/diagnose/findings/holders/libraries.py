"""Names the Python packages that are involved in a growth, as candidates to upgrade or bisect.

Being involved is not blame. Only a package that lost memory is blamed for it.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from memwhy.holder import Holder, Trait
from memwhy.model.recording import Process
from memwhy.model.sites import Frame, Site

MOST_LIBRARIES = 3


def _below_caller(site: Site) -> list[Frame]:
    """Return the frames beneath the user's line, outermost first."""
    return [*takewhile(lambda frame: frame is not site.caller, site.stack)][::-1]


def _called_package(site: Site) -> str | None:
    """Return the package that the user's line called or imported."""
    return next((frame.package for frame in _below_caller(site) if frame.package), None)


def native_packages(sites: Sequence[Site]) -> Iterator[str]:
    """Yield the packages of the native frames beneath each site's innermost Python frame.

    Python code cannot lose a block, but the extension that it calls can, even if another library
    allocated the block for it. So each site's outermost package comes first.
    """
    calls = (takewhile(lambda frame: not frame.is_python, site.stack) for site in sites)
    return filter(None, (frame.package for native in calls for frame in reversed([*native])))


def _called_extensions(process: Process) -> list[str]:
    """Return the packages with native code that could have leaked a reference.

    A missing Py_DECREF leaves no trace of who took the reference. So the candidates are those that
    the user's code calls in a loop, or failing that calls at all, or failing that imports.
    """
    sites = [site for site in process.sites.sites if site.caller]
    native = {frame.package for site in sites for frame in site.stack if frame.library}
    loaded = " ".join(process.libraries).lower().replace("_", "-")
    calls = [site for site in sites if not site.is_import]
    looped = [site for site in calls if any(frame.is_looped for frame in site.stack)]
    tiers = (
        [
            name
            for name in filter(None, map(_called_package, each))
            if name in native or f"-packages/{name}" in loaded
        ]
        for each in (looped, calls, sites)
    )
    return next(filter(None, tiers), [])


def involved(holder: Holder, sites: Sequence[Site], process: Process) -> tuple[str, ...]:
    """Return the packages whose upgrade could stop the growth, the likeliest first.

    There are none if the user's own code keeps the memory.
    """
    if holder.state == "kept" and not (holder.package or holder.native_path):
        return ()
    candidates = [
        holder.package,
        *native_packages(sites[:1]),
        *map(_called_package, sites[:MOST_LIBRARIES]),
    ]
    if holder.state == "lost" and Trait.PYTHON in holder.traits:
        candidates += _called_extensions(process)
    return tuple(dict.fromkeys(filter(None, candidates)))[:MOST_LIBRARIES]
