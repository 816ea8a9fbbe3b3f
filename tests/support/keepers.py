"""Drives the programs named `keepers`, and says what each of their leaks must be called."""

import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from memwhy.holders.allocators.glibc_usage import usage_of
from memwhy.holders.contents import contents_of
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.memory import Unreadable
from support import PROGRAMS

SCRIPT = PROGRAMS / "keepers.py"
ROUND_S = 0.2
ENTRIES = 800  # by the last look

# The state, the path, and the container's type and capacity.
PYTHON_LEAKS = {
    "global_dict": ("kept", "registry > value > Request > .body", "dict", None),
    "dict_keys": ("kept", "registry > key > Request > .body", "dict", None),
    "dict_of_lists": ("kept", "by_user[...] > item > bytes", "list", None),
    "small_numbers": ("kept", "seen", "set", None),
    "ordered_dict": ("kept", "ordered > value > bytes", "collections.OrderedDict", None),
    "class_attribute": ("kept", "Request.instances > item > Request > .body", "list", None),
    "instance_attribute": ("kept", "service.sessions > value > Request > .body", "dict", None),
    "slot": ("kept", "service.state.history > item > bytes", "list", None),
    "dynamic_attributes": ("kept", "service.__dict__ > value > bytes", "dict", None),
    "dynamic_container": ("kept", "service.__dict__[...] > item > bytes", "list", None),
    "cached_method": ("kept", "Request.size > key > Request > .body", "functools.cache", None),
    "bounded_cache": ("kept", "bounded_cache > value > bytes", "functools.lru_cache", 7000),
    "bounded_deque": ("kept", "recent > item > bytes", "collections.deque", 5000),
    "backlog": ("kept", "service.unsent.queue > item > bytes", "collections.deque", None),
    "bounded_queue": ("kept", "service.pending.queue > item > bytes", "collections.deque", 9000),
    "executor": ("kept", "pool._work_queue in main()", "queue.SimpleQueue", None),
    "process_queue": ("kept", "outbox._buffer in main() > item > bytes", "collections.deque", None),
    "events": ("kept", "signals > item > Event", "list", None),
    "modules": ("kept", "sys.modules > value > module > .source", "dict", None),
    "closure": ("kept", "closure.<closure>.memo > value > bytes", "dict", None),
    "default_argument": ("kept", "default_argument.<default>.batch > item > bytes", "list", None),
    "generator": ("kept", "gathered in collect() > item > bytes", "list", None),
    "frame_local": ("kept", "results in main() > item > bytes", "list", None),
    "thread_local": ("kept", "local.calls > item > bytes", "list", None),
    "context_variable": ("kept", "context.get() > item > bytes", "list", None),
    "tasks": ("kept", "service.closed._waiters > item > Future", "collections.deque", None),
    "loggers": (
        "kept",
        "logging.Logger.manager.loggerDict > value > Logger > .details",
        "dict",
        None,
    ),
    "tracebacks": ("kept", "errors > item > ValueError > traceback", "list", None),
    "exit_callbacks": ("kept", "atexit", None, None),
    "chain": ("kept", "head > .previous > Slotted", None, None),
    "buffer": ("kept", "text", None, None),
    "rebuilt": ("kept", "service.transcript", None, None),
    "missed_decref": ("lost", "Request > .body", None, None),
    "missed_free": ("lost", "", None, None),
    "cycle": ("cycle", "Request > .callback", None, None),
}


# The start of the path for each way of made_names.py.
MADE_NAMES = {
    "subclass": "plain > item > Base > .body",
    "slots": "plain > item > object > ",
    "namedtuple": "plain > item > bytes",
    "dataclass": "plain > item > object > ",
    "module": "sys.modules[...].rows > item",
    "global": "__dict__[...] > item",
}


class Keeper:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def leak(self):
        self.process.stdin.write(b"\n")
        assert self.process.stdout.readline() == b"\n"

    def holders(self):
        self.leak()
        with Inquiry(self.pid) as inquiry:
            for _ in range(3):
                self.leak()
                holders = inquiry.look()
        return holders


@contextmanager
def keeper(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*map(str, command)], **pipes) as process:
        try:
            yield Keeper(process)
        finally:
            process.kill()


@contextmanager
def steady_work(pipe):
    """Asks a keeper for a round of leaking at an even pace."""
    is_over = threading.Event()

    def feed():
        start, rounds = time.monotonic(), 0
        while not is_over.wait(max(0, start + rounds * ROUND_S - time.monotonic())):
            with suppress(OSError):
                pipe.buffer.raw.write(b"\n") if hasattr(pipe, "buffer") else pipe.write(b"\n")
            rounds += 1

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield
    finally:
        is_over.set()
        feeder.join()


def check_python_leak(python, leak):
    with keeper(python, SCRIPT, leak) as job:
        holders = job.holders()
    state, path, container, capacity = PYTHON_LEAKS[leak]
    first = holders[0]
    assert (first.state, " > ".join(first.path)[: len(path)]) == (state, path)
    assert (first.container_type, first.capacity) == (container, capacity)
    assert first.bytes_per_second > 0.7 * sum(each.bytes_per_second for each in holders)
    assert "hunter2" not in repr(holders)
    return first


def check_made_names(python, way):
    with keeper(python, PROGRAMS / "made_names.py", "swordfish", way) as job:
        holders = job.holders()
    assert "swordfish" not in repr(holders)
    assert " > ".join(holders[0].path).startswith(MADE_NAMES[way])


def check_glibc_heaps(*command):
    """The command runs freed.c."""
    with keeper(*command) as job, Inquiry(job.pid) as inquiry:
        job.process.stdout.readline()
        job.leak()
        holders = contents_of(job.pid).holders
        usage = usage_of(inquiry.memory)
    sizes = {each.path[:1]: each.retained_bytes for each in holders if each.retained_bytes > 5e6}
    assert sizes == pytest.approx({("large",): 30e6, ("small",): 20e6}, rel=0.3)
    assert usage.live == pytest.approx(20e6, rel=0.15)


def scramble(pid, random, rounds, words=3000):
    """Overwrites more and more of a stopped process's heap with its own words and with edge cases,
    and walks it each time. Returns how many of the walks came to an end without giving up."""
    edges = (0, 1, 2, 16, 0xFF, 1 << 31, 1 << 40, (1 << 63) - 1, (1 << 64) - 1, (1 << 64) - 16)
    finished = 0
    with Inquiry(pid) as inquiry, open(f"/proc/{pid}/mem", "r+b", buffering=0) as heap:
        memory = inquiry.memory
        inquiry.look()
        ours = [each for each in memory.mappings if each.is_anonymous and "w" in each.permissions]
        pages = [p for m in ours for p in range(m.start, m.end, 4096) if memory.is_resident(p)]

        def somewhere():
            return random.choice(pages) + 8 * random.randrange(512)

        for _ in range(rounds):
            for _ in range(words):
                at = somewhere()
                choices = (random.choice(edges), somewhere(), memory.word(somewhere()), at)
                os.pwrite(heap.fileno(), random.choice(choices).to_bytes(8, "little"), at)
            with suppress(Unreadable):
                inquiry.look()
                contents_of(pid)
                usage_of(memory)
                finished += 1
    return finished
