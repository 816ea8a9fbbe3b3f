"""Write a long recording with the real writer and a simulated clock.

Usage: long_recording.py DIR HOSTS RANKS_PER_HOST DAYS

Every rank has 60 sites whose sizes change at every reading, and one rank in eight leaks. The log's
size depends on its spans, not on how many readings each holds, so there are three to a span until
the last hour, which is read at the recorder's own pace. With several hosts that is two minutes.
The other hosts are copies of the first, under their own names and ranks.
"""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import closing

from memwhy.record.service.readings import GAUGES
from memwhy.store import layout, records, writer
from memwhy.store.ageing import room, spans
from memwhy.store.blocks import BlockReader, BlockWriter
from memwhy.units import DAY_S, MIB

SITES, REGIONS, STACK_DEPTH, FRAMES = 60, 10, 40, 600
POLL_MS = 500


def define(site: int) -> records.SiteRecord:
    """Return a site's record: a stack for the first SITES ids, and a mapped file for the rest."""
    if site > SITES:
        return records.SiteRecord(id=site, kind="file-region", name=f"/lib/lib{site}.so")
    frames = random.Random(site).sample(range(1, FRAMES), STACK_DEPTH)
    return records.SiteRecord(id=site, kind="block", python=frames, block_bytes=4096)


def clock(end_ms: int, detail_ms: int) -> Iterator[int]:
    """Yield the times of the readings: three to a span, and every poll in the last `detail_ms`."""
    now_ms = 0
    while now_ms < end_ms - detail_ms:
        yield now_ms
        now_ms += max(POLL_MS, spans.longest_ms(now_ms, end_ms, end_ms - now_ms) // 3)
    yield from range(max(0, end_ms - detail_ms), end_ms, POLL_MS)


def write_host(folder: str, ranks: int, end_ms: int, detail_ms: int) -> None:
    rng = random.Random(0)
    start = records.StartRecord(host="node0", boot_id="0", wall_s=0, command=["job"])
    out = writer.Writer(folder, start, define)
    for gauge, columns in GAUGES.items():
        out.declare(gauge, columns)
    out.fact(records.LimitRecord(source="host", value=1 << 40))
    for frame in range(1, FRAMES):
        out.fact(
            records.FrameRecord(id=frame, file="job.py", function="f", line=frame, origin="user")
        )
    for key in range(1, ranks + 1):
        launcher = {"PMI_RANK": str(key - 1)}
        out.fact(
            records.ProcessRecord(
                key=key,
                pid=key,
                start_ticks=1,
                start_ms=0,
                command=["job"],
                traced=True,
                launcher=launcher,
            )
        )

    def noisy(size_bytes: int) -> int:
        return size_bytes + rng.randrange(256) * 4096

    levels = [10 * MIB + rng.randrange(MIB) for _ in range(100_000)]
    for tick, now_ms in enumerate(clock(end_ms, detail_ms)):
        is_tail = now_ms >= end_ms - detail_ms
        for key in range(1, ranks + 1):
            leaked = now_ms * 20 * (key % 8 == 0)
            values = [
                noisy(600 * MIB + leaked),
                noisy(50 * MIB),
                0,
                0,
                noisy(1 << 32),
                4,
                now_ms,
                0,
            ]
            out.reading(key, "memory", now_ms, values)
            sizes = rng.choices(levels, k=SITES + REGIONS)
            if not is_tail or tick % 3 == 0:
                sites = {site + 1: (size, size) for site, size in enumerate(sizes[:SITES])}
                out.shares(key, "sites", now_ms, sites | {1: (leaked + MIB, leaked + MIB)})
                out.reading(key, "heap", now_ms, sizes[: len(GAUGES["heap"])])
            if not is_tail or tick % 6 == 0:
                regions = {SITES + 1 + n: (size, size) for n, size in enumerate(sizes[SITES:])}
                out.shares(key, "regions", now_ms, regions)
                out.reading(key, "detail", now_ms, sizes[: len(GAUGES["detail"])])
        out.reading(0, "job", now_ms, [ranks * (650 * MIB + now_ms * 20 // 8), ranks, 0, 0, 0, 0])
        out.flush(now_ms)
        # A real recorder polls many times between two of these.
        for _ in range(1 if is_tail else 100):
            out.make_room(now_ms)
    out.close(records.FinishRecord(time_ms=end_ms, status=0))


def copy_host(source: str, target: str, host: int, ranks: int) -> None:
    """Copy the first host's files, block for block, as those of another."""
    for name in os.listdir(source):
        with closing(BlockWriter(os.path.join(target, name))) as out:
            for block in BlockReader(os.path.join(source, name)).blocks():
                for record in block:
                    if isinstance(record, records.StartRecord):
                        record.host, record.boot_id = f"node{host}", str(host)
                    elif isinstance(record, records.ProcessRecord):
                        record.launcher["PMI_RANK"] = str(host * ranks + record.key - 1)
                out.write(block)


if __name__ == "__main__":
    hosts, ranks, days = map(int, sys.argv[2:])
    detail_ms = room.DETAIL_MS if hosts == 1 else 2 * writer.TAIL_MS
    first, *others = (layout.create_recorder_folder(sys.argv[1], "long") for _ in range(hosts))
    write_host(first, ranks, days * DAY_S * 1000, detail_ms)
    for number, folder in enumerate(others, 1):
        copy_host(first, folder, number, ranks)
