"""The job does not wait for the walk, so a variable's value may be dead when it is reached."""

import sys

import pytest
from support import PROGRAMS
from support.keepers import keeper

from memwhy.holders.inquiry import Inquiry

NAMES = {
    "list": "model.rows",
    "tuple": "model.history",
    "dict": "model.by_id",
    "slot": "slotted.rows",
    "local": "results in main()",
    "attribute": "model.state",
    "global": "head",
}
# A walk may still lose the race. The recorder then looks again too.
MOST_LOOKS = 10


@pytest.mark.parametrize("way", NAMES)
def test_the_variable_is_named(way):
    with keeper(sys.executable, PROGRAMS / "rebinders.py", way) as job, Inquiry(job.pid) as inquiry:
        found = []
        while ("kept", (NAMES[way],)) not in found and len(found) < MOST_LOOKS:
            job.process.stdout.read(4096)  # the lines so far, or else the next
            holders = inquiry.look()
            found.append((holders[0].state, holders[0].path[:1]) if holders else None)
    assert found[-1] == ("kept", (NAMES[way],))
