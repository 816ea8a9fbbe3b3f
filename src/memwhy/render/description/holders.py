"""Who keeps the memory."""

import re
from collections.abc import Sequence

from memwhy.holder import SAME_OBJECTS, Holder, State
from memwhy.render.parts import Chain, Section
from memwhy.units import HOUR_S, format_size

SHOWN_HOLDERS = 3
LEAST_SHOWN_SHARE = 0.2
_NAMESPACE = re.compile(r"(?<![\w:])(\w+)::")
_CAN_BE_BOUNDED = re.compile(r"(?i)^(?!std::).*(deque|cache|queue)")


def _entries(holder: Holder) -> str:
    if holder.entries is None:
        return ""
    most = f" of at most {holder.capacity or 0:,}" * (holder.capacity is not None)
    noun = "entry" if holder.entries == 1 and not most else "entries"
    rate = holder.entries_per_second or 0
    facts = [
        f"{holder.entries:,}{most} {noun}" + " by an inferred limit" * holder.is_capacity_inferred
    ]
    if rate * HOUR_S >= 1:
        facts.append(f"+{rate:,.0f} a second" if rate >= 1 else f"+{rate * HOUR_S:,.0f} an hour")
    if holder.has_removals is not None and holder.capacity is None:
        facts.append("some removed" if holder.has_removals else "none seen removed")
    return f" ({', '.join(facts)})"


def _inside(holder: Holder) -> str:
    """Whose native code the rest of the way goes through."""
    spaces = (name for word in holder.native_path for name in _NAMESPACE.findall(word))
    name = holder.package or next((each for each in spaces if each != "std"), "native code")
    return f"inside {name}"


def _container(holder: Holder) -> str:
    """Such as "a deque with no limit (1,130 entries)"."""
    kind, where = holder.container_type, f" in {holder.package}" * bool(holder.package)
    if not kind:
        return _inside(holder) if holder.native_path else where.strip()
    is_unbounded = holder.capacity is None and bool(_CAN_BE_BOUNDED.search(kind))
    article = "an" if re.match("(?i)[aeio]|xml", kind) else "a"
    return f"{article} {kind}{where}{' with no limit' * is_unbounded}{_entries(holder)}"


def _chain(holder: Holder, notes: Sequence[str], verbose: bool) -> Chain:
    if holder.state == "kept":
        text = ", ".join(filter(None, [_container(holder), *notes]))
        path = holder.native_path if verbose and holder.native_path else holder.path
        label = "and by" if SAME_OBJECTS in holder.traits else "Kept by"
        return Chain(label, path, text, grows=bool(path))
    share = f" ({', '.join(notes)})" * bool(notes)
    if holder.state == "cycle":
        text = f"a cycle that nothing else points to{share}:"
        is_closed = len(holder.path) > 1 and holder.path[0] == holder.path[-1]
        return Chain("Kept by", holder.path[:-1] if is_closed else holder.path, text, is_cycle=True)
    blocks = "blocks" + f" of {format_size(holder.block_bytes or 0)}" * bool(holder.block_bytes)
    things = f"{holder.object_type} objects" if holder.object_type else blocks
    text = f"nothing: these {things} were lost, with no pointer left to free them{share}"
    return Chain("Kept by", holder.path * (len(holder.path) > 1), text)


def _notes(holder: Holder) -> list[str]:
    """Where a holder has only part of the growth, its share and its own line."""
    if SAME_OBJECTS in holder.traits:
        return ["which keeps the same objects"]
    if holder.bytes_per_second is None and holder.retained_bytes:  # seen in one look
        return [format_size(holder.retained_bytes)]
    if holder.share >= 1 - LEAST_SHOWN_SHARE:
        return []
    line = [f"from {holder.allocated_at}"] if holder.allocated_at else []
    return [f"{holder.share:.0%} of the growth", *line]


def holder_name(state: State, path: Sequence[str]) -> str:
    if state == "lost":
        return "nothing (lost blocks)"
    return "a cycle" if state == "cycle" else "".join(path[:1]) or "an unnamed root"


def holder_parts(holders: Sequence[Holder], verbose: bool = False) -> Section:
    """Those that are sure, and large enough to matter."""
    sure = [holder for holder in holders if holder.state != "unsure"]
    least_share = min([LEAST_SHOWN_SHARE, *(x.share for x in sure[:1] if x is holders[0])])
    shown = [holder for holder in sure[:SHOWN_HOLDERS] if holder.share >= least_share]
    return [_chain(holder, _notes(holder), verbose) for holder in shown]
