"""Closes a recording: the last poll, how the job ended, and what could not be recorded."""

import time
from collections.abc import Callable

from memwhy.record.collectors.collector import Context
from memwhy.record.service.readings import Readings
from memwhy.record.service.settings import Settings
from memwhy.store import records

# The wait for children that exit because the command has exited. They were not left running.
CHILDREN_WAIT_S = 0.15
# A supervisor's report of its job's end dates the run's end only if it is this recent.
END_LAG_MS = 5000


class Ending:
    """Gathers the facts of the recording's last record. Call `last_poll`, and then `finish`."""

    def __init__(self, settings: Settings, context: Context, readings: Readings) -> None:
        self._settings, self._context, self._readings = settings, context, readings
        self._finish = records.FinishRecord(time_ms=0)
        self._last_end_ms = 0

    def note_stopped(self, monotonic_s: float) -> None:
        """Record when `--for` asked the job to stop."""
        self._finish.stopped_ms = self._context.to_ms(monotonic_s)

    def note_end(self, status: int, monotonic_s: float) -> None:
        """Record the end of one supervisor's job. The first failure becomes the run's status."""
        self._finish.status = self._finish.status or status
        self._last_end_ms = self._context.to_ms(monotonic_s)

    def close_collectors(self) -> list[str]:
        """Close the collectors, write what they changed about each process, and return the host's
        gaps: the codes of what could not be recorded."""
        gaps = self._readings.collectors.close()
        for process in self._context.tree.members.values():
            with self._context.failures.counted("ends"):
                self._readings.retention.update(process)
        return gaps

    def last_poll(self) -> None:
        """Poll for the last time, and write the end of every process that has exited."""
        readings = self._readings
        if readings.read_marks():
            readings.read_job()
        readings.poll()
        if self._context.tree.members:
            time.sleep(CHILDREN_WAIT_S)
            readings.poll()
        readings.poller.write_ends(is_last=True)

    def finish(self, on_closed: Callable[[], None] = lambda: None) -> bool:
        """Close the recording, and return whether everything was written. `on_closed` is called
        once the recording can be read, before the last symbols are resolved."""
        context, retention, finish = self._context, self._readings.retention, self._finish
        self._readings.read_host()
        # A supervisor that was killed has not reported the end of its job.
        is_known = context.now_ms() - self._last_end_ms < END_LAG_MS and self._last_end_ms
        finish.time_ms = self._last_end_ms if is_known else context.now_ms()
        for process in context.tree.members.values():
            with context.failures.counted("ends"):
                retention.keep(process)
            if self._settings.mode == "run":
                finish.left_running.append(process.key)
        retention.write_brief()
        finish.gaps += self.close_collectors()
        context.failures.write_totals()
        for gap, applies in (
            ("no-workspace", self._settings.trace and not self._settings.tables),
            ("few-descriptors", context.tree.has_lacked_descriptors),
            ("symbols-failed", context.resolver.has_failed),
        ):
            if applies:
                finish.gaps.append(gap)
        context.writer.close(finish)
        on_closed()
        context.failures.log("finished: %s; first failed write: %s", finish, context.writer.error)
        context.resolver.finish(context.free_bytes())
        return context.writer.error is None
