"""Describes a heap by its holders, for `ps --holders` and for core files.

There are three forms: what a heap holds at one time, what a live one gained over some seconds, and
how it changed between two cores. None needs a diagnosis, so numpy need not be loaded.
"""

from collections.abc import Mapping, Sequence

from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.contents import GpuContents, ProcessChange, ProcessContents, ProcessGains
from memwhy.model.report import BlindSpot
from memwhy.render.parts import Headline, Paragraph, Section, Table
from memwhy.units import format_change, format_rate, format_size, format_time

LEAST_SHARE = 0.02  # of all tensor bytes, for a role or a holder to be shown
_ROLES = {"optimizer-state": "optimizer state", "activations": "activations kept for backward"}


def roles_phrase(roles: Mapping[str, int]) -> str:
    """Return tensor bytes by purpose, such as "2 GiB parameters, 4 GiB optimizer state"."""
    least_bytes = LEAST_SHARE * sum(roles.values())
    shown = ((_ROLES.get(role, role), size) for role, size in roles.items() if size >= least_bytes)
    return ", ".join(f"{format_size(size)} {words}" for words, size in shown)


def _blind_spots(spots: Sequence[BlindSpot]) -> Section:
    section: Section = []
    for spot in spots:
        section += [Headline("BLIND SPOT", "magenta", spot.summary), Paragraph(spot.advice), ""]
    return section


def _managed_heap_notice(process: ProcessContents | ProcessGains | ProcessChange) -> Section:
    """Say that the process's objects are in a runtime's own heap, which memwhy cannot read."""
    from memwhy.runtimes import TITLES  # only here, as it loads numpy

    runtime = TITLES[process.managed_heap or ""]
    text = (
        f"{process.name} (pid {process.pid}) is {runtime}. Its objects are in the runtime's own "
        "heap, which memwhy cannot read, so what keeps them is not known."
    )
    advice = f"To see whether that heap grows: `memwhy watch {process.pid}`."
    if isinstance(process, ProcessChange) or getattr(process, "core", None):
        advice = "The runtime's own heap dump has them."
    return [Headline("UNKNOWN", "yellow", text), "", Paragraph(advice)]


def _holder_name(holder: Holder) -> str:
    if holder.state == "kept":
        return holder.path[0] + (f" (in {holder.package})" if holder.package else "")
    if holder.state == "unsure":
        return "could not be placed"
    what = "nothing: lost" if holder.state == "lost" else "cycles that nothing else points to"
    return what + (f", mostly {holder.object_type}" if holder.object_type else "")


def _container(holder: Holder) -> str:
    """Return a cell such as "deque of 1,130, at most 2,000"."""
    entries = "" if holder.entries is None else f" of {holder.entries:,}"
    limit = "" if holder.capacity is None else f", at most {holder.capacity:,}"
    limit += " (inferred)" if holder.is_capacity_inferred else ""
    return f"{holder.container_type or ''}{entries}{limit}"


def _holder_table(holders: Sequence[Holder], rest: Mapping[str, int], whole_bytes: int) -> Table:
    """Return a row for each holder and each label in `rest`, with its share of `whole_bytes`."""
    rows = [(_holder_name(each), _container(each), each.retained_bytes or 0) for each in holders]
    rows += [(name, "", size) for name, size in rest.items()]
    whole_bytes = max(1, whole_bytes)
    cells = [
        (name, container, format_size(size), f"{size / whole_bytes:.0%}")
        for name, container, size in rows
        if size
    ]
    return Table(("Kept by", "Container", "Retained", "Share"), cells, text_columns=2)


def _on_gpu(gpu: GpuContents) -> Section:
    """Describe the tensors on one CUDA device, by holder and by purpose."""
    text = (
        f"{gpu.framework} has {format_size(gpu.tensor_bytes)} of tensors on CUDA device "
        f"{gpu.device}, and has reserved {format_size(gpu.reserved_bytes)}."
    )
    if gpu.roles is None:
        return [Headline("GPU", "blue", f"{text} What keeps them is not known."), ""]
    whole_bytes = sum(gpu.roles.values())
    rest_bytes = max(0, whole_bytes - sum(each.retained_bytes or 0 for each in gpu.holders))
    return [
        Headline("GPU", "blue", text),
        "",
        _holder_table(gpu.holders, {"smaller or passing holders": rest_bytes}, whole_bytes),
        "",
        Paragraph(roles_phrase(gpu.roles), label="Tensors"),
        "",
    ]


def _contents(contents: ProcessContents) -> Section:
    """Describe what a heap holds at one time."""
    if contents.managed_heap:
        return _managed_heap_notice(contents)
    rest = {"smaller holders": contents.other_bytes, "could not be placed": contents.unplaced_bytes}
    types = [(each.name, f"{each.count:,}", format_size(each.bytes)) for each in contents.types]
    sizes = (
        f"{format_size(contents.live_bytes)} of heap in use and {format_size(contents.free_bytes)}"
    )
    if contents.rss_bytes is None:
        state, step = f"had {sizes} free.", "compare two cores of it with `memwhy compare`"
    else:
        state = f"has {sizes} free, of {format_size(contents.rss_bytes)} resident."
        step = f"`memwhy watch {contents.pid}`"
    headline = f"{contents.name} (pid {contents.pid}) {state}"
    section: Section = [Headline("HEAP", "blue", headline), ""]
    section += [_holder_table(contents.holders, rest, contents.live_bytes), ""]
    if types:
        section += [Table(("Type", "Objects", "Own size"), types), ""]
    section += [part for gpu in contents.gpus for part in _on_gpu(gpu)]
    section += _blind_spots(contents.blind_spots)
    return [*section, Paragraph(f"To see what grows: {step}.", style="dim")]


def _gain_row(holder: Holder, seconds: float) -> tuple[str, ...]:
    entries = round((holder.entries_per_second or 0) * seconds)
    removed = {None: "", False: "none seen", True: "some"}[holder.has_removals]
    keeps_same_objects = SAME_OBJECTS in holder.traits
    rate = "the same objects" if keeps_same_objects else format_rate(holder.rate, seconds)
    added = f"+{entries:,}" if entries else ""
    return _holder_name(holder), _container(holder), removed, added, rate


def _gain_table(holders: Sequence[Holder], seconds: float) -> Table:
    titles = ("Kept by", "Container", "Removed", "Entries", "Net growth")
    return Table(titles, [_gain_row(holder, seconds) for holder in holders], text_columns=3)


def _gains(gains: ProcessGains) -> Section:
    """Describe what a live heap gained while it was inspected."""
    seconds, size = gains.seconds, format_size(abs(gains.gained_bytes))
    change = f"{'gave back' if gains.gained_bytes < 0 else 'gained'} {size}"
    heap = "native heap" if gains.managed_heap else "heap"
    headline = f"{gains.name} (pid {gains.pid}) {change} of {heap} in {format_time(seconds)}."
    section: Section = [*_managed_heap_notice(gains), ""] if gains.managed_heap else []
    section += [Headline("HEAP", "blue", headline), ""]
    if gains.holders:
        section += [_gain_table(gains.holders, seconds), ""]
    else:
        section += [Paragraph("No holder gained in both halves of that time."), ""]
    types = [
        (
            each.name,
            f"{each.count:,}",
            f"+{round(each.objects_per_second * seconds):,}",
            format_rate(max(0, each.bytes_per_second), seconds),
        )
        for each in gains.types
    ]
    if types:
        section += [Table(("Type", "Objects", "Added", "Own growth"), types), ""]
    for device, holders in gains.gpu_holders.items():
        text = f"{'Tensors' if holders else 'No tensors'} piled up on CUDA device {device}."
        section += [Headline("GPU", "blue", text), ""]
        section += [_gain_table(holders, seconds), ""] if holders else []
    return [*section, Paragraph(f"For a verdict: `memwhy watch {gains.pid}`.", style="dim")]


def _change(change: ProcessChange) -> Section:
    """Describe how a heap changed between two core files."""
    if change.managed_heap:
        return _managed_heap_notice(change)
    sizes = f"{format_size(change.before_bytes)} to {format_size(change.after_bytes)}"
    headline = f"{change.name} (pid {change.pid}) went from {sizes} of heap in use."
    rows = [
        (_holder_name(holder), _container(holder), format_change(holder.gained_bytes))
        for holder in change.holders
    ]
    types = [(each.name, f"{each.count:+,}", format_change(each.bytes)) for each in change.types]
    table = Table(("Kept by", "Container", "Net growth"), rows, text_columns=2)
    section: Section = [Headline("HEAP", "blue", headline), ""]
    section += [table if rows else Paragraph("No holder grew."), ""]
    section += [Table(("Type", "Added", "Own growth"), types), ""] if types else []
    return [*section, *_blind_spots(change.blind_spots)][:-1]


def section_of(process: ProcessContents | ProcessGains | ProcessChange) -> Section:
    """Describe one process, in the form that fits its type."""
    if isinstance(process, ProcessChange):
        return _change(process)
    return _gains(process) if isinstance(process, ProcessGains) else _contents(process)
