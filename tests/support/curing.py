"""Checks that a program's leak gets one cure, and that the cure stops it."""

from contextlib import closing

from memwhy.diagnose.findings.holders import cures
from memwhy.diagnose.findings.holders.advice import facts_of
from memwhy.holders.inquiry import Inquiry
from support.keepers import keeper

# Which test applies each cure. The walk alone finds these, with what the tests have installed.
OF_PYTHON = """
    array-view atexit cached-method collector-off container default-argument executor finalizers
    hidden-cycle large-entries limit log-buffer log-handlers loggers metric-labels mock notebook-out
    old-cycles pool-input queue simple-queue slow-removal threads timers tracebacks two-holders
    unbounded-cache variable waiters warnings weak-keys xml-tree
""".split()  # noqa: SIM905
OF_NATIVE_CODE = ["lost", "shared-pointers"]
# These are in tests/systems, with the packages that each needs.
OF_LIBRARIES = {
    "axes": ["matplotlib"],
    "django-debug": ["django"],
    "duckdb-transaction": ["duckdb", "pandas"],
    "figures": ["matplotlib"],
    "orm-session": ["sqlalchemy"],
    "qt-objects": ["pyside6-essentials"],
    "tensor-graph": ["torch"],
    "tensor-view": ["torch"],
}
OF_PEAKS = ["pandas-concat", "pandas-copies", "pandas-read"]
WITH_OWN_TEST = [
    "data-loader",
    "foreign-call",
    "gunicorn-recycling",
    "last-traceback",
    "redis-maxmemory",
]


def cure_for(holders):
    facts = facts_of(holders)
    return next((cure.name for cure in cures.OF_HOLDERS if cure.premise(facts)), None)


def _gain_bytes(job):
    """In four rounds of work, after one to warm up."""
    sizes = []
    job.leak()
    with Inquiry(job.pid) as inquiry:
        for rounds in (0, 4):
            for _ in range(rounds):
                job.leak()
            with closing(inquiry.census().heap) as heap:
                sizes.append(heap.totals.live_bytes)
    return sizes[1] - sizes[0]


def check_cure(*command, name):
    with keeper(*command, name, "leaky") as job:
        holders = job.holders()
        leaked_bytes = _gain_bytes(job)
    assert cure_for(holders) == name, holders[0]
    with keeper(*command, name, "cured") as job:
        assert _gain_bytes(job) < 0.1 * leaked_bytes
