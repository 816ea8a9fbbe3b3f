"""The table of general cures, for the ways in which any program keeps or loses memory.

Each entry has a name, a premise and a template of advice. In both, `f` is the `Facts` about the
finding, and `{match}` is the value that the premise returned. The first entry whose premise holds
wins, so specific entries come before general ones.
"""

from memwhy.diagnose.findings.holders import library_cures
from memwhy.diagnose.findings.holders.facts import Cure, Facts, Lead
from memwhy.holder import NO_GC, Trait


def _has_room(facts: Facts) -> bool:
    """True if the holder is a bounded container that is still filling, so that the growth will
    end."""
    holder = facts.holder
    is_filling = facts.finding is None or facts.is_kind("filling-reserve")
    return is_filling and holder.capacity not in (None, holder.entries)


def _hidden_link(facts: Facts) -> str | None:
    """Return the name of the part of a cycle that Python's GC cannot traverse, if there is one."""
    traits = facts.holder.traits
    opaque = (f"`{each.removeprefix(NO_GC)}`" for each in traits if each.startswith(NO_GC))
    return next(opaque, "native code" if facts.has(Trait.NATIVE) else None)


def _users_call(facts: Facts) -> str:
    """Return a phrase for the user's call into a library, such as "`cache.put` at line 12"."""
    site = facts.reported_site
    line = f" at line {site.caller.line}" if site and site.caller and site.caller.line else ""
    return f"`{site.call}`{line}" if site and site.call else f"Your call{line}"


def _either(packages: tuple[str, ...]) -> str:
    return " or ".join(packages)


_BOUNDED_CURES = (
    Lead(
        "shared-entries",
        lambda f: f.has(Trait.SHARED),
        "`{f.name}` has a limit, but something else refers to its entries too, so dropping one may "
        "free nothing. Look for native code that is given them.",
    ),
    Lead(
        "inferred-limit",
        lambda f: _has_room(f) and f.holder.is_capacity_inferred,
        "The code seems to put a limit on `{f.name}`. If it keeps to that, "
        "this is no leak: lower that limit, or make the entries smaller, to use less.",
    ),
    Cure(
        "limit",
        _has_room,
        "`{f.name}` has a limit, so this is no leak. Lower that limit, or make its entries "
        "smaller, to use less.",
    ),
)

_KEPT_CURES = (
    Cure(
        "simple-queue",
        lambda f: f.is_in_user_code and f.holder.container_type == "queue.SimpleQueue",
        "Entries are put into this queue faster than they are taken out, and a `SimpleQueue` can "
        "have no limit. Use a `queue.Queue` with a `maxsize`, so that the producer waits.",
    ),
    Cure(
        "queue",
        lambda f: f.is_in_user_code and f.has(Trait.QUEUE) and f.holder.capacity is None,
        "Entries are put into this queue faster than they are taken out. Give it a `maxsize`, so "
        "that the producer waits, or add consumers.",
    ),
    Cure(
        "tracebacks",
        lambda f: f.is_in_user_code and {"traceback", "frame"} <= {*f.holder.types},
        "An exception keeps its traceback, and with it every local variable of every frame. Keep "
        "its text instead, or call `traceback.clear_frames` or `with_traceback(None)` first.",
    ),
    Cure(
        "unbounded-cache",
        lambda f: f.is_in_user_code and f.holder.container_type == "functools.cache",
        "This cache has no limit, and new arguments keep coming. Use "
        "`functools.lru_cache(maxsize=...)`, or call `cache_clear()`.",
    ),
    Cure(
        "default-argument",
        lambda f: f.is_in_user_code and "<default>" in f.name,
        "A default argument is made once, so every call adds to the same one. Default to `None`, "
        "and make it inside the function.",
    ),
    Cure(
        "weak-keys",
        lambda f: (
            f.is_in_user_code
            and f.has(Trait.OWN_KEYS)
            and f.has_type_on_path("weakref.WeakKeyDictionary")
        ),
        "The values refer to their own keys, so this weak dictionary never drops them. Have the "
        "value hold only a weak reference to its key.",
    ),
    Lead(
        "weak",
        lambda f: f.has(Trait.WEAK),
        "`{f.name}` refers to its objects weakly, so something else keeps them alive. Look for "
        "where they are stored.",
    ),
    Cure(
        "two-holders",
        lambda f: f.is_in_user_code and f.second and f.second.path[0],
        "`{f.name}` and `{match}` keep the same objects, so neither frees them alone. Remove each "
        "from both when its work is done, or give both a limit.",
    ),
    Cure(
        "large-entries",
        lambda f: f.is_kept and f.holder.capacity is not None,
        "`{f.name}` has a limit on the number of its entries, not on their size. Lower that limit, "
        "or make the entries smaller and see that they do not grow.",
        is_for_user=False,
    ),
    Lead(
        "pooled",
        lambda f: f.has(Trait.POOLED),
        "`{f.name}` gains objects whose buffers lie in a library's own pool, so it is inferred to "
        "keep what that pool gains. Remove each entry when its work is done, or give it a limit.",
    ),
    Lead(
        "library",
        lambda f: (
            f.is_kept and not f.is_in_user_code and (_users_call(f), f.holder.package or "Python")
        ),
        "{match[0]} adds to what {match[1]} keeps here, and nothing takes it out. Look for its way "
        "to close, clear or reuse what you ask it for.",
    ),
    Cure(
        "slow-removal",
        lambda f: f.is_kept and f.holder.has_removals,
        "Entries are added to `{f.name}` faster than they are removed. If they expire, it levels "
        "off once the oldest do. Otherwise remove each when its work is done, or give it a limit.",
    ),
    Cure(
        "container",
        lambda f: f.is_kept and f.holder.container_type,
        "Remove each entry from `{f.name}` when its work is done, or give it a limit.",
    ),
    Lead(
        "native-holder",
        lambda f: f.is_kept and f.holder.native_path and f.has(Trait.PYTHON),
        "Native code keeps this, and no container of yours is on the way to it.",
    ),
    Cure(
        "variable",
        # A death that no leak led to may come from a large variable that was assigned once.
        lambda f: f.is_kept and not f.is_kind("out-of-memory"),
        "`{f.name}` keeps more and more. Let go of what is no longer needed, or replace it with a "
        "new one now and then.",
    ),
)

_CYCLE_CURES = (
    Cure(
        "collector-off",
        lambda f: f.has(Trait.COLLECTOR_OFF),
        "Python's collector would free these cycles, but it is turned off. Call `gc.enable()` or "
        "`gc.collect()`, or make the link back a `weakref`.",
    ),
    Cure(
        "shared-pointers",
        lambda f: f.holder.state == "cycle" and f.has_type_on_path("std::shared_ptr"),
        "These hold each other through `shared_ptr`, so their counts never reach zero. Make the "
        "link back a `weak_ptr`.",
    ),
    Cure(
        "hidden-cycle",
        lambda f: f.holder.state == "cycle" and _hidden_link(f),
        "The cycle passes through {match}, which Python's collector cannot see into. Make one link "
        "a `weakref`; if they are all a library's, reuse the object or try a newer release.",
        is_for_user=False,
    ),
    Cure(
        "old-cycles",
        lambda f: f.holder.state == "cycle",
        "Python looks for cycles among older objects only seldom, and by their number, not their "
        "size. Make the link back a `weakref`, or call `gc.collect()` after each large piece of "
        "work.",
    ),
)

_LOST_CURES = (
    Lead(
        "lost-in-library",
        lambda f: f.holder.state == "lost" and f.holder.package,
        "Native code in {match} forgot to release them, and nothing in your Python can. Look for a "
        "release of {match} that fixes it.",
    ),
    Cure(
        "foreign-call",
        lambda f: (
            f.holder.state == "lost"
            and not f.holder.object_type
            and (f.has_frame_in("/_ctypes.") or f.has_frame_in("/_cffi_backend."))
        ),
        "A C function returned memory that its caller must free. Keep the pointer, as a `c_void_p` "
        "rather than a `c_char_p`, and pass it to the library's own function for freeing it.",
    ),
    Lead(
        "leaked-reference-in",
        lambda f: f.holder.state == "lost" and f.has(Trait.PYTHON) and _either(f.libraries),
        "An extension module took a reference to them, and never released it. Your code calls "
        "native code in {match}: see whether these objects are passed to it.",
    ),
    Lead(
        "leaked-reference",
        lambda f: f.holder.state == "lost" and f.has(Trait.PYTHON),
        "An extension module took a reference to them, and never released it. Look at the native "
        "libraries that these objects are passed to.",
    ),
    Lead(
        "lost-below-python",
        lambda f: f.holder.state == "lost" and f.is_kind("fragmentation") and f.has_frame_in(".py"),
        "Native code that this Python calls has lost them, and nothing in your Python can free "
        "them. Look for a release of that library that fixes it.",
    ),
    Cure(
        "lost",
        lambda f: f.holder.state == "lost",
        "The last pointer to each was dropped before it was freed. Free it on every path, errors "
        "included, or give it an owner such as a `unique_ptr`.",
    ),
)

# Every cure that depends on a holder, in order of precedence.
OF_HOLDERS = (
    *library_cures.OF_HOLDERS,
    *_BOUNDED_CURES,
    *library_cures.UNBOUNDED_HOLDER_CURES,
    *_KEPT_CURES,
    *_CYCLE_CURES,
    *_LOST_CURES,
)
ALL = (*OF_HOLDERS, *library_cures.SITE_CURES, *library_cures.SERVER_CURES, *library_cures.STOPGAPS)


def advice_from(cures: tuple[Cure, ...], facts: Facts) -> str | None:
    """Return the advice of the first cure whose premise holds, or None."""
    return next(filter(None, (cure.advice_for(facts) for cure in cures)), None)


def is_fixable_by_user(facts: Facts) -> bool:
    """True if the cure is a change to the user's own code, so that no library's release could
    help."""
    cure = next((each for each in OF_HOLDERS if each.premise(facts)), None)
    return cure is not None and cure.is_for_user and not isinstance(cure, Lead)
