"""A limit counts only where the code removes entries once it is reached."""

import pytest

from memwhy.probes.code.evictions import eviction_limit


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("if len(recent) > 600: recent.popitem(last=False)", 600),
        ("while len(self.recent)>=1_000:\n    del self.recent[0]", 1000),
        ("if len(recent) == 5:\n    key, _ = recent.popitem()", 5),
        ("if len(recent) > 600: log('too many')", None),
        ("if len(recent) > 600: older.clear()", None),
        ("if len(recent) > 600 and DEBUG: recent.clear()", None),
        ("if len(recent) > 600:\n    if expired: recent.pop()", None),
        ("if len(not_recent) > 600: not_recent.clear()", None),
        ("# if len(recent) > 600: recent.clear()", None),
        ("if len(a.recent) > 6: a.recent.pop()\nif len(b.recent) > 7: b.recent.pop()", None),
        ("if len(recent) > 600: recent.clear(", None),
    ],
)
def test_limits_that_code_enforces(source, limit):
    assert eviction_limit(source, "recent") == limit
