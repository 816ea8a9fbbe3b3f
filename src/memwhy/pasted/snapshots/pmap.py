"""`pmap -x`."""

import re

from memwhy.pasted.evidence import Instance, Reader
from memwhy.pasted.snapshots.mappings import add_mapping
from memwhy.pasted.unclear import Unclear

_TITLE = re.compile(r"(\d{1,9}): +(\S.*)")
_ROW = re.compile(
    r"[0-9a-f]{8,16} \d+ (\d{1,16}) (\d{1,16}) ([r-][w-][x-][s-][r-]?) ?(.*)", re.IGNORECASE
)
_PLAIN_ROW = re.compile(r"[0-9a-f]{8,16} \d+K [r-][w-][x-]", re.IGNORECASE)


class Pmap(Reader):
    cues = (" r-", " rw")

    def begin(self) -> None:
        self._title = (0, "")
        self._instance: Instance | None = None

    def take(self, line: str) -> bool:
        if title := _TITLE.fullmatch(line):
            self._title, self._instance = (int(title[1]), title[2]), None
        elif line.lower().startswith(("address kbytes", "total kb")):
            self._instance = None
        elif row := _ROW.fullmatch(line):
            if self._instance is None:
                self._instance = self.evidence.instance("pmap", self._title[0], *self._title)
                self._instance.add(self.evidence.now)
                self._instance.regions.clear()
            rss, dirty, name = int(row[1]) << 10, int(row[2]) << 10, row[4]
            is_shared = row[3][3].lower() == "s"
            anonymous = 0 if is_shared else rss if name[:1] in "[" else min(rss, dirty)
            add_mapping(
                self._instance, name.replace("STACK", "stack"), is_shared, rss, anonymous, None
            )
        elif _PLAIN_ROW.match(line):
            raise Unclear("this `pmap` shows reserved addresses, not memory. Use `pmap -x`.")
        else:
            return False
        return True
