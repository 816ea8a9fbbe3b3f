"""The error that a reader raises for text that it cannot parse."""


class ReadError(Exception):
    """The text cannot be read without a guess. The message gives the cause and the way out."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line
        self.is_fatal = False  # whether it stopped the reading of a block
