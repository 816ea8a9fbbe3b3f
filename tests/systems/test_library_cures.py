"""Each cure for a library is given for its leak on the real library, and stops it."""

import ctypes.util
import runpy
import subprocess
import sys
import time

import pytest
from support import MIB, PROGRAMS, ROOT, curing, needs, wait_for

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]  # some install large packages

ACCURACY = runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"))
SCRIPT = PROGRAMS / "cures_in_libraries.py"


def python_with(*packages):
    """The environment is built once, and kept with the benchmark's."""
    run = ACCURACY["Run"](PROGRAMS, "cures", "", {}, install=list(packages))
    return ACCURACY["build_environment"](run) / "bin" / "python"


@pytest.mark.parametrize("name", curing.OF_LIBRARIES)
def test_a_holders_cure(name):
    curing.check_cure(python_with(*curing.OF_LIBRARIES[name]), SCRIPT, name=name)


def check_by_recording(record, python, name, words, seconds):
    [leak] = record(python, SCRIPT, name, "leaky", seconds).problems
    assert (words in leak["advice"], leak["suspect_package"]) == (True, None), leak["advice"]
    assert record(python, SCRIPT, name, "cured", seconds).report["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("name", "library", "twin"),
    [
        ("openssl", "crypto", "X509_free"),
        ("sqlite", "sqlite3", "sqlite3_finalize"),
        ("zlib", "z", "deflateEnd"),
        ("curl", "curl", "curl_easy_cleanup"),
        ("libxml2", "xml2", "xmlFreeDoc"),
    ],
)
def test_a_handles_twin(record, name, library, twin):
    if not ctypes.util.find_library(library):
        pytest.skip(f"lib{library} is not installed")
    check_by_recording(record, sys.executable, name, twin, 14)


@pytest.mark.parametrize(
    ("name", "package", "words"),
    [
        ("numba", "numba", "numba compiles again"),
        ("torch-compile", "torch", "`torch.compile` compiles again"),
        ("tf-function", "tensorflow-cpu", "`tf.function` traces"),
    ],
)
def test_a_compiler_that_runs_at_every_step(record, name, package, words):
    check_by_recording(record, python_with(package), name, words, 60)


PEAKS = {
    "pandas-concat": (
        "parts = [frame(2) for _ in range(8)]; total = pd.concat(parts).a.sum()",
        "total = sum(frame(2).a.sum() for _ in range(8))",
        "`pd.concat` makes a full copy",
    ),
    "pandas-copies": (
        "wide = frame(6); total = wide.sort_values('a').fillna(0).abs().a.sum()",
        "wide = frame(6)[['a']].copy(); total = wide.sort_values('a').fillna(0).abs().a.sum()",
        "a copy of the whole frame",
    ),
    "pandas-read": (
        "total = pd.read_csv('rows.csv').a.sum()",
        "total = sum(part.a.sum() for part in pd.read_csv('rows.csv', chunksize=50_000))",
        "reads the whole file at once",
    ),
}
PEAK_JOB = """
    import time, numpy as np, pandas as pd
    def frame(millions):
        return pd.DataFrame(np.ones((millions * 10**6, 4)), columns=list("abcd"), copy=False)
    def stage():
        {}
    time.sleep(6)
    stage()
    time.sleep(6)
"""


@pytest.mark.parametrize("name", curing.OF_PEAKS)
def test_a_peaks_cure(record, script, tmp_path, name):
    (tmp_path / "rows.csv").write_text("a,b,c,d\n" + "1,2,3,4\n" * 6_000_000)
    *stages, words = PEAKS[name]
    python = python_with("pandas<3")
    before, after = (record(python, *script(PEAK_JOB.format(x))[1:]).report for x in stages)
    assert words in " ".join(each["advice"] for each in before["findings"])
    assert after["peak_bytes"] < 0.7 * before["peak_bytes"]


LOADER = """
    import sys, time, numpy as np, torch
    names = [f"{n:060}" for n in range(2_000_000)]
    names = np.array(names, "S60") if sys.argv[1] == "cured" else names
    class Lengths(torch.utils.data.Dataset):
        def __len__(self):
            return len(names) // 2000
        def __getitem__(self, index):
            time.sleep(0.03)
            return sum(map(len, names[2000 * index : 2000 * index + 2000]))
    sum(torch.utils.data.DataLoader(Lengths(), num_workers=2))
"""


def test_a_data_loaders_copies(record, script):
    def advice(variant):
        run = record(python_with("torch", "numpy"), *script(LOADER)[1:], variant)
        return [
            each["advice"] for each in run.report["findings"] if each["kind"] == "copy-on-write"
        ]

    assert ("Keep the samples in a numpy" in advice("leaky")[0], advice("cured")) == (True, [])


def test_redis_with_and_without_a_limit(start, finish, tmp_path):
    needs("redis-server", "redis-benchmark")

    def report(*options):
        serve = ["redis-server", "--port", "0", "--unixsocket", "socket", "--save", "", *options]
        supervisor = start(*serve, flags=["--for", "20s"], stdout=subprocess.DEVNULL)
        wait_for((tmp_path / "socket").exists)
        while supervisor.poll() is None:
            fill = "redis-benchmark -s socket -t set -n 200 -c 1 -r 100000000 -d 2000".split()  # noqa: SIM905
            subprocess.run(fill, cwd=tmp_path, capture_output=True, check=False, timeout=60)
            time.sleep(0.1)
        return finish(supervisor).report

    assert "Set `maxmemory`" in report()["findings"][0]["advice"]
    assert report("--maxmemory", "8mb", "--maxmemory-policy", "allkeys-lru")["verdict"] == "healthy"


def test_gunicorn_with_and_without_recycling(start, finish, tmp_path):
    needs("curl")
    (tmp_path / "shop.py").write_text(
        "import os\nkept = []\ndef app(_, begin):\n"
        "    kept.append(os.urandom(500_000))\n    begin('200 OK', [])\n    return []"
    )

    def run(*options):
        serve = [
            python_with("gunicorn"),
            "-m",
            "gunicorn",
            "-b",
            "unix:socket",
            *options,
            "shop:app",
        ]
        supervisor = start(*serve, flags=["--for", "20s", "--no-holders"])
        while supervisor.poll() is None:
            fetch = ["curl", "--noproxy", "*", "--unix-socket", "socket", "http://shop/"]
            subprocess.run(fetch, cwd=tmp_path, capture_output=True, check=False)
            time.sleep(0.05)
        return finish(supervisor)

    assert "--max-requests" in run().problems[0]["advice"]
    assert run("--max-requests", "30").report["peak_bytes"] < 80 * MIB
