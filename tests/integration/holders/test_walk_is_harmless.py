"""A walk leaves the job as it is, and no heap can break the walk."""

import random
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import MIB, children_of, wait_for
from support.keepers import SCRIPT, keeper, scramble

from memwhy.holders.allocators.glibc_usage import usage_of
from memwhy.holders.contents import contents_of
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import LiveProcess

# A signal or a stop makes epoll_wait fail with EINTR. Called through ctypes, it is not tried again.
FORKED = """
import ctypes, mmap, os, select
shared = [str(number) * 100 for number in range(50_000)]
untouched = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
libc, poll, event = ctypes.CDLL(None), select.epoll(), ctypes.create_string_buffer(16)
poll.register(0, select.EPOLLIN)
if not os.fork():
    print(flush=True)
    os._exit(libc.epoll_wait(poll.fileno(), event, 1, -1) != 1)
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def footprint(pid):
    text = Path(f"/proc/{pid}/smaps_rollup").read_text() + Path(f"/proc/{pid}/status").read_text()
    return re.findall(r"^(?:Rss|Shared_Dirty|Private_Dirty|VmPTE|\w*voluntary\w*):.*", text, re.M)


def test_a_walk_leaves_shared_pages_shared_and_interrupts_no_call():
    with keeper(sys.executable, "-c", FORKED) as job:
        job.process.stdout.readline()
        [worker] = children_of(job.pid)
        wait_for(lambda: "ep" in Path(f"/proc/{worker}/wchan").read_text())
        before = footprint(worker)
        contents = contents_of(worker)
        assert footprint(worker) == before
        job.process.stdin.close()
        assert job.process.wait() == 0
    assert (contents.holders[0].path[0], contents.holders[0].entries) == ("shared", 50_000)


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.execlp('cat', 'cat')"])
def test_a_process_that_ends_or_calls_exec_between_looks_is_gone(ending):
    with keeper(sys.executable, "-c", f"import os; input('\\n'); {ending}") as job:
        job.process.stdout.readline()
        with Inquiry(job.pid) as inquiry:
            inquiry.look()
            job.process.stdin.write(b"\n")
            wait_for(lambda: b"-c" not in Path(f"/proc/{job.pid}/cmdline").read_bytes())
            with pytest.raises(Unreadable, match="gone"):
                inquiry.look()


def test_a_scrambled_heap_neither_crashes_nor_hangs_the_walk():
    def finished_walks(seed):
        with keeper(sys.executable, SCRIPT, "tasks") as job:
            job.leak()
            job.process.send_signal(signal.SIGSTOP)
            return scramble(job.pid, random.Random(seed), rounds=3, words=200)

    # It gives up if one of the few words that lead to the modules is hit, and they move with ASLR.
    assert any(map(finished_walks, range(3)))


PINNED = r"""
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static char *blocks[200000];
int main(int count, char **argv) {
    int size = atoi(argv[1]), number = (40 << 20) / size, run = atoi(argv[2]);
    for (int i = 0; i < number; i++)
        blocks[i] = memset(malloc(size + rand() % size / 4), 1, size);
    for (int i = 0, j; i < number - 1; i++)
        if (j = i * 7919L % (number - 1), j / run % 4)
            free(blocks[j]);
    struct mallinfo info = mallinfo();
    printf("%d %d\n", info.fordblks, info.uordblks);
    return fflush(stdout) + getchar();
}
"""


def test_the_free_heap_is_what_glibc_says(tmp_path):
    program = tmp_path / "pinned"
    subprocess.run(["cc", "-w", "-xc", "-o", program, "-"], input=PINNED, text=True, check=True)
    for size, run in ((300, 1), (300, 5000), (4000, 3), (20_000, 20)):
        with keeper(program, size, run) as job:
            free, live = map(int, job.process.stdout.readline().split())
            with closing(LiveProcess.open(job.pid)) as memory:
                usage = usage_of(memory)
        assert usage == pytest.approx((free, live), abs=5 * MIB), (size, run)


def test_a_walk_that_would_take_too_much_gives_up():
    with keeper(sys.executable, SCRIPT, "global_dict") as job, Inquiry(job.pid) as inquiry:
        job.leak()
        with pytest.raises(Unreadable, match="too-large"):
            inquiry.look(room_bytes=MIB)
