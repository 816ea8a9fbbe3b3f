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


QUICK_CALLS = """
import json
class Row:
    def __getitem__(self, key):
        return [each * each for each in range(20)]
print(flush=True)
while True:
    json.dumps([[[[Row()[0]]]]])
"""


def test_the_outer_frames_of_a_thread_that_makes_quick_calls_are_found():
    with keeper(sys.executable, "-c", QUICK_CALLS) as job, Inquiry(job.pid) as inquiry:
        job.process.stdout.readline()
        roots = inquiry.python_roots()
        objects = roots.objects
        outermost = []
        for _ in range(200):
            inquiry.memory.forget()
            frames = roots.running_frames()[:1]
            outermost += [objects.code_text(x.code, objects.layout.code_name) for x in frames]
    assert outermost.count("<module>") >= 190
