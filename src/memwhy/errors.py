"""The only exception that users see, and the exit statuses that go with it."""

BAD_USE = 2
# As in `env` and `timeout`: the wrapper failed, or could not execute or find the command.
CANNOT_RECORD = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class MemwhyError(Exception):
    """A failure whose message gives the cause and the way out. The CLI exits with `status`."""

    def __init__(self, message: str, status: int = BAD_USE) -> None:
        super().__init__(message)
        self.status = status
