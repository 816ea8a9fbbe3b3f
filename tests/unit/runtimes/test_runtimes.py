"""What is known of each runtime, on recordings made from formulas. Sizes are in MiB."""

import struct

import numpy as np
import pytest
from support.synthetic import MIB, T, process, readings, recording

from memwhy import runtimes
from memwhy.diagnose import diagnose
from memwhy.model.roles import Launch
from memwhy.model.series import Readings
from memwhy.model.sites import Frame, Site
from memwhy.probes import launchers, settings
from memwhy.probes.code import origins, symbols
from memwhy.probes.elf import Elf
from memwhy.probes.runtimes.go import collector as go
from memwhy.probes.runtimes.jvm import counters as jvm
from memwhy.runtimes.jvm import native
from memwhy.runtimes.jvm.counters import ON_REQUEST

PAGES = Site("reservation", (Frame("v8::base::OS::Allocate", library="/bin/node", address=1),))


def verdict(*processes):
    report = diagnose(recording(*processes))
    return report.verdict, [each.memory for each in report.findings if each.severity == "problem"]


def test_javacpps_own_cap_is_mentioned():
    job = process(20 + 5 * T, libraries=("/cache/libjnijavacpp.so",))
    assert "maxPhysicalBytes" in diagnose(recording(job)).findings[0].advice


@pytest.mark.parametrize("data", [b"", jvm.MAGIC + b"\xff" * 100, jvm.MAGIC + b"\x7f" * 100])
def test_damaged_perf_counters_are_ignored(data):
    assert jvm.parse(data) is None


def old_generation(live, garbage_rate, collected_s):
    """It is counted at each young collection, and loses its garbage at the given times."""
    seen_s = T // 3.4 * 3.4
    cleared_s = np.array([0, *collected_s])
    since_s = seen_s - cleared_s[np.searchsorted(cleared_s, seen_s, "right") - 1]
    old = 30 + np.interp(seen_s, T, live) + garbage_rate * since_s
    counters = {"used": old, "old_used": old, "committed": 900, "maximum": 1000}
    return diagnose(recording(process(900, {}, jvm=counters)))


@pytest.mark.parametrize("collected_s", range(30, 55, 3))
def test_a_late_collection_hides_no_leak_and_makes_none(collected_s):
    (leak,) = old_generation(2 * T, 0.9, [collected_s]).findings
    assert (leak.memory, leak.bytes_per_second) == ("java-heap", pytest.approx(2 * MIB, rel=0.3))
    assert old_generation(10 * np.minimum(T, 20), 0.9, [collected_s]).verdict == "healthy"


def test_loaded_data_does_not_make_garbage_look_as_if_most_of_it_survived():
    seen_s = T // 3 * 3
    loaded, promoted = 20 * np.minimum(seen_s, 6), 1.5 * np.maximum(seen_s - 6, 0)
    old = 20 + loaded + promoted - 40 * (seen_s >= 51)
    counters = {"used": old, "old_used": old, "committed": 900, "maximum": 1000}
    counters |= {"collections": T // 3, "old_collections": T // 48, "full_collections": 0 * T}
    assert diagnose(recording(process(900, {}, jvm=counters))).verdict != "problem"


@pytest.mark.parametrize(("rate", "word"), [(5, "problem"), (0, "healthy")])
def test_three_full_gcs_are_enough_for_a_verdict(rate, word):
    old = 200 + rate * T + 30 * (T % 19)
    counters = {"used": old + 9, "old_used": old, "committed": 2000, "collections": T // 1}
    assert verdict(process(2000, {}, jvm=counters))[0] == word


def test_a_jvm_with_no_counters_is_never_healthy():
    command = ("java", "-XX:+PerfDisableSharedMem", "Main")
    report = diagnose(recording(process(400, {}, command=command, libraries=("/jdk/libjvm.so",))))
    assert report.verdict == "inconclusive"
    assert any("PerfDisableSharedMem" in spot.advice for spot in report.blind_spots)


@pytest.mark.parametrize(("errors", "kinds"), [("0", []), ("1", ["out-of-memory"])])
def test_frequent_gcs_are_not_out_of_memory_unless_the_jvm_threw(errors, kinds):
    counters = {"used": 90, "old_used": 60, "committed": 100, "maximum": 100, "old_maximum": 70}
    counters |= {"collections": 9 * T, "full_collections": 9 * T, "old_collections": 9 * T}
    job = process(120, jvm=counters, has_ended=True, status=1 << 8, facts={"java-errors": errors})
    assert [each.kind for each in diagnose(recording(job)).findings] == kinds


@pytest.mark.parametrize(
    ("fulls", "cause", "kinds"), [(2, 0, ["out-of-memory"]), (1, 0, []), (2, ON_REQUEST, [])]
)
def test_a_survived_error_shows_though_a_later_collection_hid_its_cause(fulls, cause, kinds):
    counters = {"used": 10, "old_used": 1, "committed": 32, "maximum": 32, "old_maximum": 32}
    counters |= {"collections": 9 * T, "full_collections": fulls * (T > 30), "cause": cause / MIB}
    job = process(60, jvm=counters, has_ended=True, status=0, facts={"java-errors": "1"})
    assert [each.kind for each in diagnose(recording(job)).findings] == kinds


@pytest.mark.parametrize(
    ("symbol", "method"),
    [
        ("Java_org_tensorflow_Tensor_allocate", "org.tensorflow.Tensor.allocate"),
        ("Java_a_c_1api_Outer_00024Inner_run__ILjava_lang_String_2", "a.c_api.Outer$Inner.run"),
        ("Java_org_sqlite_NativeDB__1open_1utf8", "org.sqlite.NativeDB._open_utf8"),
    ],
)
def test_jni_symbols_are_decoded(symbol, method):
    assert native.decode(symbol) == method


def collected(live, garbage_rate, factor, times):
    """A heap whose collector starts when it is `factor` times what the last one left."""
    sizes, marks, counts = [], [], []
    marked, garbage, count = live[0], 0.0, 1
    for size, step_s in zip(live, np.diff(times, prepend=0), strict=True):
        garbage += garbage_rate * step_s
        if size + garbage > factor * marked:
            marked, garbage, count = size, 0.0, count + 1
        sizes.append(size + garbage), marks.append(marked), counts.append(count)
    return np.array(sizes), np.array(marks), np.array(counts)


def node(live, garbage_rate, times=T, **fields):
    sizes = collected(live, garbage_rate, 4, times)[0]
    return process(20 + sizes, {PAGES: sizes}, times=times, executable="/bin/node", **fields)


def go_job(live, garbage_rate, times=T, is_read=True):
    used, marked, counts = collected(live, garbage_rate, 2, times)
    columns = {"used": used, "marked": marked, "goal": 2 * marked, "limit": 0}
    gauges = {"go": readings(Readings, times, **columns, collections=counts)} if is_read else {}
    resident = np.maximum.accumulate(used) + 5
    return process(resident, times=times, facts={"runtime": "go"}, gauges=gauges)


@pytest.mark.parametrize("make", [node, go_job, lambda *a: go_job(*a, is_read=False)])
@pytest.mark.parametrize("base", [10, 40, 400])
@pytest.mark.parametrize("garbage_rate", [0.5, 3, 10, 50])
@pytest.mark.parametrize("length_s", [15, 60, 600])
def test_garbage_is_never_a_leak(make, base, garbage_rate, length_s):
    times = np.linspace(0, length_s, 301)
    loaded = 5 + base * np.minimum(times / 2, 1)
    assert verdict(make(loaded, garbage_rate, times))[1] == []


@pytest.mark.parametrize("make", [node, go_job, lambda *a: go_job(*a, is_read=False)])
@pytest.mark.parametrize("base", [10, 400])
@pytest.mark.parametrize("garbage_rate", [0, 3, 50])
@pytest.mark.parametrize("length_s", [15, 60, 600])
def test_a_leak_is_never_healthy(make, base, garbage_rate, length_s):
    times = np.linspace(0, length_s, 301)
    assert verdict(make(base + 3 * times, garbage_rate, times))[0] != "healthy"


def test_enough_gcs_give_a_verdict():
    assert verdict(node(30 + 0 * T, 20)) == verdict(go_job(30 + 0 * T, 20)) == ("healthy", [])
    assert verdict(node(5 + 10 * T, 0)) == ("problem", ["node-heap"])
    assert verdict(go_job(30 + 3 * T, 20)) == ("problem", ["go-heap"])


def test_with_no_gc_the_report_says_how_long_to_record():
    report = diagnose(recording(go_job(400 + 0 * T, 2)))
    assert report.verdict == "inconclusive"
    assert "Record for 5 min or more" in " ".join(spot.advice for spot in report.blind_spots)


@pytest.mark.parametrize(("limit", "kind"), [(150, "out-of-memory"), (900, None)])
def test_node_that_aborts(limit, kind):
    command = ("node", f"--max_old_space_size={limit}", "app.js")
    job = node(140 + 0 * T, 0, command=command, has_ended=True, status=6)
    assert next((each.kind for each in diagnose(recording(job)).findings), None) == kind


def test_gos_soft_limit_from_its_setting():
    job = process(50, facts={"runtime": "go"}, settings={"GOMEMLIMIT": "2GiB"})
    limit = diagnose(recording(job)).limits[-1]
    assert (limit.setting, limit.value) == ("GOMEMLIMIT", 2048 * MIB)


def test_gos_gc_controller_is_found_only_where_its_formulas_hold():
    def variables(goal):
        settings = struct.pack("<i4xqQ", 50, 2**63 - 1, 2 * MIB)
        pacing = struct.pack("<11Q", goal, 0, 0, 0, 9 * MIB, 0, 0, 0, 0, 0, 8 * MIB)
        return b"\1" * 800 + settings + bytes(48) + pacing + bytes(800)

    assert go.locate(variables(12 * MIB)) == (800, 72)
    assert go.locate(variables(13 * MIB)) is None


@pytest.mark.parametrize("data", [b"", b"#!/bin/sh\n" * 20, b"\x7fELF\2\1" + b"\xff" * 200])
def test_files_that_are_not_elf_programs_are_tolerated(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    elf = Elf(str(tmp_path / "file"))
    assert (elf.sections, elf.variables(1), elf.addresses_of(b"main")) == ({}, set(), {})


def dask_worker(sizes, **fields):
    facts = {"dask-memory-limit": str(400 * MIB), "dask-terminate": "0.95"}
    return process(sizes, group="Dask worker", **({"facts": facts} | fields))


def test_a_dask_worker_runs_out_where_its_nanny_kills():
    (leak,) = diagnose(recording(dask_worker(60 + 4 * T))).findings
    assert (leak.limit, leak.seconds_to_limit) == ("dask:job", pytest.approx(20, rel=0.1))


@pytest.mark.parametrize(("size", "kinds"), [(385, ["out-of-memory"]), (200, [])])
def test_a_dask_worker_that_is_terminated(size, kinds):
    report = diagnose(recording(dask_worker(size, has_ended=True, status=15)))
    assert [each.kind for each in report.findings] == kinds


def test_a_killed_dask_worker_whose_limit_is_unknown():
    report = diagnose(recording(dask_worker(385, has_ended=True, status=15, facts={})))
    assert report.verdict == "inconclusive"


def mpi_site(*functions, source="", is_python=False):
    inside = [Frame(name, library="/lib/libmpi.so.40", address=1) for name in functions]
    library = None if is_python else "/job"
    return Site("block", (*inside, Frame("step", "job", 7, library, origin="user", source=source)))


@pytest.mark.parametrize(
    ("site", "cure"),
    [
        (mpi_site(None, "PMPI_Type_indexed"), "MPI_Type_free"),
        (mpi_site("PMPI_Comm_split", "ompi_comm_split_f"), "MPI_Comm_free"),
        (mpi_site("mpi_win_allocate_f08_"), "MPI_Win_free"),
        (mpi_site("MPI_Isend_c"), "MPI_Wait"),
        (mpi_site("pmpi_recv_init_"), "MPI_Request_free"),
        (mpi_site(None, source="call MPI_GROUP_INCL(all, 1, ranks, some, e)"), "MPI_Group_free"),
        (mpi_site(None, source="row = world.Split(rank)", is_python=True), "`.Free()`"),
        (mpi_site("opal_free_list_grow_st", "PMPI_Barrier"), "may be innocent"),
    ],
)
def test_mpi_objects_name_the_call_that_frees_them(site, cure):
    assert cure in runtimes.advice_for(process(1), [site])


def test_the_cure_follows_the_largest_line_and_not_the_largest_stack():
    sites = {mpi_site(inner, "PMPI_Comm_dup"): 2 * T for inner in ("a", "b", "c", "d")}
    other = Site("block", (Frame("log", "job", 9, "/job", origin="user"),))
    (leak,) = diagnose(recording(process(100 + 11 * T, sites | {other: 3 * T}))).findings
    assert "MPI_Comm_free" in leak.advice


def test_a_leak_inside_a_collective_is_not_the_programs():
    assert runtimes.advice_for(process(1), [mpi_site("PMPI_Type_dup", "PMPI_Allreduce")]) is None


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("__solver_MOD_new_grid", "solver::new_grid"),
        ("__solver_MOD_sweep._omp_fn.0", "solver::sweep"),
        ("solver_mp_new_grid_", "solver::new_grid"),
        ("_QMsolverPnew_grid", "solver::new_grid"),
        ("__libc_start_main", "__libc_start_main"),
    ],
)
def test_fortran_symbols_are_demangled(symbol, name):
    assert symbols.demangle(symbol) == name


def test_a_package_that_only_calls_the_users_code_is_not_blamed():
    pool = Frame("run", library="/env/lib/libtbb.so", origin="package", package="tbb")
    assert Site("block", (Frame("work", "job.c", 3, "/job", origin="user"), pool)).owner is None
    assert origins.of_binary("/env/lib/libgomp.so.1.0.0") == origins.RUNTIME


@pytest.mark.parametrize(("status", "has_hint"), [(11, True), (6, False)])
def test_the_stack_sizes_of_an_openmp_crash(status, has_hint):
    job = process(
        10,
        status=status,
        libraries=("/lib/libgomp.so.1",),
        settings={"OMP_STACKSIZE": "4M"},
        facts={"stack-limit": str(8 * MIB)},
    )
    hint = runtimes.crash_hint(job) or ""
    assert ("`ulimit -s` was 8 MiB, and `OMP_STACKSIZE` 4M" in hint) == has_hint


STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


def labels(*environments):
    launches = [
        Launch(key, None, "job", ["job"], [], False, settings.launcher_settings(each), (), 1)
        for key, each in enumerate(environments, 1)
    ]
    return [label for label, _ in runtimes.name_roles(launches).values()]


def test_what_the_shell_of_srun_pty_starts_is_no_rank(monkeypatch):
    shell = STEP | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40001"}
    assert labels(shell) == ["job"]
    assert labels(shell, shell | {"SLURM_PROCID": "1"}) == ["rank 0", "rank 1"]
    monkeypatch.setattr(launchers.os, "environ", shell)
    monkeypatch.setattr(launchers, "_ancestors", lambda: [["/bin/bash"], ["slurmstepd: [7.0]"]])
    assert launchers.find_place(["job"]) is None
    monkeypatch.setattr(launchers, "_ancestors", lambda: [["sh", "x.sh"], ["slurmstepd: [7.1]"]])
    assert launchers.find_place(["job"]).parts == 4


def test_ranks_under_crays_pals_launcher(monkeypatch):
    rank = {"PALS_APID": "3f1c-77", "PALS_RANKID": "2"}
    monkeypatch.setattr(launchers.os, "environ", rank)
    place = launchers.find_place(["job"])
    assert (place.job, place.part, labels(rank)) == ("pals-3f1c-77", "2", ["rank 2"])


@pytest.mark.parametrize("text", ["off", "0", "9" * 400, "9223372036854775807"])
def test_a_go_limit_that_is_off_or_out_of_range_is_none(text):
    job = process(50, facts={"runtime": "go"}, settings={"GOMEMLIMIT": text})
    assert "GOMEMLIMIT" not in [each.setting for each in diagnose(recording(job)).limits]
