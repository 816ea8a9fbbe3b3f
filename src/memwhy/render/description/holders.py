"""Who keeps the memory."""

import re
from collections.abc import Sequence

from memwhy.holder import Holder
from memwhy.render.parts import Chain, Section
from memwhy.units import HOUR_S, format_size

SHOWN_HOLDERS = 3
LEAST_SHOWN_SHARE = 0.2
_CAN_BE_BOUNDED = re.compile(r"(?i)^(?!std::).*(deque|cache|queue)")


def _entries(holder: Holder) -> str:
    if holder.entries is None:
        return ""
    most = f" of at most {holder.capacity or 0:,}" * (holder.capacity is not None)
    noun = "entry" if holder.entries == 1 and not most else "entries"
    rate = holder.entries_per_second or 0
    pace = f", +{rate:,.0f} a second" if rate >= 1 else f", +{rate * HOUR_S:,.0f} an hour"
    return f" ({holder.entries:,}{most} {noun}{pace * (rate * HOUR_S >= 1)})"


def _container(holder: Holder) -> str:
    """Such as "a deque with no limit (1,130 entries)"."""
    kind, where = holder.container_type, f" in {holder.package}" * bool(holder.package)
    if not kind:
        return where.strip()
    is_unbounded = holder.capacity is None and bool(_CAN_BE_BOUNDED.search(kind))
    article = "an" if kind[0] in "aeioAEIO" else "a"
    return f"{article} {kind}{where}{' with no limit' * is_unbounded}{_entries(holder)}"


def _chain(holder: Holder, share: str) -> Chain:
    if holder.state == "kept":
        text = ", ".join(filter(None, [_container(holder), share]))
        return Chain("Kept by", holder.path, text, grows=bool(holder.path))
    share = f" ({share})" * bool(share)
    if holder.state == "cycle":
        text = f"a cycle that nothing else points to{share}:"
        is_closed = len(holder.path) > 1 and holder.path[0] == holder.path[-1]
        return Chain("Kept by", holder.path[:-1] if is_closed else holder.path, text, is_cycle=True)
    blocks = "blocks" + f" of {format_size(holder.block_bytes or 0)}" * bool(holder.block_bytes)
    things = f"{holder.object_type} objects" if holder.object_type else blocks
    text = f"nothing: these {things} were lost, with no pointer left to free them{share}"
    return Chain("Kept by", holder.path * (len(holder.path) > 1), text)


def holder_parts(holders: Sequence[Holder]) -> Section:
    """Those that are sure, and large enough to matter."""
    sure = [holder for holder in holders if holder.state != "unsure"]
    shown = [x for x in sure[:SHOWN_HOLDERS] if x.share >= LEAST_SHOWN_SHARE or x is holders[0]]
    return [
        _chain(holder, f"{holder.share:.0%} of the growth" * (holder.share < 1 - LEAST_SHOWN_SHARE))
        for holder in shown
    ]
