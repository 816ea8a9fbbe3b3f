"""Each kind of finding, and its look-alikes, from a real process.

A job that needs nothing of the recorder which another does not check is judged from its recording
in benchmarks/corpus.
"""

import sys

import pytest
from support import CASES, MIB, ROOT, functions
from support.runs import Run

from memwhy.diagnose.accounting.holders import walks_of

pytestmark = pytest.mark.unreported

SECONDS = "13"
PACED = """
import time
def ticks(seconds, rate):
    start = time.monotonic()
    for index in range(int(seconds * rate)):
        time.sleep(max(0, start + index / rate - time.monotonic()))
        yield index
"""


@pytest.fixture
def pattern(record):
    return lambda name, seconds=SECONDS: record(
        sys.executable, CASES / f"pattern-{name}" / "workload.py", seconds
    )


@pytest.fixture
def paced(record, script):
    def paced(source, **options):
        script(PACED, name="paced.py")
        return record(*script(source), **options)

    return paced


def replayed(name):
    return Run(ROOT / "benchmarks" / "corpus" / f"pattern-{name}.default" / "recording", 0, "", "")


def only_problem(run, kind, memory):
    assert [(each["kind"], each["memory"]) for each in run.problems] == [(kind, memory)], run.text
    assert run.report["verdict"] == "problem"
    return run.problems[0]


def note(run, kind):
    assert run.report["verdict"] == "healthy", run.text
    return next(finding for finding in run.report["findings"] if finding["kind"] == kind)


def test_one_small_worker_among_large_ones():
    leak = only_problem(replayed("one-of-eight"), "leak", "heap")
    assert len(leak["processes"]) == 1
    assert leak["sites"][0]["caller"]["line"] == 32


def test_a_slow_leak_beneath_a_sawtooth(pattern):
    leak = only_problem(pattern("slow-under-sawtooth", "30"), "leak", "heap")
    assert leak["sites"][0]["caller"]["line"] == 16


def test_a_leak_in_rare_steps(record_until, script):
    """The rate comes from the list's length, which is read once a second from when a walk has found
    it. So a step's time is a second off at worst, and it takes several to give the rate."""

    def has_counted_enough(process):
        lengths = [x.entries.low for walk in walks_of(process) for x in walk.entries.values()]
        return any(len(each) and each[-1] - each[0] >= 6 for each in lengths)

    job = """
        import select, time
        kept, start = [], time.monotonic() + 1
        while not select.select([0], [], [], max(0, start + 2.5 * len(kept) - time.monotonic()))[0]:
            kept.append(b"x" * (10 << 20))
    """
    leak = only_problem(record_until(has_counted_enough, *script(job)), "leak", "heap")
    assert leak["bytes_per_second"] == pytest.approx(4 * MIB, rel=0.15)
    assert leak["sites"][0]["caller"]["line"] == 4


def test_one_value_that_is_built_anew_and_ever_larger(paced):
    job = """
        from paced import ticks
        text = b""
        for tick in ticks(13, 5):
            text += b"x" * (1 << 20)
    """
    leak = only_problem(paced(job, flags=["--no-holders"]), "leak", "heap")
    assert "one value larger and larger" in leak["advice"]


def test_a_native_leak_on_a_thread(record, build):
    leak = only_problem(record(build("grow.c"), "thread", SECONDS), "leak", "heap")
    assert leak["sites"][0]["caller"]["function"] == "leak_on_a_thread"
    assert leak["bytes_per_second"] == pytest.approx(4e6, rel=0.1)


def test_mappings_that_the_tracer_never_saw(record, build):
    leak = only_problem(record(build("grow.c"), "raw", SECONDS), "leak", "heap")
    assert leak["unexplained_bytes"] > 0.9 * leak["growth_bytes"]
    assert "anonymous mappings" in leak["summary"]


def test_a_leak_without_stacks(record, build):
    run = record(build("grow.c"), "thread", SECONDS, flags=["--no-trace"])
    assert not only_problem(run, "leak", "heap")["sites"]
    assert "Record without `--no-trace`" in run.text


def test_growth_with_neither_stacks_nor_chunks_may_be_fragmentation(record, build):
    run = record(build("grow.c"), "thread", SECONDS, flags=["--no-trace", "--no-holders"])
    growth = only_problem(run, "grew", "heap")
    assert "thread heaps" in growth["summary"]
    assert "a leak or fragmentation" in growth["advice"]


def test_shared_mappings(record, build):
    leak = only_problem(record(build("grow.c"), "shared", SECONDS), "leak", "shared")
    assert "map_shared" in functions(leak["sites"][0])


def test_threads(pattern):
    leak = only_problem(pattern("thread-stacks"), "leak", "stack")
    assert "threading.Thread" in leak["sites"][0]["caller"]["source"]


def test_child_processes(pattern):
    leak = only_problem(pattern("child-processes"), "leak", "processes")
    assert "subprocess.Popen" in leak["sites"][0]["caller"]["source"]


def test_segments_that_nobody_unlinks(pattern):
    leak = only_problem(pattern("shm-orphan-segments"), "leak", "shared")
    assert leak["bytes_per_second"] == pytest.approx(12 * MIB, rel=0.15)
    assert leak["sites"][0]["caller"]["function"] == "publish"


def test_a_pinned_heap(pattern):
    advice = only_problem(pattern("frag-pinned-heap"), "fragmentation", "heap")["advice"]
    assert "MALLOC_MMAP_THRESHOLD_" in advice
    assert "MALLOC_ARENA_MAX" not in advice


def test_thread_arenas(record, build):
    run = record(build("grow.c"), "arenas", SECONDS, env={"MALLOC_ARENA_MAX": "32"})
    assert "MALLOC_ARENA_MAX" in only_problem(run, "fragmentation", "heap")["advice"]


def test_copy_on_write(pattern):
    finding = only_problem(pattern("cow-forked-readers", "16"), "copy-on-write", "heap")
    assert finding["ceiling_bytes"] == pytest.approx(400 * MIB, rel=0.15)


def test_a_cache_that_fills():
    finding = note(replayed("lru-plateau"), "levelled-off")
    assert finding["sites"][0]["caller"]["function"] == "tile"


def test_a_buffer_that_is_touched_gradually(pattern):
    finding = note(pattern("zeros-touched-gradually"), "filling-reserve")
    assert finding["ceiling_bytes"] == pytest.approx(424 * MIB, rel=0.05)


def test_a_list_that_doubles_is_no_reserve(paced):
    run = paced("""
        import numpy
        from paced import ticks
        rows = numpy.zeros((4, 50_000))
        for tick in ticks(12, 20):
            if tick == len(rows):
                larger = numpy.zeros((2 * tick, 50_000))
                larger[:tick] = rows
                rows = larger
            rows[tick] = 1
    """)
    only_problem(run, "leak", "heap")


def test_mapped_file_pages(pattern):
    assert note(pattern("mmap-file-scan"), "file-cache")["growth_bytes"] > 200 * MIB


def test_a_spike_between_readings(pattern):
    run = pattern("warmup-then-spike")
    assert note(run, "spike")["sites"][0]["caller"]["function"] == "export"
    assert run.report["peak_bytes"] == pytest.approx(239 * MIB, rel=0.1)


def test_phases():
    assert replayed("sqlite-phases").report["verdict"] == "healthy"


def test_recycled_workers(paced):
    run = paced("""
        import multiprocessing
        from paced import ticks
        def work(_):
            kept = [b"x" * 300_000 for _ in ticks(4, 20)]
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            pool.map(work, range(6), chunksize=1)
    """)
    assert "replaced" in note(run, "levelled-off")["summary"]


@pytest.mark.parametrize("thread", ["", "threading.Thread(target=wait, daemon=True).start()"])
def test_a_short_loader_is_no_leak(paced, thread):
    run = paced(f"""
        import threading
        from paced import ticks
        def wait():
            threading.Event().wait()
        {thread}
        rows = [[bytes(3000) for _ in range(200)] for _ in ticks(2, 50)]
    """)
    assert run.report["verdict"] == "inconclusive"
    assert run.report["findings"][0]["sites"][0]["caller"]["line"] == 6


def test_marks_give_bytes_per_step_and_make_a_short_run_enough(paced):
    run = paced("""
        import memwhy
        from paced import ticks
        kept = []
        for tick in ticks(5, 5):
            kept.append(b"x" * 3_000_000)
            memwhy.mark("round")
    """)
    assert only_problem(run, "leak", "heap")["bytes_per_step"] == pytest.approx(3e6, rel=0.15)
    assert "a step" in run.text


def test_marks_from_a_shell(record):
    run = record("sh", "-c", 'for i in 1 1 2 2 3 3; do echo "epoch $i" >>"$MEMWHY_MARKS"; done')
    assert [name for _, name in run.recording.hosts[0].marks] == ["epoch 1", "epoch 2", "epoch 3"]
