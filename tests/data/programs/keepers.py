"""Leaks in the way that its argument names: some more for each line on its input. Runs on 3.7."""

import asyncio
import atexit
import collections
import contextvars
import ctypes
import functools
import gc
import io
import logging
import multiprocessing
import queue
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

SECRET = "hunter" + "2secret"
registry, by_user, seen = {}, collections.defaultdict(list), set()
errors, views, signals, recent = [], [], [], collections.deque(maxlen=5000)
ordered, replay = collections.OrderedDict(), collections.deque(maxlen=100_000)
weakly = weakref.WeakValueDictionary()
local, context = threading.local(), contextvars.ContextVar("context")
head, log, text = None, io.BytesIO(), bytearray()
loop, libc = asyncio.new_event_loop(), ctypes.CDLL(None)


def payload(number):
    return (SECRET + str(number)).encode() * 200


class Request:
    instances = []  # noqa: RUF012

    def __init__(self, number):
        self.body = payload(number)

    @functools.lru_cache(maxsize=None)  # noqa: B019, UP033
    def size(self):
        return len(self.body)


class Slotted:
    __slots__ = ("history", "previous")


class Service:
    def __init__(self):
        self.sessions = {}
        self.unsent = queue.Queue()
        self.pending = queue.Queue(maxsize=9000)
        self.state = Slotted()
        self.state.history = []


service = Service()


def global_dict(number):
    registry[SECRET + str(number)] = Request(number)


def dict_keys(number):
    registry[Request(number)] = None


def dict_of_lists(number):
    by_user[SECRET + str(number % 4)].append(payload(number))


def small_numbers(number):
    seen.update(range(1000 + 50 * number, 1050 + 50 * number))


def ordered_dict(number):
    ordered[number] = payload(number)


def class_attribute(number):
    Request.instances.append(Request(number))


def instance_attribute(number):
    request = service.sessions[number] = Request(number)
    weakly[number] = request


def slot(number):
    service.state.history.append(payload(number))


def dynamic_attributes(number):
    setattr(service, SECRET + str(number), payload(number))


def dynamic_container(number):
    vars(service).setdefault(SECRET, []).append(payload(number))


def cached_method(number):
    Request(number).size()


@functools.lru_cache(maxsize=7000)
def bounded_cache(number):
    return payload(number)


def bounded_deque(number):
    recent.append(payload(number))


def large_deque(number):
    replay.append(payload(number))


def backlog(number):
    service.unsent.put(payload(number))
    if number % 4 == 0:
        service.unsent.get()


def bounded_queue(number):
    service.pending.put(payload(number))


def remembering():
    memo = {}

    def remember(number):
        memo[number] = payload(number)

    return remember


closure = remembering()


def default_argument(number, batch=[]):  # noqa: B006
    batch.append(payload(number))


def collect():
    gathered = []
    while True:
        gathered.append((yield))


collector = collect()
next(collector)


def generator(number):
    collector.send(payload(number))


def thread_local(number):
    vars(local).setdefault("calls", [])
    local.calls.append(payload(number))


def context_variable(number):
    context.set(context.get([]))
    context.get().append(payload(number))


async def wait_for_ever(event, request):
    await event.wait()


def tasks(number):
    asyncio.set_event_loop(loop)
    if not number:
        service.closed = asyncio.Event()
    loop.create_task(wait_for_ever(service.closed, payload(number)))
    loop.run_until_complete(asyncio.sleep(0))


def loggers(number):
    logging.getLogger(SECRET + str(number)).details = payload(number)


def fail(document):
    raise ValueError


def tracebacks(number):
    try:
        fail(payload(number))
    except ValueError as error:
        errors.append(error)


def exit_callbacks(number):
    atexit.register(len, payload(number))


def chain(number):
    global head
    link = Slotted()
    link.history, link.previous, head = payload(number), head, link


def buffer(number):
    text.extend(payload(number))


def rebuilt(number):
    service.transcript = getattr(service, "transcript", b"") + payload(number)


def array_views(number):
    import numpy as np

    views.append(np.full(500, number)[:2])


def missed_decref(number):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(Request(number)))


def missed_free(number):
    libc.strdup(payload(number))


def disguised(number):
    """A table in C gains blocks, and Python has its address only as a number."""
    libc.calloc.restype = libc.strdup.restype = ctypes.c_void_p
    if not number:
        service.handle = libc.calloc(1000, 8)
    ctypes.c_void_p.from_address(service.handle + 8 * number).value = libc.strdup(payload(number))


def cycle(number):
    gc.disable()
    request = Request(number)
    request.callback = request.__repr__


def frame_local(number):
    return payload(number)


def events(number):
    signals.append(threading.Event())  # most of it is the block of an empty deque


def executor(number):
    return payload(number)


def process_queue(number):
    return payload(number)


def modules(number):
    module = sys.modules[SECRET + str(number)] = types.ModuleType(SECRET)
    module.source = payload(number)


def main():
    leak, results, number = globals()[sys.argv[1]], [], 0
    pool = ThreadPoolExecutor(1)
    outbox = multiprocessing.Queue() if leak is process_queue else None
    for _ in sys.stdin:
        for _ in range(200):
            result = leak(number)
            if leak is frame_local:
                results.append(result)
            if leak is executor:
                pool.submit(lambda _: threading.Event().wait(), result)
            if leak is process_queue:
                outbox.put(result)
            number += 1
        print(flush=True)


main()
