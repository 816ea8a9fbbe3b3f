"""Asks the alerts process for an early verdict when the job grows or one of its processes fails.

That lets the alerts process judge a quiet service only seldom.
"""

from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.tracked_process import TrackedProcess

# The job must have grown, since the last request, by this share of its remaining headroom.
ROOM_SHARE = 0.03


class News(Collector):
    """Sets `context.wants_verdict`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_request_bytes = 0

    def advance(self, now_s: float) -> float:
        size_bytes, room_bytes = self.context.size_and_room_bytes()
        if size_bytes > self._last_request_bytes + ROOM_SHARE * room_bytes:
            self._last_request_bytes, self.context.wants_verdict = size_bytes, True
        elif size_bytes < self._last_request_bytes / 2:  # a restart, or the end of a stage
            self._last_request_bytes = size_bytes
        return 0

    def note_end(self, process: TrackedProcess) -> None:
        self.context.wants_verdict |= bool(process.exit_status or process.refusal)
