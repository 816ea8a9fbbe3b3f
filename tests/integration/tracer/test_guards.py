"""Sandboxes, locked memory and sanitizers: the job runs as it would alone."""

import os
import re
import subprocess

import pytest
from support import MIB, after, find_library, functions, needs, site_in, wait_for_process

pytestmark = pytest.mark.unreported

DONE = (0, "done\n")


def held_last(run):
    sites = run.root.sites
    return {
        frame.function
        for site, size in zip(sites.sites, sites.low[-1], strict=True)
        for frame in site.stack
        if size > MIB
    }


@pytest.mark.parametrize(
    ("way", "when"),
    [
        ("prctl", "at-once"),
        ("prctl", "later"),
        ("syscall", "at-once"),
        ("syscall", "among-threads"),
        ("libseccomp", "later"),
        ("dlsym", "later"),
    ],
)
def test_a_seccomp_filter_that_kills(record, build, way, when):
    if way == "libseccomp":
        find_library("libseccomp.so.2")
    run = record(build("guarded.c", "-Wl,-z,now", "-ldl"), way, when)
    assert (run.status, run.stdout) == DONE


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_a_filter_from_the_programs_own_instruction(record, build, level):
    run = record(build("guarded.c", "-DRAW", level, "-Wl,-z,now", "-ldl"), "raw", "later")
    assert (run.status, run.stdout) == DONE


def test_under_a_filter_frees_still_count_and_the_rest_is_a_blind_spot(
    start, finish, build, tmp_path
):
    supervisor = start(build("guarded.c", "-Wl,-z,now", "-ldl"), "prctl", "later")
    assert supervisor.stdout.readline() == "done\n"
    wait_for_process(
        tmp_path / "recording",
        lambda p: "sandboxed" in p.gaps and len(p.sites) and p.sites.low[-1].sum() < 30 * MIB,
    )
    run = finish(supervisor)
    assert {"held_before", "freed_after", "held_after"} & held_last(run) == {"held_before"}
    assert "seccomp" in run.blind_spots


@pytest.mark.parametrize("linking", [[], ["-static"]], ids=["dynamic", "static"])
def test_a_filter_that_comes_through_exec(record, build, linking):
    """The tracer is not in a static program, so it sees nothing of the filter's installation."""
    launcher = build("guarded.c", *linking, "-ldl", "-w", "-Wl,--no-warnings", output="launcher")
    run = record(launcher, "exec", build("guarded.c", "-ldl"), "plain")
    assert (run.status, run.stdout) == DONE


def test_a_containers_filter_does_not_stop_the_tracer(hold, build):
    program = build("guarded.c", "-ldl")
    run = hold(program, "plain", least_bytes=20 * MIB, within=[program, "container"])
    assert "held_before" in functions(run.report["peak_sites"][0])
    assert run.report["blind_spots"] == []


def test_nor_does_a_filter_that_the_kernel_refuses(hold, build):
    run = hold(build("guarded.c", "-ldl"), "probe", least_bytes=20 * MIB)
    assert "held_before" in functions(run.report["peak_sites"][0])
    assert run.report["blind_spots"] == []


@pytest.mark.parametrize("when", ["at-once", "later"])
def test_mlockall_under_a_small_limit(start, finish, build, tmp_path, when):
    needs("setpriv")
    unprivileged = ["setpriv", "--bounding-set", "-ipc_lock"] * (not os.geteuid())
    command = [*after("ulimit -l 8192"), *unprivileged, build("guarded.c", "-ldl"), "locked", when]
    supervisor = start(*command, env={"MEMWHY_SAMPLE_BYTES": "65536"})
    assert supervisor.stdout.readline() == "done\n"
    wait_for_process(
        tmp_path / "recording", lambda p: len(p.sites) and p.sites.low[-1].sum() >= 3 * MIB
    )
    run = finish(supervisor)
    assert run.status == 0
    assert site_in(run.report["peak_sites"], "held_after")["bytes"] == pytest.approx(3 * MIB, 0.01)


@pytest.mark.parametrize(("options", "status"), [("detect_leaks=0", 0), ("exitcode=7", 7)])
def test_the_address_sanitizers_own_options(record, tmp_path, options, status):
    source = f"""
        const char *__asan_default_options(void) {{ return "{options}"; }}
        void *malloc(unsigned long);
        int main(void) {{ for (int n = 0; n < 9; n++) malloc(9); }}
    """
    compiler = ["cc", "-w", "-fsanitize=address", "-xc", "-", "-o", tmp_path / "leaks"]
    subprocess.run(compiler, input=source, text=True, check=True)
    assert record("./leaks").status == status


def test_the_tracer_never_asks_glibc_to_walk_its_heap(record):
    """That holds the arena's lock for as long as the heap has free chunks."""
    maps = record("cat", "/proc/self/maps").stdout
    with open(re.search(r"/\S*libmemwhy\S*", maps)[0], "rb") as library:
        assert not re.search(rb"mallinfo|malloc_info|malloc_stats", library.read())
