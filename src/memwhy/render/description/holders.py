"""Who keeps the memory."""

from collections.abc import Sequence

from memwhy.model.holders import Holder
from memwhy.render.parts import Chain, Section

SHOWN_HOLDERS = 3
LEAST_SHOWN_SHARE = 0.2


def _container(holder: Holder) -> str:
    """Such as "a deque with no limit (1,130 entries)"."""
    if not holder.container_type:
        return f"in {holder.package}" * bool(holder.package)
    words = f"{'an' if holder.container_type[0] in 'aeioAEIO' else 'a'} {holder.container_type}"
    words += f" in {holder.package}" * bool(holder.package)
    if holder.entries is None:
        return words
    if holder.capacity is not None:
        return f"{words} ({holder.entries:,} of at most {holder.capacity:,} entries)"
    return f"{words} with no limit ({holder.entries:,} entr{'y' if holder.entries == 1 else 'ies'})"


def _chain(holder: Holder, share: str) -> Chain:
    if holder.state == "kept":
        text = ", ".join(filter(None, [_container(holder), share]))
        return Chain("Kept by", holder.path, text, grows=bool(holder.path))
    share = f" ({share})" * bool(share)
    if holder.state == "cycle":
        text = f"a cycle that nothing else points to{share}:"
        return Chain("Kept by", holder.path, text, is_cycle=True)
    things = f"{holder.object_type} objects" if holder.object_type else "blocks"
    text = f"nothing: these {things} were lost, with no pointer left to free them{share}"
    return Chain("Kept by", holder.path * (len(holder.path) > 1), text)


def holder_parts(holders: Sequence[Holder]) -> Section:
    """Those that are sure, and large enough to matter."""
    sure = [holder for holder in holders if holder.state != "unsure"]
    shown = [*sure[:1], *(x for x in sure[1:SHOWN_HOLDERS] if x.share >= LEAST_SHOWN_SHARE)]
    return [
        _chain(holder, f"{holder.share:.0%} of the growth" * (holder.share < 1 - LEAST_SHOWN_SHARE))
        for holder in shown
    ]
