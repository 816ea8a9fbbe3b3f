"""Tests of the probes and of small parts of the recorder: masking, cgroups, smaps, pagemap,
packages, labels, marks and budgets."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from memwhy import mark
from memwhy.masking.commands import mask_command
from memwhy.model.roles import Launch
from memwhy.probes import cgroup, pagemap, smaps
from memwhy.probes.code import packages
from memwhy.probes.code.symbols import demangle
from memwhy.record.collectors import budget
from memwhy.record.collectors.marks import Marks
from memwhy.runtimes import name_roles


@pytest.mark.parametrize(
    "command",
    [
        ["job", "--token=S3CRET"],
        ["job", "--password", "S3CRET and more"],
        ["job", "--password", "-S3CRET"],
        ["job", "--db-password=S3CRET;and more"],
        ["job", "--api_key", "S3CRET"],
        ["job", "--hf-token", "S3CRET"],
        ["env", "AWS_ACCESS_KEY=S3CRET", "job"],
        ["env", "PGPASSWORD=S3CRET", "psql"],
        ["java", "-Djavax.net.ssl.keyStorePassword=S3CRET"],
        ["job", "https://ann:S3CRET@host/path"],
        ["job", "--url=redis://:S3@CRET@host"],
        ["job", "https://ann:S3/CRET@host/path"],
        ["git", "clone", "https://S3CRET@host/repo"],
        ["job", "https://host/file?x=1&access_token=S3CRET&y=2"],
        ["job", "host=db user=ann password=S3CRET"],
        ["job", '{"user": "ann", "password": "S3CRET"}'],
        ["bash", "-c", "job --secret 'S3CRET word' && echo done"],
        ["curl", "-H", "Authorization: Bearer S3CRET"],
        ["curl", "-H", "X-Api-Key: S3CRET"],
        ["curl", "-u", "ann:S3CRET"],
        ["mysql", "-pS3CRET"],
        ["job", "ghp_S3CRET0123456789abcdef"],
    ],
)
def test_secrets_are_masked(command):
    masked = " ".join(mask_command(command))
    assert "***" in masked
    assert not any(part in masked for part in ("S3", "CRET", "more", "word'"))


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--max-tokens", "512", "--tokenizer=bert", "--passes", "3", "--author", "ann"],
        ["docker", "run", "-u", "1000:1000", "-p", "80:80"],
        ["job", "https://host:8080/a@b", "--bypass", "cache", "--key", "/etc/tls/a.pem"],
        ["job", "--no-password", "--verbose"],
    ],
)
def test_other_words_are_left_alone(command):
    assert mask_command(command) == command


def sample_cgroup(tmp_path, membership, mount, files):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(mount.format(f"{tmp_path}/my\\040tree"))
    for name, text in files.items():
        path = tmp_path / "my tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return cgroup.find(str(tmp_path), str(tmp_path))


def test_cgroup_v2_with_a_tighter_ancestor(tmp_path):
    found = sample_cgroup(
        tmp_path,
        "0::/job/step/task\n",
        "30 20 0:25 / {} rw - cgroup2 cgroup2 rw\n",
        {
            "job/memory.max": "1000\n",
            "job/memory.current": "900\n",
            "job/memory.stat": "file 700\nshmem 200\nactive_file 100\ninactive_file 400\n",
            "job/memory.events": "oom 3\noom_kill 2\n",
            "job/step/memory.max": "5000\n",
            "job/step/task/memory.max": "max\n",
        },
    )
    assert (found.limit_bytes, found.usage(), found.events()["oom_kill"]) == (1000, (900, 400), 2)


@pytest.mark.parametrize(
    ("job", "task", "room"), [("max", "max", None), ("500", "max", 400), ("500", "0", 0)]
)
def test_cgroup_v2_swap_is_limited_by_the_tightest_level(tmp_path, job, task, room):
    files = {
        "job/memory.max": "1000",
        "job/memory.swap.max": job,
        "job/memory.swap.current": "100",
        "job/task/memory.max": "max",
        "job/task/memory.swap.max": task,
    }
    found = sample_cgroup(
        tmp_path, "0::/job/task\n", "30 20 0:25 / {} rw - cgroup2 cgroup2 rw\n", files
    )
    assert found.swap_room_bytes() == room


def test_cgroup_v1_as_a_container_sees_it(tmp_path):
    found = sample_cgroup(
        tmp_path,
        "4:memory:/docker/abc\n0::/\n",
        "31 20 0:26 / /x rw - cgroup cgroup rw,cpu\n"
        "32 20 0:27 /docker/abc {} rw - cgroup cgroup rw,memory\n",
        {
            "memory.limit_in_bytes": "2000\n",
            "memory.usage_in_bytes": "1500\n",
            "memory.stat": "total_active_file 100\ntotal_inactive_file 200\n",
            "memory.oom_control": "under_oom 0\noom_kill 1\n",
        },
    )
    assert (found.limit_bytes, found.usage(), found.events()["oom_kill"]) == (2000, (1500, 1200), 1)


def test_cgroup_v1_without_a_limit(tmp_path):
    mount = "32 20 0:27 / {} rw - cgroup cgroup rw,memory\n"
    files = {"memory.limit_in_bytes": "9223372036854771712\n"}
    assert sample_cgroup(tmp_path, "4:memory:/\n", mount, files) is None


def test_smaps_adds_up_to_the_kernels_own_totals():
    code = "import sys; data = b'x' * 50_000_000; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as still:
        still.stdout.readline()
        found = smaps.parse(Path(f"/proc/{still.pid}/smaps").read_bytes())
        lines = Path(f"/proc/{still.pid}/smaps_rollup").read_text().splitlines()[1:]
        count = len(Path(f"/proc/{still.pid}/maps").read_text().splitlines())
    totals = {line.split(":")[0]: int(line.split()[1]) << 10 for line in lines}
    assert found.count == count
    assert found.anonymous_regions.total() == totals["Anonymous"]
    assert found.pss == pytest.approx(totals["Pss"], rel=0.02)


def test_a_mapping_that_grows_while_smaps_is_read_counts_once():
    """The kernel goes on from the address that it had reached, so it lists that mapping again."""
    data = Path("/proc/self/smaps").read_bytes()
    heap = re.search(rb"(?m)^.*\[heap\]\n(?:.*\n)*?VmFlags.*\n", data)[0]
    smaller = re.sub(rb"\d+ kB", b"4 kB", heap)
    assert smaps.parse(data.replace(heap, 3 * smaller + heap)) == smaps.parse(data)


def test_a_conda_environments_packages_and_files(tmp_path):
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta" / "lib-geos-3.9.1-h9c3_2.json").write_text(
        '{"files": ["lib/libgeos.so"]}'
    )
    info = tmp_path / "lib" / "python3.9" / "site-packages" / "Some_Thing-1.2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: Some_Thing\nVersion: 1.2\n")
    (info / "RECORD").write_text("other/core.py,,\n../../libthing.so,,\n")
    installed = packages.installed_for(f"{tmp_path}/bin/python", "3.9.1", [])
    assert installed == ({"some-thing": "1.2"}, {"lib-geos": "3.9.1"})
    assert packages.owner_of(f"{tmp_path}/lib/libgeos.so") == ("lib-geos", "3.9.1")
    assert packages.owner_of(f"{tmp_path}/lib/libthing.so") == ("some-thing", "1.2")
    assert packages.owner_of(f"{info.parent}/other/core.py") == ("some-thing", "1.2")
    assert packages.owner_of(f"{tmp_path}/lib/libmine.so") is None


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZN4shop7Factory4makeEv.cold", "shop::Factory::make()"),
        ("_ZN5alloc3vec16Vec$LT$T$C$A$GT$4push17h0123456789abcdefE", "alloc::vec::Vec<T,A>::push"),
        ("_RNvCs1234_7mycrate4main", "mycrate::main"),
        ("_Zbroken", "_Zbroken"),
        ("grow.isra.0", "grow"),
    ],
)
def test_demangling(symbol, name):
    assert demangle(symbol) == name


def label(command, titles=(), **launcher):
    return name_roles([Launch(1, None, "name", command.split(), titles, False, launcher, (), 1)])[
        1
    ][0]


def test_labels():
    assert label("python -X dev -u /srv/train.py --lr 1") == "python train.py"
    assert label("python3 -m http.server") == "python3 http.server"
    assert label("/jdk/bin/java -Xmx1g -cp classes Rounds heap") == "java Rounds"
    assert label("job", PMI_RANK="3") == "rank 3"
    assert label("job", OMPI_COMM_WORLD_RANK="1", OMPI_PARENT_PORT="set") == "spawned rank 1"
    assert label("job", RANK="2", WORLD_SIZE="4") == "rank 2"
    assert label("job", SLURM_PROCID="5", SLURM_STEP_ID="0") == "rank 5"
    assert label("bash batch.sh", SLURM_PROCID="0") == "bash batch.sh"
    titles = ["ray::IDLE", "ray::ClientAppActor.run", "ray::IDLE"]
    assert label("python default_worker.py", titles) == "ray::ClientAppActor"


def test_a_mark_does_nothing_outside_memwhy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MEMWHY_MARKS", raising=False)
    mark("round")
    monkeypatch.setenv("MEMWHY_MARKS", str(tmp_path / "gone" / "marks"))
    mark("round")
    assert not os.listdir(tmp_path)


def test_importing_memwhy_is_light():
    code = "import sys; known = set(sys.modules); import memwhy; print(*set(sys.modules) - known)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "rich", "msgspec", "argparse"} & set(loaded)


@pytest.mark.parametrize(
    "data",
    [
        b"a\na\na\n",
        b"\xef\xbb\xbfa\r\n\r\na\r\na\r\nhalf a li",
        b"a\tpid=1\na\tpid=2\n" * 3,
        b"a\nother\na\na\n",
    ],
)
def test_steps_are_counted_once(tmp_path, data):
    (tmp_path / "marks").write_bytes(data)
    marks = Marks(str(tmp_path / "marks"))
    assert marks.read_new(10) == ["a"] * 3
    assert (marks.read_new(10), marks.steps) == ([], 3)


def test_one_costly_round_does_not_hold_up_the_next(monkeypatch):
    cpu_s, visits = [0.0], []

    def visit(_):
        visits.append(now_s)
        cpu_s[0] += 2 if len(visits) == 3 else 0.001

    monkeypatch.setattr(budget.time, "process_time", lambda: cpu_s[0])
    rounds = budget.Rounds(0.0015, visit, lambda: None)
    for tick in range(200):
        rounds.advance(now_s := tick / 10, 0.5, ["process"], 1)
    assert visits[3] - visits[2] < 1


def test_ranges_fetched_together_measure_the_same_as_one_by_one():
    pages = 3 * pagemap.WHOLE_PAGES
    with mmap.mmap(-1, pages * pagemap.PAGE_BYTES, mmap.MAP_PRIVATE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for page in range(0, pages // 2, 3):
            memory[page * pagemap.PAGE_BYTES] = 1
        # Neighbours, one that overlaps them, a distant one, and one too large to be read whole.
        extents = [(n * 50_000, 49_000) for n in range(900)] + [(70_000, 900_000)]
        extents += [(len(memory) - 9000, 9000), (0, len(memory))]
        ranges = sorted((start + offset, size, False) for offset, size in extents)
        with closing(pagemap.Pagemap("/proc/self", has_forked=False)) as reader:
            expected = [reader.resident_bytes(*each) for each in ranges]
            assert reader.resident_bytes_of(ranges) == expected
    assert sum(expected) > 0


def test_credit_for_new_processes_is_not_saved_for_later():
    def can_afford(cpu_s, at_s):
        polls = budget.Budget(0.002)
        for _ in range(256):
            polls.credit_new_process()
        for now_s in range(at_s + 1):
            polls.wait_s(now_s, 256)
        polls.spend(cpu_s)
        return polls.wait_s(at_s, 256) == 0

    assert [can_afford(0.5, at_s=1), can_afford(0.5, at_s=60)] == [True, False]
