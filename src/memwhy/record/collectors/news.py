"""Notices what calls for an early verdict, so that a quiet service can be judged seldom."""

from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member

# A new high is news if it has taken this share of the room that was left at the last.
ROOM_SHARE = 0.03


class News(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._told_bytes = 0

    def advance(self, now_s: float) -> float:
        size_bytes, room_bytes = self.context.size_and_room_bytes()
        if size_bytes > self._told_bytes + ROOM_SHARE * room_bytes:
            self._told_bytes, self.context.has_news = size_bytes, True
        elif size_bytes < self._told_bytes / 2:  # a restart, or the end of a stage
            self._told_bytes = size_bytes
        return 0

    def note_end(self, member: Member) -> None:
        self.context.has_news |= bool(member.exit_status or member.refusal)
