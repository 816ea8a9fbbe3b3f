"""Each export is read back by its format's own reader."""

import csv
import io
import shutil
import subprocess
import sys

import pyarrow.parquet
import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2
from support import ROOT, memwhy
from support.synthetic import MIB, T, process, recording

import memwhy as api
from memwhy.diagnose.accounting.job import Job
from memwhy.render.exports import csv as csv_export
from memwhy.render.mask import NoMask

LEAK = ROOT / "tests" / "recordings" / "leak"


@pytest.fixture
def export(tmp_path):
    def export(name):
        done = memwhy("export", LEAK, "--format", name, "-o", tmp_path / name)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
        return tmp_path / name

    return export


def test_csv_and_parquet_hold_the_same_series(export):
    rows = list(csv.DictReader(export("csv").open()))
    table = pyarrow.parquet.read_table(export("parquet")).to_pylist()
    assert rows == [{k: "" if v is None else str(v) for k, v in row.items()} for row in table]
    for each in api.open(LEAK).processes:
        own = [row["highest_rss_bytes"] for row in table if row["process"] == each.id]
        assert max(own, default=0) == pytest.approx(each.peak_rss_bytes, abs=6 * MIB)


def test_the_csv_is_judged_as_its_recording_is(export):
    (finding,) = (each for each in api.open(export("csv")).findings if each.kind == "leak")
    truth = api.open(LEAK).findings[0]
    assert finding.bytes_per_second == pytest.approx(truth.bytes_per_second, rel=0.1)


@pytest.mark.parametrize("label", ["=1+1", "+x", "-x", "@x", " =x", "a;=x", "\t=x", "x\r=y"])
def test_no_formula_in_a_csv(label):
    text = csv_export.export(Job(recording(process(T, label=label))), None, NoMask()).decode()
    for delimiter in ",;":
        cells = (c for row in csv.reader(io.StringIO(text), delimiter=delimiter) for c in row)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_pprof(export):
    if not shutil.which("go"):
        pytest.skip("Go, whose pprof reads the profile, is not installed")
    command = ["go", "tool", "pprof", "-symbolize=none", "-unit=B", "-lines", "-top", "-cum"]
    text = subprocess.check_output([*command, "-nodecount=200", export("pprof")], text=True)
    finding = api.open(LEAK).findings[0]
    caller = finding.sites[0].caller
    row = next(line for line in text.splitlines() if f"{caller.file}:{caller.line}" in line)
    assert "Type: growth" in text
    assert int(row.split()[3].rstrip("B")) == pytest.approx(finding.growth_bytes, rel=0.15)


def test_perfetto(export):
    trace = perfetto_trace_pb2.Trace.FromString(export("perfetto").read_bytes())
    tracks = {p.track_descriptor.uuid: p.track_descriptor.name for p in trace.packet}
    events = [p.track_event for p in trace.packet if p.HasField("track_event")]
    sizes = [each.counter_value for each in events if tracks[each.track_uuid] == "whole job"]
    report = api.open(LEAK)
    assert max(sizes) == pytest.approx(report.peak_bytes, rel=0.05)
    assert {each.label for each in report.processes} <= {each.name for each in events}


def test_a_missing_extra_is_named_with_a_command_that_needs_no_checkout(tmp_path):
    code = "import sys; from memwhy.cli import main; sys.modules['pyarrow'] = None; main()"
    command = [sys.executable, "-c", code, "export", LEAK, "--format", "parquet", "-o", "x"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 2
    install = done.stderr.split("`")[1]
    install += " --offline --dry-run --no-cache"
    checked = subprocess.run(install, shell=True, capture_output=True, check=True)
    assert b"1 package" in checked.stderr
