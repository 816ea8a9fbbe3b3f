"""Runtimes' own messages and logs. The samples of Node, Go, Native Memory Tracking and the unified
GC log are from real runs."""

import pytest
from support import ROOT
from support.pasting import GIB, MIB, collapsed, recording_of, report_of, sample

from memwhy.errors import MemwhyError
from memwhy.runtimes.jvm.counters import counters_of

THREADS = ROOT / "tests" / "data" / "threads"
OOM = 'Exception in thread "main" java.lang.OutOfMemoryError: '
TF = "2026-05-02 10:01:08.21: I tensorflow/core/common_runtime/gpu/"
CREATED = (
    TF + "gpu_device.cc:1886] Created device /device:GPU:0 with {} MB memory: pci bus id: {}\n"
)
JAVACPP = (
    f"{OOM}Cannot allocate new FloatPointer(300): totalBytes = 2M, physicalBytes = 4101M\n"
    "\tat org.bytedeco.javacpp.FloatPointer.<init>(FloatPointer.java:76)\n"
    "\tat shop.Model.score(Model.java:31)\n"
    "Caused by: java.lang.OutOfMemoryError: Physical memory usage is too high: "
    "physicalBytes (4101M) > maxPhysicalBytes (4096M)\n"
)
NUMPY = (
    'Traceback (most recent call last):\n  File "pairs.py", line 5, in distances\n'
    '    return np.ones((n, n))\n  File "/env/site-packages/numpy/numeric.py", line 9, in ones\n'
    "numpy._core._exceptions._ArrayMemoryError: Unable to allocate {} for an array with shape "
    "(90, 90) and data type float64\n"
)


@pytest.mark.parametrize(
    ("text", "memory", "words"),
    [
        (
            f"{OOM}Java heap space\n\tat java.base/java.util.Arrays.copyOf(Arrays.java:3)\n"
            "\tat app//shop.Cart.add(Cart.java:12)\n",
            "java-heap",
            ["shop.Cart.add (Cart.java:12)", "-Xmx", "--jfr"],
        ),
        (f"{OOM}GC overhead limit exceeded", "java-heap", ["Java heap"]),
        (f"{OOM}Metaspace", "java-metaspace", ["MaxMetaspaceSize"]),
        (f"{OOM}unable to create native thread: possibly out of", "stack", ["ulimit -u"]),
        (f"{OOM}Requested array size exceeds VM limit", "heap", ["longer than Java allows"]),
        (OOM, "heap", ["does not say which"]),
        (f"{OOM}\nCaused by: {OOM}Metaspace", "java-metaspace", []),
        (
            (THREADS / "java-error.txt").read_text(),
            "java-direct",
            ["asked for 16 MiB", "limit is 1 GiB", "Segment.open (Segment.java:88)"],
        ),
        (
            "io.netty.util.internal.OutOfDirectMemoryError: failed to allocate 16777216 byte(s) "
            "of direct memory (used: 2147483648, max: 2147483648)",
            "java-direct",
            ["2 GiB was in use"],
        ),
        (
            "# Native memory allocation (mmap) failed to map 1073741824 bytes for committing",
            "heap",
            ["outside its Java heap", "1 GiB"],
        ),
        (JAVACPP, "heap", ["limit is 4 GiB", "only 2 MiB", "shop.Model.score", "PointerScope"]),
        (
            f"{OOM}Failed to allocate memory: totalBytes (900M + 200M) > maxBytes (1G)",
            "heap",
            ["asked for 200 MiB, 900 MiB was in use, the limit is 1 GiB"],
        ),
        (sample("node-heap-limit.txt"), "node-heap", ["left 63 MiB", "--max-old-space-size"]),
        (
            sample("go-out-of-memory.txt"),
            "go-heap",
            ["64 MiB, 1.2 GiB was in use", "main.load (/srv/hog/hog.go:3)"],
        ),
        (NUMPY.format("60.3 GiB"), "heap", ["60 GiB", "distances (pairs.py:5)", "shape is meant"]),
        (NUMPY.format("184. MiB"), "heap", ["184 MiB", "other data had filled"]),
        (
            (THREADS / "tensorflow-gpu.txt").read_text(),
            "gpu",
            ["only 388 MiB", "set aside 22 GiB", "TF_FORCE_GPU_ALLOW_GROWTH=true"],
        ),
        (
            "".join(
                f"{TF}driver.cc:775] failed to allocate {9 - n}.00G ({(9 - n) * GIB} bytes) from "
                "device: CUDA_ERROR_OUT_OF_MEMORY: out of memory\n"
                for n in range(9)
            ),
            "gpu",
            ["refused 9 GiB", "TF_FORCE_GPU_ALLOW_GROWTH"],
        ),
        (
            f"{TF}bfc_allocator.cc:479] Allocator (GPU_1_bfc) ran out of memory trying to allocate "
            f"2.00GiB (rounded to 2147483648)\n{TF}bfc_allocator.cc:1107] Stats:\n"
            f"Limit:   {10 * GIB}\nInUse:   {9 * GIB}\nMaxInUse:   {9 * GIB}\n",
            "gpu",
            ["2 GiB on GPU 1", "10 GiB there, of which 9 GiB", "smaller batch"],
        ),
        (
            "ResourceExhaustedError: OOM when allocating tensor with shape[8,64] and type float on "
            "/job:localhost/replica:0/task:0/device:CPU:0 by allocator cpu",
            "heap",
            ["shape[8,64] on the host"],
        ),
        (
            "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying "
            f"to allocate {4 * GIB} bytes.\nBufferAssignment stats:\n  total allocation: 14.4GiB\n",
            "gpu",
            ["XLA was refused 4 GiB", "needs 14 GiB", "XLA_PYTHON_CLIENT_PREALLOCATE"],
        ),
        (sample("gc-java8-full.txt"), "java-heap", ["14 old collections", "1.3 GiB of 1.9 GiB"]),
    ],
)
def test_a_runtimes_out_of_memory_error_is_recognised(text, memory, words):
    for form in (text, collapsed(text), f"It fails with this:\n\n```\n{text}\n```\nAny idea?"):
        (finding,) = report_of(form).findings
        assert (finding.kind, finding.memory) == ("out-of-memory", memory)
        assert [each for each in words if each not in f"{finding.summary} {finding.advice}"] == []


@pytest.mark.parametrize(
    "text",
    [
        "try { run(); } catch (java.lang.OutOfMemoryError error) { retry(); }",
        "grpc.RpcError: RESOURCE_EXHAUSTED: Received message larger than max (9 vs. 4)",
        f"{TF}bfc_allocator.cc:290] Allocator (GPU_0_bfc) ran out of memory trying to allocate "
        "2.00GiB. The caller indicates that this is not a failure, but may be slower.",
    ],
)
def test_a_harmless_allocator_message_is_no_out_of_memory_error(text):
    with pytest.raises(MemwhyError, match="no format"):
        report_of(text)


@pytest.mark.parametrize(
    ("second", "kinds"),
    [((400, "0:3b"), ["gpu-hoarding"]), ((400, "0:af"), []), ((21000, "0:3b"), [])],
)
def test_a_process_starved_by_another_on_the_same_gpu(second, kinds):
    report = report_of(CREATED.format(22000, "0:3b") + CREATED.format(*second))
    assert [each.kind for each in report.findings] == kinds
    assert "set aside" in report.summary


def test_other_tools_lines_do_not_change_which_library_is_blamed():
    text = (THREADS / "tensorflow-gpu.txt").read_text() + "\njax==0.4.1\nIt is an H100 80GB HBM3.\n"
    assert report_of(text).summary.startswith(
        "TensorFlow in process 7731 was refused 512 MiB on GPU"
    )


def test_a_gc_log_is_judged_by_what_collections_leave():
    (leak,) = report_of(sample("gc-g1-leak.txt")).findings
    assert (leak.kind, leak.memory) == ("leak", "java-heap")
    assert leak.bytes_per_second == pytest.approx(14_000 / 0.0042, rel=0.15)
    assert report_of(sample("gc-parallel-level.txt")).verdict == "healthy"


def test_young_collections_alone_prove_no_leak():
    young = "[{}.000s][info][gc] GC(1) Pause Young (Allocation Failure) 900M->{}M(2000M) 1.0ms\n"
    report = report_of("".join(young.format(10 * n, 100 + 10 * n) for n in range(40)))
    assert (report.verdict, "may be garbage" in report.summary) == ("inconclusive", True)


@pytest.mark.parametrize(
    "line",
    [
        "1.500: [GC [PSYoungGen: 600K->10K(700K)] 92160K->40960K(204800K), 0.1 secs]",
        "1.500: [GC 1.500: [ParNew: 600K->10K(700K), 0.1 secs] 92160K->40960K(204800K), 0.1 secs]",
        "1.500: [Full GC 1.500: [CMS1.6: [CMS-concurrent-mark: 1.0/1.1 secs]\n (concurrent mode "
        "failure): 9K->8K(9K), 1.0 secs] 92160K->40960K(204800K), [Metaspace: 6K->6K(9K)]]",
        "1.500: [GC pause (G1 Evacuation Pause) (young) 90M->40M(200M), 0.1 secs]",
        "1.500: [GC pause (G1 Evacuation Pause) (mixed), 0.1 secs]\n   [Other: 0.2 ms]\n   [Eden: "
        "9.0M(9.0M)->0.0B(9.0M) Survivors: 1.0M->2.0M Heap: 90.0M(200.0M)->40.0M(200.0M)]",
        "[1.500s][info][gc,heap] GC(3) PSYoungGen: 600K(700K)->10K(700K)\n"
        "[1.500s][info][gc] GC(3) Pause Full (Ergonomics) 90M->40M(200M) 3.2ms",
        "[1,500s][info][gc] GC(3) Garbage Collection (Warmup) 90M(45%)->40M(20%)",
        "[2026-03-04T10:12:00.000+0100][gc] GC(3) Concurrent cleanup 90M->40M(200M) 0.1ms",
    ],
)
def test_each_collectors_line_gives_the_whole_heap(line):
    (process,) = recording_of(line).processes.values()
    assert (counters_of(process).used.peak, counters_of(process).old_used.peak) == (
        90 * MIB,
        40 * MIB,
    )


def test_collections_that_were_asked_for_do_not_show_a_full_heap():
    line = "[{}.000s][info][gc] GC(1) Pause Full (System.gc()) 80M->70M(100M) 1.0ms\n"
    assert report_of("".join(map(line.format, range(20)))).verdict == "healthy"


def test_native_memory_tracking_is_one_snapshot_by_category():
    report = report_of(sample("native-memory.txt"))
    assert (report.verdict, report.peak_bytes) == ("inconclusive", 127_971 << 10)
    assert "committed 125 MiB: Java Heap 64 MiB, GC 39 MiB" in report.summary


def test_two_summaries_of_native_memory_are_compared_by_category():
    summary = (
        "Total: reserved=9000MB, committed={}MB\n- Java Heap (reserved=512MB, committed=512MB)\n"
    )
    summary += "- Internal (reserved=900MB, committed={}MB)\n"
    text = f"At the start:\n{summary.format(612, 100)}\nA day later:\n{summary.format(1412, 900)}"
    (comparison,) = report_of(text).thread.comparisons
    assert [(x.name, x.after) for x in comparison.categories] == [("Internal", "900 MiB")]
