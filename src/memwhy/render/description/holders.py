"""Describes holders, the variables and containers that keep memory alive, as "Kept by" chains."""

import re
from collections.abc import Sequence

from memwhy.holder import SAME_OBJECTS, Holder, State
from memwhy.render.parts import Chain, Section
from memwhy.units import HOUR_S, format_size

SHOWN_HOLDERS = 3
# A holder with less than this share of the growth is left out, unless it is the first.
LEAST_SHOWN_SHARE = 0.2
_NAMESPACE = re.compile(r"(?<![\w:])(\w+)::")
# Containers that can take a limit, so that "with no limit" is worth saying. C++'s cannot.
_CAN_BE_BOUNDED = re.compile(r"(?i)^(?!std::).*(deque|cache|queue)")


def _entries(holder: Holder) -> str:
    """Return a suffix such as " (1,130 entries, +5 a second, none seen removed)", or ""."""
    if holder.entries is None:
        return ""
    most = "" if holder.capacity is None else f" of at most {holder.capacity:,}"
    noun = "entry" if holder.entries == 1 and not most else "entries"
    rate = holder.entries_per_second or 0
    inferred = " by an inferred limit" if holder.is_capacity_inferred else ""
    facts = [f"{holder.entries:,}{most} {noun}{inferred}"]
    if rate * HOUR_S >= 1:
        facts.append(f"+{rate:,.0f} a second" if rate >= 1 else f"+{rate * HOUR_S:,.0f} an hour")
    if holder.has_removals is not None and holder.capacity is None:
        facts.append("some removed" if holder.has_removals else "none seen removed")
    return f" ({', '.join(facts)})"


def _inside(holder: Holder) -> str:
    """Return a phrase such as "inside torch", for a reference path that goes on in native code."""
    namespaces = (name for word in holder.native_path for name in _NAMESPACE.findall(word))
    name = holder.package or next((each for each in namespaces if each != "std"), "native code")
    return f"inside {name}"


def _container(holder: Holder) -> str:
    """Return a phrase such as "a deque with no limit (1,130 entries)"."""
    kind = holder.container_type
    where = f" in {holder.package}" if holder.package else ""
    if not kind:
        return _inside(holder) if holder.native_path else where.strip()
    is_unbounded = holder.capacity is None and bool(_CAN_BE_BOUNDED.search(kind))
    article = "an" if re.match("(?i)[aeio]|xml", kind) else "a"
    limit = " with no limit" if is_unbounded else ""
    return f"{article} {kind}{where}{limit}{_entries(holder)}"


def _chain(holder: Holder, notes: Sequence[str], verbose: bool) -> Chain:
    """Return the chain of a holder that keeps its blocks, is a cycle, or has lost them."""
    if holder.state == "kept":
        text = ", ".join(filter(None, [_container(holder), *notes]))
        path = holder.native_path if verbose and holder.native_path else holder.path
        label = "and by" if SAME_OBJECTS in holder.traits else "Kept by"
        return Chain(label, path, text, grows=bool(path))
    share = f" ({', '.join(notes)})" if notes else ""
    if holder.state == "cycle":
        text = f"a cycle that nothing else points to{share}:"
        is_closed = len(holder.path) > 1 and holder.path[0] == holder.path[-1]
        return Chain("Kept by", holder.path[:-1] if is_closed else holder.path, text, is_cycle=True)
    blocks = f"blocks of {format_size(holder.block_bytes)}" if holder.block_bytes else "blocks"
    things = f"{holder.object_type} objects" if holder.object_type else blocks
    text = f"nothing: these {things} were lost, with no pointer left to free them{share}"
    return Chain("Kept by", holder.path if len(holder.path) > 1 else (), text)


def _notes(holder: Holder) -> list[str]:
    """Return remarks on the holder: its size, or its share and line if it has only part of the
    growth."""
    if SAME_OBJECTS in holder.traits:
        return ["which keeps the same objects"]
    if holder.bytes_per_second is None and holder.retained_bytes:  # from a single snapshot
        return [format_size(holder.retained_bytes)]
    if holder.share >= 1 - LEAST_SHOWN_SHARE:
        return []
    line = [f"from {holder.allocated_at}"] if holder.allocated_at else []
    return [f"{holder.share:.0%} of the growth", *line]


def holder_name(state: State, path: Sequence[str]) -> str:
    """Return a holder's short name, for a table or a chart."""
    if state == "lost":
        return "nothing (lost blocks)"
    return "a cycle" if state == "cycle" else "".join(path[:1]) or "an unnamed root"


def holder_parts(holders: Sequence[Holder], verbose: bool = False) -> Section:
    """Return a chain for each of the first holders that are known, and large enough to matter."""
    known = [holder for holder in holders if holder.state != "unsure"]
    least_share = min(
        [LEAST_SHOWN_SHARE, *(each.share for each in known[:1] if each is holders[0])]
    )
    shown = [holder for holder in known[:SHOWN_HOLDERS] if holder.share >= least_share]
    return [_chain(holder, _notes(holder), verbose) for holder in shown]
