"""Tests of reading unusual kernels and cgroups. Each sample follows the source that its comment
names."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import MIB
from test_probes import sample_cgroup

from memwhy.probes import proc, smaps
from memwhy.record.collectors import inspector
from memwhy.record.collectors.footprint import Footprint
from memwhy.record.collectors.host import HostMemory
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records

V1 = "32 20 0:27 /pod/box {} rw - cgroup cgroup rw,memory\n"
V2 = "30 20 0:25 / {} rw - cgroup2 cgroup2 rw\n"
NO_LIMIT = "9223372036854771712\n"


def test_v1_reports_the_limit_of_an_ancestor_that_is_not_mounted(tmp_path):
    # mm/memcontrol-v1.c, memcg1_stat_format: the least limit of the cgroup and all its parents.
    files = {"memory.limit_in_bytes": NO_LIMIT, "memory.stat": "hierarchical_memory_limit 4096\n"}
    assert sample_cgroup(tmp_path, "4:memory:/pod/box\n", V1, files).limit_bytes == 4096


def test_v1_counts_a_kill_in_the_victims_own_cgroup(tmp_path):
    files = {
        "memory.limit_in_bytes": "4096\n",
        "memory.oom_control": "oom_kill 0\n",
        "task/memory.limit_in_bytes": NO_LIMIT,
        "task/memory.oom_control": "oom_kill 1\n",
    }
    found = sample_cgroup(tmp_path, "4:memory:/pod/box/task\n", V1, files)
    assert found.events() == {"oom_kill": 1}


@pytest.mark.parametrize(
    ("high", "most", "limits"),
    [
        ("700", "1000", {"cgroup-high": 700, "cgroup": 1000}),
        ("700", "max", {"cgroup-high": 700}),
        ("2000", "1000", {"cgroup": 1000}),
    ],
)
def test_memory_high_is_a_limit_of_its_own_kind(tmp_path, high, most, limits):
    # cgroup-v2.rst: over memory.high the processes are throttled, and the OOM killer never runs.
    files = {
        "slice/memory.max": most,
        "slice/memory.current": "900",
        "slice/unit/memory.high": high,
        "slice/unit/memory.current": "600",
        "slice/unit/memory.events": "high 5\noom_kill 0\n",
    }
    host = HostMemory(sample_cgroup(tmp_path, "0::/slice/unit\n", V2, files))
    assert {x.source: x.value for x in host.limits(None) if "cgroup" in x.source} == limits
    usage = host.usage()
    expected = (600, 5) if "cgroup-high" in limits else (-1, -1)
    assert (usage.throttle_held, usage.throttle_events) == expected


def test_reclaimable_slab_is_not_counted_as_held(tmp_path):
    # cgroup-v2.rst: slab_reclaimable is the part of slab that can go, such as dentries and inodes.
    stat = "anon 100\ninactive_file 200\nslab_reclaimable 550\nslab_unreclaimable 50\n"
    files = {"memory.max": "1000", "memory.current": "900", "memory.stat": stat}
    assert sample_cgroup(tmp_path, "0::/\n", V2, files).usage() == (900, 150)


def test_a_cgroups_missing_figures_are_unknown(tmp_path):
    usage = HostMemory(sample_cgroup(tmp_path, "0::/\n", V2, {"memory.max": "1000"})).usage()
    assert (usage.cgroup_used, usage.cgroup_held, usage.cgroup_oom_kills) == (-1, -1, -1)


def mapping(start, mib, access, inode, path, flags="", rss=0, anonymous=0, huge=(0, 0)):
    sizes = {"Size": mib, "Rss": rss, "Pss": rss, "Shared_Clean": 0, "Shared_Dirty": 0}
    sizes |= {"Private_Clean": 0, "Private_Dirty": rss, "Referenced": rss, "Anonymous": anonymous}
    sizes |= {"Shared_Hugetlb": huge[0], "Private_Hugetlb": huge[1], "Swap": 0}
    head = f"{start << 30:x}-{(start << 30) + mib * MIB:x} {access} 00000000 {inode} {path}\n"
    lines = "".join(f"{name}: {size << 10:8} kB\n" for name, size in sizes.items())
    return f"{head}{lines}VmFlags: rd wr {flags} \n".encode()


def process_with(tmp_path, key, status, mappings, parent=None):
    handle = proc.Handle(os.getpid())
    handle.close()
    (tmp_path / "status").write_text(status)
    handle._fd = os.open(tmp_path / "status", os.O_RDONLY)
    info = records.ProcessRecord(key=key, pid=key, start_ticks=0, start_ms=0, is_fork=bool(parent))
    process = TrackedProcess(
        handle, proc.read_stat("self"), info, parent, smaps=smaps.parse(mappings)
    )
    process.at_last_smaps = (1, 0, 0)
    process.read_memory(tables_are_shared=True)
    handle.close()
    return process


@pytest.mark.parametrize("access", ["rw-s", "rw-p"])
def test_huge_pages_that_four_processes_map_count_once(tmp_path, access):
    # fs/proc/task_mmu.c: smaps_hugetlb_range adds them to Shared_Hugetlb if two processes map
    # them, and never to Rss or Pss. `status` has all that a process maps under HugetlbPages.
    names = ("VmPeak", "VmSize", "VmHWM", "RssAnon", "RssFile", "RssShmem", "VmSwap")
    status = "Name:\tx" + "".join(f"\n{name}:\t0 kB" for name in names)
    status += f"\nHugetlbPages:\t{512 << 10} kB\nThreads:\t1\n"
    pool = mapping(1, 1024, access, "00:0f 7", "/anon_hugepage (deleted)", "de ht", huge=(512, 0))
    parent = process_with(tmp_path, 1, status, pool)
    family = [parent, *(process_with(tmp_path, key, status, pool, parent) for key in (2, 3, 4))]
    footprint = Footprint()
    footprint.end_round(family)
    assert footprint.total_bytes(family) == 512 * MIB
    sizes = (parent.memory.shared, parent.memory.anonymous)
    assert sizes == ((512 * MIB, 0) if access == "rw-s" else (0, 512 * MIB))


def test_a_status_with_only_a_sum_is_split_by_smaps(tmp_path):
    # As gVisor's release 20221219 gave it. tests/systems/test_gvisor.py runs the real one.
    status = "Name:\tx\nVmSize:\t999999 kB\nVmRSS:\t102400 kB\nVmData:\t360 kB\nThreads:\t3\n"
    mappings = mapping(1, 40, "r--p", "00:0e 118", "/data", rss=30)
    mappings += mapping(2, 99, "rw-p", "00:00 0", "[heap]", rss=60, anonymous=60)
    process = process_with(tmp_path, 1, status, mappings)
    assert process.memory[:6] == (70 * MIB, 30 * MIB, 0, 0, 999999 << 10, 3)
    assert process.info.gaps == ["coarse-kernel"]


def test_a_loadavg_that_never_changes_does_not_mean_that_nothing_started(monkeypatch):
    monkeypatch.setattr(proc, "read", lambda _: b"0.00 0.00 0.00 0/0 0\n")  # gVisor's
    assert proc.last_pid() != proc.last_pid()


@pytest.fixture
def waiting():
    code = "import sys; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process


def test_smaps_cut_short_by_the_process_ending_are_discarded(waiting, monkeypatch):
    folder = f"/proc/{waiting.pid}"
    assert b"/libc" in proc.read_smaps(folder)
    pieces = []

    def end_after_first_piece(read, end):
        while (piece := read()) != end:
            pieces.append(piece)
            waiting.kill()
            os.waitid(os.P_PID, waiting.pid, os.WEXITED | os.WNOWAIT)
            yield piece

    monkeypatch.setattr(proc, "iter", end_after_first_piece, raising=False)
    assert proc.read_smaps(folder) == b""
    assert smaps.parse(b"".join(pieces)).count


def test_a_program_that_is_still_being_loaded_is_not_called_static(waiting):
    handle = proc.Handle(waiting.pid)
    process = SimpleNamespace(handle=handle)
    for libraries in ({sys.executable}, {sys.executable, "/lib64/ld-linux-x86-64.so.2"}):
        assert inspector._is_loading(process, libraries)
    handle.close()


def test_a_folder_that_is_gone_for_everyone_is_no_sign_of_a_container(waiting, tmp_path):
    handle = proc.Handle(waiting.pid)
    assert not handle.lacks(str(tmp_path / "removed"))
    assert not handle.has_own_mounts()
    handle.close()
