"""A line from `date` or `watch`, which gives the time of the tables after it."""

import re

from memwhy.pasted.evidence import Reader
from memwhy.pasted.moments import DATED, EPOCH, TIME_OF_DAY

_DECORATION = re.compile(
    r"^Every [\d.,]+ ?s: .*?(?=\w{3} \w{3} \d+ \d\d:)|^[-=#*\[ ]*(?:(?:time|date|at):? )?"
    r"|[-=#*\]: ]{1,200}$",
    re.IGNORECASE,
)
_ALONE = re.compile(rf"{DATED}|{TIME_OF_DAY}|{EPOCH}", re.IGNORECASE)
# `date` in another language has a year, a time of day, and little else.
_FOREIGN = re.compile(r"(?=.*\b20\d\d(?!\d))[^:=]{4,40}? (\d\d?:\d\d:\d\d)(?: [^:=]{1,12})?")


class Clock(Reader):
    def take(self, line: str) -> bool:
        text = _DECORATION.sub("", line) if len(line) < 200 else ""
        if _ALONE.fullmatch(text):
            self.evidence.stamp(text)
        elif foreign := _FOREIGN.fullmatch(text):
            self.evidence.stamp(foreign[1])
        else:
            return False
        return True
