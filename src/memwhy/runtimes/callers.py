"""The user's line behind an allocation, for advice on objects that a program must free itself."""

from memwhy.model.sites import Site

# The largest site may be a pool or an object's first use, and one of the next its creation.
MAX_SITES_CHECKED = 4


def source_of(site: Site) -> str:
    """Return the text of the user's line, or "". It names a tail call, which leaves no frame."""
    return (site.caller.source or "") if site.caller else ""


def at_line(site: Site) -> str:
    """Return a phrase such as " at line 12", or "" if the user's line is not known."""
    return f" at line {site.caller.line}" if site.caller and site.caller.line else ""
