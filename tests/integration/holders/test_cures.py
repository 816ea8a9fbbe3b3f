"""Each cure is given for its leak, and stops it. tests/systems has those for other libraries."""

import sys

import pytest
from support import PROGRAMS, curing, wait_for_process
from support.keepers import keeper, steady_work

from memwhy.diagnose.accounting.holders import walks_of
from memwhy.diagnose.findings.holders import cures
from memwhy.diagnose.findings.holders.facts import Lead
from memwhy.holders.contents import contents_of

pytestmark = pytest.mark.unreported

SCRIPT = PROGRAMS / "cures.py"


def test_every_cure_has_a_test_that_applies_it():
    tested = [*curing.OF_PYTHON, *curing.OF_NATIVE_CODE, *curing.OF_LIBRARIES, *curing.OF_PEAKS]
    given = [each.name for each in cures.ALL if not isinstance(each, Lead)]
    assert sorted(given) == sorted(tested + curing.WITH_OWN_TEST)


@pytest.mark.parametrize("name", curing.OF_PYTHON)
def test_in_python(name):
    curing.check_cure(sys.executable, SCRIPT, name=name)


@pytest.mark.parametrize("name", curing.OF_NATIVE_CODE)
def test_in_native_code(build, name):
    curing.check_cure(build("cures.cc"), name=name)


def test_a_foreign_calls_result(start, finish, record, tmp_path):
    supervisor = start(sys.executable, SCRIPT, "foreign-call", "leaky")
    with steady_work(supervisor.stdin):
        wait_for_process(tmp_path / "recording", lambda each: each.end_s > 12 and walks_of(each))
    [leak] = finish(supervisor).problems
    assert ("`c_void_p`" in leak["advice"], leak["remedies"]) == (True, [])
    assert record(sys.executable, SCRIPT, "foreign-call", "cured", 12).problems == []


FAILED_CELL = """
import code, sys
console = code.InteractiveConsole()
console.write = sys.excepthook = lambda *_: None
console.push("def load(): rows = [bytes(5000) + b'x' for _ in range(8000)]; raise KeyError")
console.push("")
console.push("load()")
for cell in sys.stdin:
    console.push(cell.strip())
    print(flush=True)
"""


def test_the_last_traceback_of_a_console():
    def largest(job):
        job.leak()
        return contents_of(job.pid).holders[0]

    with keeper(sys.executable, "-c", FAILED_CELL) as job:
        assert curing.cure_for([largest(job)]) == "last-traceback"
        job.process.stdin.write(
            b"import sys, traceback; traceback.clear_frames(sys.last_traceback)"
        )
        assert "last_" not in largest(job).path[0]


@pytest.mark.parametrize(
    ("work", "wrong"),
    [
        ("kept.append(numpy.ones((40, 50)).T)", "array-view"),
        ("jobs.put_nowait(bytes(4000) + b'x')", "container"),
        ("logging.Logger.manager.loggerDict; Own.loggerDict.append(bytes(4000) + b'x')", "loggers"),
    ],
)
def test_a_cure_is_not_given_for_a_surface_trait(work, wrong):
    program = (
        "import asyncio, logging, sys, numpy\n"
        "kept, jobs = [], asyncio.Queue()\n"
        "class Own: loggerDict = []\n"
        f"for _ in sys.stdin:\n    for _ in range(60): {work}\n    print(flush=True)"
    )
    with keeper(sys.executable, "-c", program) as job:
        assert curing.cure_for(job.holders()) not in (wrong, "library", None)


def test_an_attribute_is_credited_to_the_package_that_sets_it(tmp_path):
    (site := tmp_path / "lib/python3/site-packages").mkdir(parents=True)
    (site / "tagger.py").write_text(
        "def tag(owner, value):\n"
        "    if not hasattr(owner, 'seen_tags'): owner.seen_tags = []\n"
        "    owner.seen_tags.append(value)\n"
    )
    (info := site / "tagger-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tagger\nVersion: 1.0\n")
    (info / "RECORD").write_text("tagger.py,,\n")
    (job := tmp_path / "job.py").write_text(
        f"import os, sys; sys.path.append({str(site)!r}); import tagger\n"
        "class Model: pass\n"
        "model = Model()\n"
        "for _ in sys.stdin:\n"
        "    for _ in range(60): tagger.tag(model, os.urandom(4000))\n"
        "    print(flush=True)\n"
    )
    with keeper(sys.executable, job) as running:
        first, *_ = holders = running.holders()
    assert (first.path[0], first.package) == ("model.seen_tags", "tagger")
    assert curing.cure_for(holders) == "library"
