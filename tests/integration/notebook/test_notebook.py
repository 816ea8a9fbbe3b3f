"""The magics, and the lines of cells, with a real Jupyter kernel."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from jupyter_client import KernelManager
from support import MEMWHY, memwhy_inline, report_of, wait_for, wait_for_process

from memwhy.diagnose.accounting.holders import walks_of


class Kernel:
    def __init__(self, folder, *before):
        self._manager = manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
        manager.kernel_spec.argv = [*before, sys.executable, *manager.kernel_spec.argv[1:]]
        manager.kernel_spec.env["IPYTHONDIR"] = str(folder / "ipython")
        manager.start_kernel(cwd=str(folder))
        self._client = manager.blocking_client()
        self._client.start_channels()
        self._client.wait_for_ready(120)

    def run(self, cell):
        """Its status, and each kind of output."""
        outputs = {}

        def keep(message):
            outputs.setdefault(message["msg_type"], []).append(message["content"])

        reply = self._client.execute_interactive(cell, output_hook=keep, timeout=180)
        return reply["content"]["status"], outputs

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    started = Kernel(tmp_path_factory.mktemp("kernel"))
    assert started.run("%load_ext memwhy")[0] == "ok"
    yield started
    started.close()


GROWS = """%%memwhy -o {folder}/recording
import os, time
history = []
while len(history) < 280 or not os.path.exists("{folder}/walked"):
    history.append(b"x" * 400_000)
    time.sleep(0.05)
len(history[:280])
"""


def test_a_cell_that_leaks_gets_its_holder_and_keeps_its_value(kernel, tmp_path):
    with ThreadPoolExecutor() as pool:
        walk = pool.submit(wait_for_process, tmp_path / "recording", walks_of)
        walk.add_done_callback(lambda _: (tmp_path / "walked").touch())
        status, outputs = kernel.run(GROWS.format(folder=tmp_path))
    (shown,) = (each["data"] for each in outputs["display_data"])
    assert (status, outputs["execute_result"][0]["data"]["text/plain"]) == ("ok", "280")
    assert shown["text/plain"].startswith("LEAK")
    assert "Kept by    history, a list" in shown["text/plain"]
    assert "<code>history</code>" in shown["text/html"]
    assert kernel.run("del history")[0] == "ok"


def test_a_cell_that_fails_still_fails_and_gets_a_report(kernel):
    status, outputs = kernel.run("%%memwhy\n1 / 0")
    assert (status, outputs["error"][0]["ename"]) == ("error", "ZeroDivisionError")
    assert outputs["display_data"][0]["data"]["text/plain"].startswith("INCONCLUSIVE")


def test_a_wrong_option_is_refused_before_the_cell_runs(kernel):
    status, outputs = kernel.run("%%memwhy --limit lots\nran = True")
    assert (status, "is not a size" in str(outputs)) == ("error", True)
    assert kernel.run("ran")[0] == "error"


def test_the_output_cache_is_out_with_its_count(kernel):
    kernel.run("import numpy; Out.clear()")
    for _ in range(12):
        kernel.run("numpy.ones(1_000_000)")
    text = "".join(each["text"] for each in kernel.run("%memwhy")[1]["stream"])
    (row,) = (line for line in text.splitlines() if re.search(r"\bOut\b", line))
    assert "12" in row.replace("(", " ").split()


def test_a_line_of_a_cell_is_shown_as_the_cell_and_masked_as_source(tmp_path):
    kernel = Kernel(tmp_path, MEMWHY, "run", "-o", "recording", "--")
    try:
        kernel.run("size = 9_000_000")
        kernel.run("import math\nkept = b'Unnamed1' * size + b'token=Named1'")
        site = wait_for(
            lambda: next(
                (x for x in report_of(tmp_path / "recording")["peak_sites"] if x["bytes"] > 6e7),
                None,
            )
        )
    finally:
        kernel.close()
    source = "kept = b'Unnamed1' * size + b'token=***'"
    assert site["caller"] == {
        "file": "Cell In[2]",
        "line": 2,
        "function": "<module>",
        "source": source,
    }
    page = memwhy_inline("report", tmp_path / "recording", "--html", "-").stdout
    assert ("Cell In[2]:2 in" in page, "Unnamed1" in page) == (True, False)


def test_a_notebooks_peak_has_its_variables_and_no_advice_to_delete(tmp_path):
    folder = tmp_path / "recording"
    kernel = Kernel(tmp_path, MEMWHY, "run", "-o", str(folder), "--")
    try:
        kernel.run("frames = b'x' * (150 << 20)\nframes[:1]")
        kernel.run("table = b'y' * (100 << 20)")
        report = wait_for(lambda: (x := report_of(folder))["is_peak_seen"] and x)
    finally:
        kernel.close()
    assert [each["path"][0] for each in report["peak_holders"][:2]] == ["frames", "table"]
    assert report["deletions"] == []
