"""Real Node, Go and Fortran programs, in runs too short to need a trend."""

import subprocess

import pytest
from support import MIB, PROGRAMS, functions, needs
from support.languages import go_program, source_of


@pytest.mark.parametrize("flag", ["--max-old-space-size", "--max-heap-size"])
def test_node_at_its_heap_limit(record, flag):
    needs("node")
    line = f"ulimit -c 0; exec node {flag}=32 {PROGRAMS}/keeper.js objects 60"
    run = record("sh", "-c", line)
    death = run.problems[0]
    assert (death["kind"], source_of(run.report, death)) == ("out-of-memory", "node-heap")
    assert f"32 MiB, `{flag}`" in death["summary"]


def test_gos_own_figures_are_read_from_a_stripped_program(record, tmp_path):
    program = go_program(tmp_path, "keeper", "-ldflags=-s -w")
    run = record(program, "clean", 3, env={"GOGC": "50", "GOMEMLIMIT": "300MiB"})
    collector = run.root.gauges["go"]
    last = dict(zip(collector.names, collector.low[-1], strict=True))
    assert 20e6 < last["marked"] < 23e6
    assert last["goal"] == pytest.approx(1.5 * last["marked"], rel=0.01)
    assert (last["limit"], last["collections"] > 1) == (300 * MIB, True)


@pytest.fixture
def solver(tmp_path):
    needs("gfortran")
    subprocess.run(
        ["gfortran", "-g", PROGRAMS / "solver.f90", "-o", "job"], cwd=tmp_path, check=True
    )
    return tmp_path / "job"


def test_fortrans_static_data_is_named_in_the_peak(record, solver):
    sites = record(solver).report["peak_sites"]
    assert {functions(site)[0]: site["bytes"] for site in sites[:3]} == {
        "solver::table": pytest.approx(40e6, rel=0.02),
        "common /scratch/": pytest.approx(24e6, rel=0.02),
        "solver::new_grid": pytest.approx(16e6, rel=0.02),
    }


def test_a_refused_allocate(record, solver):
    (death,) = record("sh", "-c", f"ulimit -v 500000; exec {solver} huge").problems
    assert "refused 763 MiB" in death["summary"]
    assert "solver.f90:15 asked for it" in death["summary"]
    assert not any("backtrace" in name for site in death["sites"] for name in functions(site))
