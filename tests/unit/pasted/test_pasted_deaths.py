"""OOM kills as other tools report them, in the tools' own layouts, with invented figures."""

import re
import textwrap

import pytest
from support.pasting import (
    GIB,
    MIB,
    caveats,
    collapsed,
    labels,
    recording_of,
    report_of,
    sample,
    sizes,
)

from memwhy.errors import MemwhyError


def death_in(text):
    report = report_of(text)
    finding = report.findings[0]
    assert (report.verdict, finding.kind) == ("problem", "out-of-memory")
    assert "memwhy run -- " in finding.advice
    limit = next(((x.source, x.value) for x in report.limits if x.id == finding.limit), None)
    return finding, labels(report, finding.victims), limit


@pytest.mark.parametrize(
    ("name", "victim", "limit", "words"),
    [
        ("dmesg-cgroup-kill", "wkhtmltopdf", ("cgroup", GIB), "768 MiB. gunicorn only asked"),
        (
            "syslog-host-kill-3.10",
            "mysqld",
            ("host", 7.75 * GIB),
            "6 processes of php-fpm held 6 G",
        ),
        ("dmesg-T-64k-pages", "solver", ("host", 32 * GIB), "tmpfs files: 24 GiB"),
        ("journal-cgroup-v1-child", "convert", ("cgroup", 2 * GIB), "java (pid 3100) held 1.8 GiB"),
        ("kubectl-describe", "indexer-6d5f7c9b8-q2x7k/indexer", ("cgroup", 512 * MIB), "7 times"),
        ("kubectl-describe-whole", "report-28411200-x7k2p/render", ("cgroup", 1.5 * GIB), "12 min"),
        ("sacct-out-of-memory", "assemble (job 5521873)", ("scheduler", 32 * GIB), "at 32 GiB"),
        ("sacct-array", "align reads (job 880_2)", ("scheduler", 8000 * MIB), "seen at 2 GiB"),
        ("ray-out-of-memory", "ray::Scorer 1", ("ray", round(0.95 * 31 * GIB)), "simulate.py"),
        ("ray-several-workers", "ray::decode 1", ("ray", 65283502899), "decode held 55 GiB"),
    ],
)
def test_an_oom_report_gives_the_victim_the_limit_and_the_largest_process(
    name, victim, limit, words
):
    text = sample(f"{name}.txt")
    for form in (text, collapsed(text), textwrap.indent(text, "> ")):
        finding, victims, found = death_in(form)
        assert (victims, found) == ([victim], limit)
        assert words in finding.summary


def test_the_size_of_a_page_comes_from_the_log():
    assert sizes(report_of(sample("dmesg-T-64k-pages.txt")))["Web Content"] == GIB


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "<4>[  12.000001] ",
        "kern  :info  : [Mon Mar 16 09:41:15 2026] ",
        "[月  3月 16 09:41:15 2026] ",
        "2026-03-16T09:41:15,123456+00:00 ",
        "/var/log/kern.log.1:Mar 16 09:41:15 web kernel: [  12.000001] ",
        "[ 12.000001][ T4021] ",
    ],
)
def test_a_log_prefix_on_kernel_lines_is_ignored(prefix):
    text = sample("dmesg-cgroup-kill.txt")
    other = re.sub(r"(?m)^\[[\d.]+\] ", lambda _: prefix, text)
    assert death_in(other) == death_in(text)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "[9.1] Out of memory: Killed process 77 (node) total-vm:9000000kB, anon-rss:4194304kB,"
            " file-rss:0kB, shmem-rss:0kB, UID:0 pgtables:90kB oom_score_adj:0",
            "host ran out of memory. It held 4 GiB",
        ),
        (
            "kernel: Killed process 77, UID 48, (node) total-vm:900000kB, anon-rss:524288kB, "
            "file-rss:0kB",
            "It held 512 MiB",
        ),
        ("kernel: Memory cgroup out of memory: Kill process 77 (node) score 9", "cgroup's memory"),
    ],
)
def test_one_line_of_a_kill_claims_no_limit(line, words):
    finding, victims, limit = death_in(line)
    assert (victims, limit) == (["node"], None)
    assert words in finding.summary


def test_a_kill_that_is_cut_short_says_what_it_assumed():
    text = sample("dmesg-cgroup-kill.txt").partition("[81234.101331]")[0]
    finding, victims, limit = death_in(text)
    assert (victims, limit) == ([], ("cgroup", GIB))
    assert "wkhtmltopdf (pid 40377) held 768 MiB" in finding.summary
    assert "4 KiB" in caveats(report_of(text))


def test_kills_at_different_times_are_not_added_up():
    text = sample("dmesg-cgroup-kill.txt")
    report = report_of(text + text.replace("403", "503") + sample("journal-cgroup-v1-child.txt"))
    assert [labels(report, each.victims) for each in report.findings] == [
        ["convert"],
        ["wkhtmltopdf"],
    ]
    assert "2 such deaths" in report.findings[1].summary
    assert report.peak_bytes == pytest.approx(2 * GIB, rel=0.01)


def test_a_sum_of_rss_above_the_limit_is_not_called_held():
    text = sample("syslog-host-kill-3.10.txt").replace("262144", "400000")
    assert "php-fpm had an RSS of 9.2 GiB in all" in death_in(text)[0].summary


def test_a_kill_on_full_numa_nodes_is_not_blamed_on_the_host():
    text = sample("dmesg-T-64k-pages.txt").replace("CONSTRAINT_NONE", "CONSTRAINT_CPUSET")
    assert "NUMA nodes that it was bound to" in death_in(text)[0].summary


def test_the_swap_of_a_victim_that_held_the_most_is_given():
    text = sample("syslog-host-kill-3.10.txt").replace("262144", "1000")
    text = text.replace("393216     900        0", "393216     900   262144")
    assert "It held 1.5 GiB, and 1 GiB in swap." in death_in(text)[0].summary


def test_a_whole_cgroup_is_killed_at_once():
    more = (
        "Tasks in /kubepods.slice/shop.scope are going to be killed due to memory.oom.group set\n"
        "Memory cgroup out of memory: Killed process 40190 (gunicorn) total-vm:48320kB, "
        "anon-rss:28480kB, file-rss:0kB\n"
    )
    (finding,) = report_of(sample("dmesg-cgroup-kill.txt") + more).findings
    assert len(finding.victims) == 2


def test_a_pod_with_no_limit_ran_out_of_its_nodes_memory():
    text = re.sub(r"    Limits:\n      cpu: +1\n.*\n", "", sample("kubectl-describe.txt"))
    finding, _, limit = death_in(text)
    assert limit is None
    assert "node ran out of memory" in finding.summary


def test_an_evicted_pod():
    finding, victims, _ = death_in(
        "Name: web-0\nStatus: Failed\nReason: Evicted\nMessage: The node was low on resource: "
        "memory. Threshold quantity: 100Mi, available: 51200Ki. Container app was using 3145728Ki,"
        " request is 256Mi, has larger consumption of memory.\n"
    )
    assert victims == ["web-0/app"]
    assert "3 GiB" in finding.summary
    assert "256 MiB" in finding.advice


def test_exit_code_137_alone_is_no_proof():
    report = report_of(sample("kubectl-describe.txt").replace("OOMKilled", "Error"))
    assert report.verdict == "inconclusive"
    assert "SIGKILL" in report.summary


def test_a_list_of_pods():
    text = "NAME READY STATUS RESTARTS\napi-0 1/1 Running 0\nmail-0 0/1 OOMKilled 4 (9s ago) 1h"
    assert death_in(text)[1] == ["mail-0"]


@pytest.mark.parametrize(
    ("text", "limit_gib", "peak_gib"),
    [
        (
            "JobID|State|ReqMem|MaxRSS\n7|OUT_OF_MEMORY|16Gn|\n7.batch|OUT_OF_MEMORY|16Gn|15G",
            16,
            15,
        ),
        (
            "JobID,State,ReqMem,MaxRSS,NNodes\n7,OUT_OF_MEMORY,64G,,4\n7.0,OUT_OF_MEMORY,,8G,4",
            16,
            8,
        ),
        (
            "JobID|State|MaxRSS|AllocTRES\n7|OUT_OF_MEMORY||cpu=2,mem=4G,node=1\n"
            "7.batch|OUT_OF_MEMORY|4294967296|cpu=2,mem=4G,node=1",
            4,
            4,
        ),
        (
            "$ sacct -nP -o jobid,maxrss,reqmem,state%20\n7||8G|OUT_OF_ME+\n7.0|2G||OUT_OF_ME+",
            8,
            2,
        ),
        (
            "User JobID Partition MaxRSS ReqMem State\n---- ---- ---- ---- ---- ----\n"
            "ann 7 short 8G OUT_OF_ME+\n7.batch 6291456K OUT_OF_ME+",
            8,
            6,
        ),
        (
            "Job ID: 7\nState: OUT_OF_MEMORY (exit code 0)\nCores: 1\nMemory Utilized: 1023.99 MB "
            "(estimated maximum)\nMemory Efficiency: 100.00% of 1.00 GB (1.00 GB/core)\n"
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.",
            1,
            1,
        ),
    ],
)
def test_slurms_ways_to_give_a_request(text, limit_gib, peak_gib):
    assert death_in(text)[2] == ("scheduler", limit_gib * GIB)
    report = report_of(text)
    assert (len(report.findings), report.peak_bytes) == (1, pytest.approx(peak_gib * GIB, 1e-4))


def test_a_request_for_each_cpu_is_not_taken_for_the_jobs():
    finding, _, limit = death_in("JobID|State|ReqMem\n7|OUT_OF_MEMORY|4Gc\n")
    assert limit is None
    assert "4 GiB for each CPU" in finding.summary


def test_the_peak_of_one_of_many_tasks_is_not_compared_with_the_nodes_limit():
    finding, _, _ = death_in(
        "JobID|State|ReqMem|MaxRSS|NNodes|NTasks\n7|OUT_OF_MEMORY|64G||2|\n"
        "7.0|OUT_OF_MEMORY||4G|2|16\n"
    )
    assert "limit of 32 GiB on each node. The largest of its 16 tasks" in finding.summary
    assert "sudden rise" not in finding.advice


def test_a_peak_far_below_slurms_limit_is_explained():
    assert "missed a sudden rise" in death_in(sample("sacct-array.txt"))[0].advice


@pytest.mark.parametrize(
    ("columns", "job", "step", "words"),
    [
        ("NNodes|NTasks", "1|", "1|16", "up to 61 GiB of its 64 GiB limit (95%)"),
        ("AllocCPUS", "16", "16", "does not say how many tasks"),
        ("AllocCPUS", "1", "1", "3.8 GiB of its 64 GiB limit (6%)"),
    ],
)
def test_maxrss_is_the_peak_of_one_task(columns, job, step, words):
    report = report_of(
        f"JobID|State|ReqMem|MaxRSS|{columns}\n78|COMPLETED|64G||{job}\n78.0|COMPLETED||3900M|{step}"
    )
    assert words in report.summary
    assert "no_file_cache" in caveats(report)


def test_pod_level_resources_are_not_read_as_a_container():
    finding, victims, limit = death_in(
        "Name: shop\nNamespace: default\nResources:\n  Limits:\n    memory: 200Mi\nContainers:\n"
        "  app:\n    Image: shop:1\n    Last State: Terminated\n      Reason: OOMKilled\n"
        "      Exit Code: 137\n    Restart Count: 3\n    Environment: <none>\n"
    )
    assert (len(victims), limit) == (1, ("cgroup", 200 * MIB))
    assert "pod's 200 MiB limit" in finding.summary


def test_pytorchs_gpu_is_matched_by_its_figures_and_not_by_its_number():
    report = report_of(
        "index, name, memory.used [MiB], memory.total [MiB]\n0, A100, 3 MiB, 81920 MiB\n"
        "1, A100, 81000 MiB, 81920 MiB\ntorch.OutOfMemoryError: CUDA out of memory. Tried to "
        "allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB of which 100.00 MiB is free.\n"
    )
    assert "PyTorch's GPU 0 is `nvidia-smi`'s GPU 1" in caveats(report)


def test_a_job_that_completed():
    report = report_of(sample("seff.txt"))
    assert report.verdict == "inconclusive"
    assert "3.1 GiB of its 64 GiB limit" in report.summary


NEW = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {} GiB. GPU 1 has a total "
    "capacity of 40.00 GiB of which {} GiB is free. {}Of the allocated memory {} GiB is allocated "
    "by PyTorch, and {} GiB is reserved by PyTorch but unallocated. If reserved but unallocated "
    "memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "
OTHER = "Process {} has {} GiB memory in use. "
OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate {} GiB (GPU 1; 40.00 GiB total capacity; "
    "{} GiB already allocated; {} free; {})"
)
CURES = {
    "full": "smaller batch",
    "fragmented": "expandable_segments",
    "neighbour": "CUDA_VISIBLE_DEVICES",
    "capped": "set_per_process_memory_fraction",
    "too large": "shape",
}


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("full", NEW.format(0.02, 0.01, OWN.format(39.9), 39.1, 0.3)),
        ("full", NEW.format(1, 0.4, OTHER.format(812, 39.5), 38.5, 0.3)),
        ("full", NEW.format(1, 0.4, "", 38.5, 0.3).replace("capacity", "capacty")),
        ("full", NEW.format(20, 12, OWN.format(27.9), 23, 4)),
        ("full", OLD.format(1, 38.1, "0 bytes", "38.60 GiB reserved in total by PyTorch")),
        ("fragmented", NEW.format(2, 1, OWN.format(38.9), 28, 10).replace("CUDA out", "HIP out")),
        ("fragmented", OLD.format(2, 25, "0.9 GiB", "38.00 GiB reserved in total by PyTorch")),
        ("fragmented", OLD.format(2, 25, "0.9 GiB", "13.00 GiB cached")),
        ("neighbour", NEW.format(1, 0.2, OTHER.format(812, 33) + OWN.format(6.7), 6, 0.1)),
        ("neighbour", NEW.format(1, 0.2, OTHER.format(8, 33) + OTHER.format(9, 6.7), 6, 0.1)),
        ("neighbour", OLD.format(1, 2, "12.00 MiB", "2.10 GiB reserved in total by PyTorch")),
        ("capped", OLD.format(2, 9, "29 GiB", "10.00 GiB allowed; 9.2 GiB reserved in total by")),
        ("too large", NEW.format(96, 37, OWN.format(2.9), 2, 0.2)),
    ],
)
def test_a_gpu_out_of_memory_error_gets_its_cause(cause, text):
    for form in (text, textwrap.fill(text, 70), f"[rank3]: {text}\n" * 2):
        finding, _, limit = death_in(form)
        assert (finding.memory, limit) == ("gpu", ("gpu", 40 * GIB))
        assert [name for name, cure in CURES.items() if cure in finding.advice] == [cause]


def test_a_gpu_error_with_no_figures():
    finding, _, limit = death_in("RuntimeError: CUDA error: out of memory\n")
    assert limit is None
    assert "does not say who" in finding.summary


@pytest.mark.parametrize("line_end", [" ", "; ", "\\n"])
def test_rays_message_on_one_line(line_end):
    text = sample("ray-out-of-memory.txt")
    assert death_in(text.replace("\n", line_end)) == death_in(text)


def test_the_message_of_ray_1():
    finding, _, limit = death_in(
        "ray.memory_monitor.RayOutOfMemoryError: More than 95% of the memory on node n1 is used "
        "(19.2 / 20.0 GB). The top 10 memory consumers are:\n\nPID\tMEM\tCOMMAND\n"
        "31\t15.5GiB\tray::Buffer\n30\t0.2GiB\tpython train.py\n\nIn addition, up to 0.5 GiB of "
        "shared memory is currently being used by the Ray object store.\n"
    )
    assert limit == ("ray", 19 * GIB)
    assert "ray::Buffer (pid 31) held 16 GiB" in finding.summary


def test_secrets_in_a_list_of_processes_are_masked():
    recording = recording_of(sample("ray-several-workers.txt"))
    commands = [" ".join(each.command) for each in recording.processes.values()]
    assert any("--api-key" in each for each in commands)
    assert "swordfish" not in " ".join(commands)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("7|OUT_OF_MEMORY|8G|2G\n", "no header"),
        ("status:\n containerStatuses:\n - state:\n    reason: OOMKilled\n", "kubectl describe"),
        ("I keep getting CUDA out of memory, please help\n", "no format"),
    ],
)
def test_ambiguous_input_is_refused(text, words):
    with pytest.raises(MemwhyError, match=words):
        report_of(text)
