"""The moments that fall between readings: each process's true peak, and its last moment."""

from functools import partial
from os import WIFSIGNALED

from memwhy.probes import pagemap
from memwhy.record.collectors.collector import Collector
from memwhy.record.processes.member import Member
from memwhy.store import records

# While a process runs, a peak is worth a record when it stands this far above every reading.
HIDDEN_PEAK_FACTOR = 1.1
HIDDEN_PEAK_BYTES = 4 << 20


def _file_bytes(member: Member) -> int:
    return member.memory.file if member.memory else 0


class Peaks(Collector):
    def _note_peak(self, member: Member) -> None:
        image, context = member.image, self.context
        peak = image.peak(member.peak_rss_bytes, _file_bytes(member)) if image else None
        time_s = (peak and peak.time_s) or member.exit_s
        record = records.PeakRecord(
            key=member.key,
            time_ms=context.to_ms(time_s) if time_s else context.now_ms(),
            rss_bytes=member.peak_rss_bytes,
            sites=peak.sites if peak else {},
        )
        member.write(partial(context.writer.fact, record, record.sites))
        member.peak_seen_bytes = member.peak_rss_bytes

    def _note_last_moment(self, member: Member) -> None:
        """The note's body has the resident bytes of each of its sites."""
        if not member.image:
            return
        if member.refusal:
            member.refusal.site = member.image.refused_site()
        was_refused = bool(member.refusal and member.refusal.site)
        most_bytes = member.peak_rss_bytes - _file_bytes(member)
        held = member.image.held_at_end(was_refused, most_bytes)
        self.context.note(member, "last-moment", [*held.values()], [*held])

    def visit(self, member: Member) -> None:
        seen = member.peak_seen_bytes
        if member.peak_rss_bytes > max(seen * HIDDEN_PEAK_FACTOR, seen + HIDDEN_PEAK_BYTES):
            self._note_peak(member)

    def note_smaps(self, member: Member) -> None:
        if member.image and member.smaps and not pagemap.IS_OFFERED:
            spans = member.smaps.anonymous_spans
            member.image.residency.even_pages = pagemap.EvenPages(span[:3] for span in spans)

    def note_end(self, member: Member) -> None:
        if not member.is_kept:
            return
        self._note_peak(member)
        if member.exit_status and (member.refusal or WIFSIGNALED(member.exit_status)):
            self._note_last_moment(member)

    def close(self) -> tuple[()]:
        for member in self.context.tree.members.values():
            self._note_peak(member)
        return ()
