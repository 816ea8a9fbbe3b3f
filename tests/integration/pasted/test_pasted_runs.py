"""What real runtimes print as they run out of memory, pasted into `memwhy report`."""

import json
import subprocess
import sys

import pytest
from support import memwhy, needs

HOG = """
import java.util.*;
public class Hog {
    static List<byte[]> kept = new ArrayList<>();
    static void keep() { kept.add(new byte[20_000]); }
    public static void main(String[] arguments) {
        try { while (true) keep(); }
        catch (OutOfMemoryError error) { kept = null; throw error; }
    }
}
"""


def first_finding(*command):
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    thread = f"It dies like this:\n\n```\n{done.stdout}{done.stderr}```\n\nWhat can I do?\n"
    finding = json.loads(memwhy("report", "--json", "-", input=thread).stdout)["findings"][0]
    assert finding["kind"] == "out-of-memory"
    return finding


@pytest.mark.parametrize("collector", ["G1", "Serial"])
def test_a_jvms_gc_log_and_its_error(collector, tmp_path):
    needs("java")
    (tmp_path / "Hog.java").write_text(HOG)
    options = "-Xmx48m", "-Xlog:gc*", f"-XX:+Use{collector}GC"
    finding = first_finding("java", *options, tmp_path / "Hog.java")
    assert finding["memory"] == "java-heap"
    assert "Hog.keep (Hog.java:5)" in finding["summary"]


def test_nodes_fatal_message():
    needs("node")
    script = "ulimit -c 0; node --max-old-space-size=32 -e 'for (const a = [];;) a.push({})'"
    finding = first_finding("sh", "-c", script)
    assert finding["memory"] == "node-heap"
    assert "its last collection left" in finding["summary"]


def test_numpys_refusal():
    finding = first_finding(sys.executable, "-c", "import numpy\nnumpy.ones((2**23, 2**23))")
    assert "512 TiB for one float64 array" in finding["summary"]
    assert "(<string>:2)" in finding["summary"]
