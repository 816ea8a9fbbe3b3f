"""Records two moments that fall between polls: each process's true peak, and its last moment if it
failed. The kernel keeps the peak's size, and the tracer the allocation sites that made it up."""

from functools import partial
from os import WIFSIGNALED

from memwhy.probes import pagemap
from memwhy.record.collectors.collector import Collector
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records

# While a process runs, a peak is worth a record when it stands this far above every reading.
HIDDEN_PEAK_FACTOR = 1.1
HIDDEN_PEAK_BYTES = 4 << 20


def _file_bytes(process: TrackedProcess) -> int:
    return process.memory.file if process.memory else 0


class Peaks(Collector):
    """Writes a peak that the polls have missed, and every kept process's peak at its end."""

    def _note_peak(self, process: TrackedProcess) -> None:
        """Record the process's peak RSS, and the resident bytes of each site at that time."""
        image, context = process.image, self.context
        peak = image.peak(process.peak_rss_bytes, _file_bytes(process)) if image else None
        time_s = (peak and peak.time_s) or process.exit_s
        record = records.PeakRecord(
            key=process.key,
            time_ms=context.to_ms(time_s) if time_s else context.now_ms(),
            rss_bytes=process.peak_rss_bytes,
            sites=peak.sites if peak else {},
        )
        process.write(partial(context.writer.fact, record, record.sites))
        process.peak_seen_bytes = process.peak_rss_bytes

    def _note_last_moment(self, process: TrackedProcess) -> None:
        """Record the resident bytes of each site when an allocation failed, or the process died."""
        if not process.image:
            return
        if process.refusal:
            process.refusal.site = process.image.refused_site()
        was_refused = bool(process.refusal and process.refusal.site)
        most_bytes = process.peak_rss_bytes - _file_bytes(process)
        held = process.image.held_at_end(was_refused, most_bytes)
        self.context.note(process, "last-moment", [*held.values()], [*held])

    def visit(self, process: TrackedProcess) -> None:
        seen = process.peak_seen_bytes
        if process.peak_rss_bytes > max(seen * HIDDEN_PEAK_FACTOR, seen + HIDDEN_PEAK_BYTES):
            self._note_peak(process)

    def note_smaps(self, process: TrackedProcess) -> None:
        """On a kernel with no pagemap, supply the smaps from which residency is estimated."""
        if process.image and process.smaps and not pagemap.IS_OFFERED:
            spans = process.smaps.anonymous_spans
            process.image.residency.even_pages = pagemap.EvenPages(span[:3] for span in spans)

    def note_end(self, process: TrackedProcess) -> None:
        if not process.is_kept:
            return
        self._note_peak(process)
        if process.exit_status and (process.refusal or WIFSIGNALED(process.exit_status)):
            self._note_last_moment(process)

    def close(self) -> tuple[()]:
        for process in self.context.tree.members.values():
            self._note_peak(process)
        return ()
