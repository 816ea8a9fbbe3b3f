"""Series from dashboards, tools and logs. In most, one thing gains 10 MiB a minute."""

import json
from datetime import datetime, timedelta

import pytest
from support import memwhy
from support.pasting import (
    GIB,
    KIB,
    MIB,
    caveats,
    labels,
    recording_of,
    report_of,
    sample,
    sizes,
)

from memwhy.errors import MemwhyError

START, EPOCH_S, COUNT = datetime(2026, 3, 4, 23, 45), 1773651600, 30


def lines(template, header="", count=COUNT):
    """`up` gains 10 MiB a sample, and `flat` stays; `upb` and `flatb` are those in bytes."""
    rows = [
        template.format(
            i=i,
            s=60 * i,
            t=START + timedelta(minutes=i),
            epoch=EPOCH_S + 60 * i,
            up=900 + 10 * i,
            upb=(900 + 10 * i) * MIB + i % 3,
            upk=(900 + 10 * i) * KIB,
            upg=(900 + 10 * i) / KIB,
            down=3000 - 10 * i,
            flat=300 + i % 2,
            flatb=(300 + i % 2) * MIB,
            tick=i % 3,
            days=46085 + i / 1440,
        )
        for i in range(count)
    ]
    return "\n".join([header, *rows] if header else rows) + "\n"


def leak_in(text, **hints):
    report = report_of(text, **hints)
    (leak,) = (each for each in report.findings if each.severity == "problem")
    assert leak.kind == "leak"
    return report, leak


def matrix(*series):
    results = [
        {"metric": metric, "values": [[EPOCH_S + 60 * i, str(size(i))] for i in range(COUNT)]}
        for metric, size in series
    ]
    return {"status": "success", "data": {"resultType": "matrix", "result": results}}


def up(i):
    return (900 + 10 * i) * MIB


RESIDENT = {"__name__": "process_resident_memory_bytes", "job": "api", "instance": "a:80"}
BY_THE_MINUTE = {
    # Grafana
    "formatted": (lines("{t},{upg:.3f} GiB,{flat} MiB", '"Time","worker","cache"'), "worker", 2),
    "raw": (lines("{epoch}000,{flatb},{upb}", '"Time","read-replica","batch"'), "batch", 2),
    "with a sum": (lines("{t},{up} MiB,{flat} MiB,9 GiB", "Time,a-0,memory-db,Total"), "a-0", 2),
    "for Excel": (lines("{t}\t{up} MiB", 'sep=\t\n"Time"\t"api"').encode("utf-16"), "api", 1),
    "long": (
        lines(
            '"api";"{t:%FT%T}+01:00";{upb:,}\n"db";"{t:%FT%T}+01:00";{flatb:,}', "Series;Time;Value"
        ),
        "api",
        2,
    ),
    "metrics": (
        lines(
            "{t},{upb},{upb}",
            'Time,"memory_rss{pod=""a"", container=""x""}","memory_rss{pod=""a""}"',
        ),
        "a/x",
        1,
    ),
    "odd names": (
        lines("{t},{flatb},{upb},{flatb}", "Time,memory-cache-0,rate-limiter-x2kb7,10.0.0.1:80"),
        "rate-limiter-x2kb7",
        3,
    ),
    "with gaps": (lines("{t},{up} MiB,\n{t:%F %H:%M}:30,,{flat} MiB", "Time,a,c"), "a", 2),
    # Other tables
    "any key": (lines("{s},x,{up}\n{s},y,{flat}", "seconds,shard,rss_mib"), "shard x", 2),
    "a column each": (lines("{s},{up},{flat}", "t,api_rss_mib,db_rss_mib"), "api", 2),
    "other sizes": (lines("{s},{flat},{up},{down}", "time,log_mib,rss_mib,vms_mib"), None, 1),
    "day first": (lines("{t:%d/%m/%Y %H:%M},{up}", "time,RSS (MiB)"), None, 1),
    "month first": (lines("{t:%m/%d/%y %I:%M:%S %p},{up}", "time,rssMiB"), None, 1),
    "date apart": (lines("{t:%d.%m.%Y};{t:%T};{upg:.4f}", "Date;Time;mem_gib"), None, 1),
    "midnight": (lines("{t:%T},{upk}", "time,VmRSS_kB"), None, 1),
    "serial days": (lines("{days:.8f},{up}", "time,rss_mib"), None, 1),
    "newest first": ("t,rss_mib\n" + "".join(lines("{s},{up}").splitlines(True)[::-1]), None, 1),
    "thousands": (lines("{s:,};{up:,}", "t;rss_mib").replace(",", "."), None, 1),
    "thousands commas": (lines('{s},"{up:,} MiB"', "t,rss"), None, 1),
    "markdown": (lines("| {s} | {up} MiB |", "| time | memory |\n|---|---|"), None, 1),
    "blanks": (lines("{t}  {up} MiB", "time  memory"), None, 1),
    "units below": (lines("{i},{up}", "time,rss\nmin,MiB"), None, 1),
    "available": (lines("{s},{down}", "seconds,avail_mib"), "the host", 1),
    "used and free": (
        lines("{s},4096,{up},{down}", "t,total_mib,used_mib,free_mib"),
        "the host",
        1,
    ),
    # Prometheus
    "range": (json.dumps(matrix((RESIDENT, up)), indent=2), "api a:80", 1),
    "a sum": (json.dumps(matrix(({"pod": "a"}, up), ({"pod": "b"}, lambda _: GIB))), "a", 2),
    "left": (
        json.dumps(matrix(({"__name__": "node_memory_MemAvailable_bytes"}, lambda i: 9e9 - up(i)))),
        "the host",
        1,
    ),
    "promtool": (lines("{upb} @[{epoch}]", 'process_resident_memory_bytes{job="a"} =>'), "a", 1),
    "scrapes": (
        lines("{t}\nprocess_virtual_memory_bytes 9e9\nprocess_resident_memory_bytes {upb:e}"),
        None,
        1,
    ),
    # Tools in a loop
    "kubectl": (
        lines("{t:%c}\nNAMESPACE POD NAME CPU(cores) MEMORY(bytes)\nn a x 5m {up}Mi\nn a y 1m 9Mi"),
        "a/x",
        2,
    ),
    "kubectl stamped": (lines("{t:%T} a 5m {up}Mi\n{t:%T} b 5m {flat}Mi"), "a", 2),
    "kubectl in German": (lines("Mi 4. Mär {t:%T} CET 2026\na 5m {up}Mi"), "a", 1),
    "docker": (
        lines(
            "{epoch}\n\x1b[2J\x1b[HCONTAINER ID NAME CPU % MEM USAGE / LIMIT MEM % NET I/O\n"
            "3f1c9a7be204 api 1.00% {upg:.3f}GiB / 2GiB 50.00% 1.2GB / 310MB"
        ),
        "api",
        1,
    ),
    "docker format": (lines("{t:%FT%TZ},api,{up}MiB / 2GiB"), "api", 1),
    "docker JSON": (
        lines('{t}\n{{"BlockIO":"1MB / 2MB","ID":"3f1","MemUsage":"{up}MiB / 2GiB","Name":"api"}}'),
        "api",
        1,
    ),
    "pidstat": (
        lines(
            "{t:%r} 0 77 1.00 0.00 9000000 {upk} 5.00 api",
            "11:44:00 PM UID PID minflt/s majflt/s VSZ RSS %MEM Command",
        ),
        "api",
        1,
    ),
    "smem": (lines("{t}\nPID Command USS PSS RSS\n7 api {up}M {up}M 2.0G"), "api", 1),
    "meminfo": (lines("{t} MemTotal: 4194304 kB\n{t} MemAvailable: {down}000 kB"), "the host", 1),
    # Logs
    "sentence": (lines("[{t}] INFO Current memory usage is {upg:.3f} GiB (peak 9 GiB)"), None, 1),
    "after": (lines("{t:%b %d %T} web app[77]: using {up} MiB of memory, 12 threads"), None, 1),
    "JSON": (lines('{{"ts": {epoch}, "level": "info", "rss_bytes": {upb}, "sent": 5}}'), None, 1),
    "node": (lines("{t:%FT%T}.000Z {{ rss: {upb}, heapTotal: {flatb}, heapUsed: 9 }}"), None, 1),
    "go": (lines("{t:%Y/%m/%d %T} Alloc = {up} MiB\tTotalAlloc = {s} MiB\tNumGC = {i}"), None, 1),
    "ranks": (lines("{t} [rank 0] rss={flat}MiB\n{t} [rank 1] rss={up}MiB"), "rank 1", 2),
    "services": (lines("{t} api rss={up}MiB\n{t} db rss={flat}MiB"), "api", 2),
    "under a topic": (lines("{t} Memory: current={up}MiB, peak=9GiB, total=16GiB"), None, 1),
    "apache": (lines("[{t:%d/%b/%Y:%T} +0100] rss={up}MiB"), None, 1),
    "top through grep": (lines("{t:%T} 77 me 20 0 9.0g {upk} 800 S 1.0 5.0 1:02.03 api"), "api", 1),
    "marks": (lines("{t} 0: [w] rss={flat}MiB\n{t} 1: [w] rss={up}MiB"), "process 1", 2),
    "a setting": (lines("{t} Memory Size: 2048 MiB, Max Memory Used: {up} MiB"), None, 1),
    "bare": (lines("{t:%T} {up} MiB"), None, 1),
    "elapsed": (lines("elapsed={s}s eta 1:00:{flat:.0f} RSS (MiB): {up}"), None, 1),
    "free memory": (lines("{t} memory: {down} MiB free"), "the host", 1),
}


@pytest.mark.parametrize("name", BY_THE_MINUTE)
def test_a_leak_by_the_minute(name):
    text, label, count = BY_THE_MINUTE[name]
    report, leak = leak_in(text)
    assert labels(report, leak.processes) == [label or "the program"]
    assert (leak.memory, len(report.processes)) == ("heap", count)
    assert leak.bytes_per_second == pytest.approx(10 * MIB / 60, rel=0.05)


@pytest.mark.parametrize(
    ("text", "memory"),
    [
        (lines("{i},0.{flat},{up}", "step,time_s,rss_mib").replace("0.301", "0.2"), "heap"),
        (lines("{i},{tick},{up}", "epoch,batch,rss_mib"), "heap"),
        (lines("a 5m {up}Mi"), "heap"),
        (lines("Iteration {i}/30: loss 0.5, time: 0.{tick}s, mem {up}M"), "heap"),
        (lines("after {i} requests memory is {up} MiB"), "heap"),
        (lines("{i}: {up} MiB"), "heap"),
        (lines("Epoch {i}\nMemory used: {up} MiB"), "heap"),
        (lines("{i},{up},{flat}", "epoch,gpu_mem_mib,cpu_mem_mib"), "gpu"),
        (lines("{i},{down}", "epoch,gpu_free_mib"), "gpu"),
        (lines("step {i} | RAM {flat} MiB | GPU 0: allocated {up} MiB, reserved 9 GiB"), "gpu"),
        (lines("step {i} allocated: {up} MiB, reserved: 9 GiB"), "gpu"),
        (lines("{flat} MiB\n{up} MiB", "memory.used [MiB]"), "gpu"),
        (lines("epoch {i} gpu_mem={upg:.3f}/24.0GiB"), "gpu"),
    ],
)
def test_a_leak_by_the_step(text, memory):
    report, leak = leak_in(text)
    assert (leak.memory, leak.bytes_per_second, report.duration_seconds) == (memory, None, None)
    assert leak.bytes_per_step == pytest.approx(10 * MIB, rel=0.05)


@pytest.mark.parametrize(
    "text",
    [
        lines("{t},{flat} MiB", "Time,api"),
        lines("{s},{flat},{up}", "t,rss_mib,peak_rss_mib"),
        lines("{s},{flat},{up},{upk}", "t,rss_mib,disk_used_mib,requests"),
        lines("{s},{flat},{down}", "t,mem_available_mib,mem_free_mib"),
        lines("{t} downloaded {up} MiB, rss={flat}MiB"),
        lines("{i},{flat}", "epoch,gpu_mem_mib"),
        json.dumps(matrix((RESIDENT, lambda _: GIB), ({"__name__": "sent_bytes_total"}, up))),
    ],
)
def test_another_column_that_grows_while_memory_is_flat_is_no_leak(text):
    assert report_of(text).verdict == "healthy"


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (lines("{t},{up} MiB,2 GiB,1 GiB", "Time,api,limit,requests"), "cgroup"),
        (lines("{t} api {up}MiB / 2GiB"), "cgroup"),
        (lines("{s},2048,{up}", "t,MemTotal_mib,MemUsed_mib"), "host"),
    ],
)
def test_the_time_to_a_limit_that_the_text_gives(text, source):
    report, leak = leak_in(text)
    assert [(each.source, each.value) for each in report.limits] == [(source, 2 * GIB)]
    assert leak.seconds_to_limit == pytest.approx((2048 - 1190) * 6, rel=0.05)


def test_a_pods_sum_is_not_added_to_its_containers():
    report, leak = leak_in(sample("prometheus-range.json"))
    assert labels(report, leak.processes) == ["cart-6d5f7c9b8-q2x7k/app"]
    assert report.peak_bytes == pytest.approx(701 * MIB, rel=0.01)


def test_two_series_of_one_name_are_both_read():
    assert len(leak_in(lines("{t},{flat} MiB,{up} MiB", "Time,api,api"))[0].processes) == 2


def test_pods_that_follow_one_another_share_the_clock():
    text = lines("{s},{flat} MiB,", "time,old,new") + lines("18{i:02},,{up} MiB", count=20)
    recording = recording_of(text)
    assert [(p.start_s, p.end_s) for p in recording.processes.values()] == [(0, 1740), (1800, 1819)]
    assert recording.hosts[0].job.total.peak >= 900 * MIB


def test_jstat_is_judged_by_the_old_generations_floor():
    _, leak = leak_in(sample("jstat-gc.txt"))
    assert leak.memory == "java-heap"
    assert leak_in(sample("jstat-gc.txt").replace(".", ","))[1] == leak
    header = "Timestamp S0C S1C S0U S1U EC EU OC OU PC PU YGC YGCT FGC FGCT GCT"
    level = lines("{s} 0 0 0 0 9000 {up} 900000 {tick}00000 80 70 {s} 1.0 {i} 1.0 2.0", header, 60)
    assert report_of(level).verdict == "healthy"


def test_one_row_of_jstat_gives_its_figure():
    header, row, *_ = sample("jstat-gc.txt").splitlines()
    report = report_of(f"{header}\n{row}")
    assert report.verdict == "inconclusive"
    assert "use is 205 MiB" in report.summary


def test_percentages_give_a_verdict_and_no_sizes():
    report, leak = leak_in(sample("jstat-gcutil.txt"))
    assert (leak.memory, leak.growth_bytes, leak.bytes_per_second) == ("java-heap", None, None)
    assert "from 20% to 66% in 24 min" in report.summary


def test_available_memory_alone_gives_no_peak():
    report = report_of(sample("mem-available-rises.csv"))
    assert (report.verdict, report.peak_bytes, report.request_bytes) == ("healthy", None, None)
    assert "memory that is left" in caveats(report)


@pytest.mark.parametrize(
    ("text", "peak_bytes"),
    [
        (sample("smem.txt"), 710 * MIB),
        (sample("smem.txt") + "-" * 40 + "\n 5 1 0 215040 727040 2775040\n", 710 * MIB),
        ("PID Command PSS RSS\n1 a b 1.5G 2.0G\n2 c 512.0M 2.0G\n", 2 * GIB),
        ("USER PID RSS PSS COMMAND\nme 1 2048 1024 a\nme 2 2048 1024 a\n", 2 * MIB),
        ("pid,rss_mib,pss_mib\n1,500,100\n2,500,100\n", 200 * MIB),
        (sample("top-threads.txt"), 4 * GIB),
        (sample("top-threads.txt").partition("\n\n")[2], 4 * GIB),
        (sample("top-threads.txt").replace("Threads:", "Tasks:"), 4 * GIB),
        (
            sample("top-threads.txt").replace("Threads:", "Tasks:").replace("15890", "95890"),
            20 * GIB,
        ),
        ("PID LWP RSS CMD\n1 1 1024 a\n1 2 1024 a\n2 2 1024 b\n", 2 * MIB),
        ("PID RSS CMD\n" + "1 1024 a\n" * 12, MIB),
        ("NAME CPU(cores) CPU% MEMORY(bytes) MEMORY%\nn1 90m 4% 2048Mi 26%\n", 2 * GIB),
        ("NAME NET I/O MEM USAGE / LIMIT\napi 9GB / 9GB 500MB / 67.35GB\n", 500e6),
    ],
)
def test_nothing_is_counted_twice(text, peak_bytes):
    report = report_of(text)
    assert (report.verdict, report.peak_bytes) == ("inconclusive", peak_bytes)


def test_the_container_nearest_its_limit_is_named():
    assert report_of(sample("docker-stats.txt")).summary.startswith("worker uses 1.9 GiB of its 2")


def test_skipped_lines_are_counted():
    rows = lines("{s},{up}", "seconds,rss_mib").splitlines()
    rows[5:7] = ["240,#N/A", "restarted at 12:00:01"]
    assert "2 lines with figures were skipped. The first starts with '240," in caveats(
        report_of("\n".join(rows))
    )


def test_a_file_that_ends_inside_a_number():
    text = lines("{s},{upb}", "seconds,rss_bytes")
    assert leak_in(text[:-5])[1].bytes_per_second == pytest.approx(10 * MIB / 60, rel=0.01)


@pytest.mark.parametrize(
    ("text", "flag", "hints"),
    [
        (lines("{s},{up}", "seconds,memory"), "--unit", {"unit_bytes": MIB}),
        (lines("{t} mem={up}"), "--unit", {"unit_bytes": MIB}),
        (lines("{s},{up}", "seconds,foo"), "--column", {"columns": ("foo",), "unit_bytes": MIB}),
        (lines("{t} the arena has {up}MiB"), "--column", {"columns": ("arena has",)}),
        (
            lines('{s},"1,{flat}"', "t,rss_gib"),
            "--decimal",
            {"decimal": "comma"},
        ),
        ("date,rss_mib\n01/02/2026,900\n02/03/2026,1190\n", "--dates", {"dates": "day-first"}),
    ],
)
def test_the_message_names_the_flag_that_settles_it(text, flag, hints):
    with pytest.raises(MemwhyError, match=flag):
        report_of(text)
    assert 1000 * MIB < sizes(report_of(text, **hints)).popitem()[1] < 2 * GIB


def test_the_flags_reach_the_reader():
    text = lines("{s},{down},{flat}", "seconds,x,rss_mib")
    flags = ["--column", "x", "--unit", "MiB", "--meaning", "available"]
    assert (
        json.loads(memwhy("report", "--json", *flags, "-", input=text).stdout)["verdict"]
        == "problem"
    )


def test_mb_is_decimal_unless_the_unit_flag_is_binary():
    text = lines("{t} rss={flat} MB")
    assert report_of(text).peak_bytes == 301e6
    assert "powers of 1,000" in caveats(report_of(text))
    assert report_of(text, unit_bytes=MIB).peak_bytes == 301 * MIB


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lines("{t},{tick}5.1%", "Time,api"), "percentages"),
        (lines("{s},{up}", "t,rss_mib").replace("950", "about 950"), "line 7"),
        (json.dumps(matrix((RESIDENT, up)))[:-40], "cut short"),
        (json.dumps(matrix()), "no series"),
        ('{"status":"error","errorType":"bad_data","error":"parse error"}', "parse error"),
        (lines("{i} {up}.0 MiB 10.0 MiB 1 a = f()", "Line # Mem usage Increment"), "memory_prof"),
        (lines("{s},{flat}\n{s},{up}", "t,rss_mib"), "whose they are"),
        (lines("{epoch},{up}", "t,rss_mib") + "7,900\n", "years from the other"),
        ("S0C S1C YGC FGC\n1 1 1 1\n", "old generation"),
        ("PID User Command Swap USS PSS RSS\n1 me a 0.00% 1.00% 1.10% 2.00%\n", "without -p"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(text, words):
    with pytest.raises(MemwhyError, match=words):
        report_of(text)


def test_a_long_series_keeps_its_peak():
    rows = [f"{i},{900 if i == 33_333 else 100}" for i in range(40_000)]
    (process,) = recording_of("\n".join(["t,rss_mib", *rows])).processes.values()
    assert (len(process.memory) < 20_000, process.peak_rss_bytes) == (True, 900 * MIB)
