"""cures.py NAME leaky|cured: each way of keeping memory, beside the cure that memwhy gives for it.

Each function is named after its cure, and yields once for each piece of work. A line on stdin asks
for a round of those. With a number of seconds as a third argument, it works at an even pace.
Each imports the large modules that it alone needs, since a walk's time goes by the heap's size.
"""

import atexit
import collections
import functools
import gc
import io
import itertools
import os
import queue as queues
import sys
import threading
import time
import warnings as warnings_module
import weakref

ROUND, SIZE = 60, 4000
kept = []


def payload(size=SIZE):
    return os.urandom(size)


class Request:
    def __init__(self):
        self.body = payload()

    @functools.cache  # noqa: B019
    def size(self):
        return len(self.body)

    @functools.cached_property
    def own_size(self):
        return len(self.body)

    def close(self):
        pass


def cached_method(cured):
    while True:
        yield Request().own_size if cured else Request().size()


def limit(cured):
    recent = collections.deque(maxlen=10 if cured else 100_000)
    while True:
        yield recent.append(payload())


def large_entries(cured):
    recent = collections.deque(maxlen=50)
    for number in itertools.count():
        yield recent.append(payload(SIZE if cured else 3000 * number))


def array_view(cured):
    import numpy as np

    while True:
        head = np.ones(SIZE * 4)[:2]
        yield kept.append(head.copy() if cured else head)


def loggers(cured):
    import logging

    for number in itertools.count():
        name = "jobs" if cured else f"job{number:01000}"
        yield logging.LoggerAdapter(logging.getLogger(name), {"job": number}).debug("done")


def log_handlers(cured):
    import logging

    logger = logging.getLogger("jobs")
    while True:
        logger.addFilter(added := logging.Filter(payload().hex()))
        yield cured and logger.removeFilter(added)


def log_buffer(cured):
    import logging

    logger = logging.getLogger("jobs")
    logger.addHandler(
        logging.FileHandler(os.devnull) if cured else logging.StreamHandler(io.StringIO())
    )
    while True:
        yield logger.warning(payload().hex())


def warnings(cured):
    warnings_module.showwarning = lambda *_: None
    while True:
        yield warnings_module.warn("slow" if cured else f"slow: {payload().hex()}", stacklevel=1)


def threads(cured):
    threading.stack_size(1 << 16)
    while True:
        done = threading.Event()
        thread = threading.Thread(target=lambda x, _: x.wait(), args=(done, payload(SIZE * 20)))
        thread.start()
        if cured:
            done.set()
            thread.join()
        yield


def metric_labels(cured):
    from prometheus_client import Counter

    served = Counter("served", "", ["path"])
    while True:
        yield served.labels("/item" if cured else f"/item/{payload().hex()}").inc()


def waiters(cured):
    import asyncio

    async def wait(_):
        await closed.wait()

    async def serve():
        tasks = [asyncio.ensure_future(each) for each in (asyncio.sleep(0), wait(payload()))]
        _, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for each in pending if cured else ():
            each.cancel()

    loop, closed = asyncio.new_event_loop(), asyncio.Event()
    while True:
        yield loop.run_until_complete(serve())


def timers(cured):
    import asyncio

    loop = asyncio.new_event_loop()
    while True:
        timer = loop.call_later(3600, len, payload())
        if cured:
            timer.cancel()
        yield loop.run_until_complete(asyncio.sleep(0))


def executor(cured):
    import concurrent.futures

    pool, room = concurrent.futures.ThreadPoolExecutor(1), threading.Semaphore(4)
    while True:
        if not cured or room.acquire(timeout=0.001):
            pool.submit(lambda _: (time.sleep(1), room.release()), payload())
        yield


def pool_input(cured):
    import multiprocessing.pool

    asked, room = queues.Queue(), threading.Semaphore(4)

    def items():
        while asked.get():
            if not cured or room.acquire(timeout=0.001):
                yield payload()

    def consume():
        for _ in results:
            room.release()

    pool = multiprocessing.pool.ThreadPool(1)
    results = pool.imap(lambda _: time.sleep(1), items())
    threading.Thread(target=consume, daemon=True).start()
    while True:
        asked.put(True)
        while not asked.empty():
            time.sleep(0.001)
        yield


def atexit_(cured):
    while True:
        atexit.register(close := Request().close)
        yield cured and atexit.unregister(close)


def finalizers(cured):
    while True:
        request = Request()
        yield weakref.finalize(request, os.getpid if cured else request.close)


def mock(cured):
    from unittest import mock as mocks

    send = mocks.Mock()
    while True:
        send(payload())
        yield cured and send.reset_mock()


def xml_tree(cured):
    from xml.etree import ElementTree

    parser = ElementTree.XMLPullParser(["start"])
    parser.feed("<rows>")
    [(_, root)] = parser.read_events()
    while True:
        parser.feed(f"<row>{payload().hex()}</row>")
        collections.deque(parser.read_events(), 0)
        yield cured and root.clear()


def _backlog(waiting):
    """The consumer takes an entry only when the producer would have to wait for it."""
    while True:
        if isinstance(waiting, queues.Queue) and waiting.full():
            waiting.get()
        yield waiting.put(payload())


def simple_queue(cured):
    return _backlog(queues.Queue(10) if cured else queues.SimpleQueue())


def queue(cured):
    return _backlog(queues.Queue(10 if cured else 0))


def tracebacks(cured):
    def handle():
        body = payload(SIZE * 4)
        raise ValueError(len(body))

    while True:
        try:
            handle()
        except ValueError as error:
            kept.append(str(error) if cured else error)
        yield


def unbounded_cache(cured):
    render = functools.lru_cache(10 if cured else None)(lambda _: payload())
    yield from map(render, itertools.count())


def collect(entry, batch=[]):  # noqa: B006
    batch.append(entry)


def collect_anew(entry, batch=None):
    (batch or []).append(entry)


def default_argument(cured):
    while True:
        yield (collect_anew if cured else collect)(payload())


def weak_keys(cured):
    details = weakref.WeakKeyDictionary()
    while True:
        request = Request()
        details[request] = [weakref.ref(request) if cured else request]
        yield


def two_holders(cured):
    by_number, in_order = {}, []
    for number in itertools.count():
        in_order.append(by_number.setdefault(number, payload()))
        yield cured and (by_number.pop(number), in_order.pop())


def slow_removal(cured):
    waiting = collections.deque()
    for number in itertools.count():
        waiting.append(payload())
        yield (cured or number % 3 == 0) and waiting.popleft()


def container(cured):
    while True:
        kept.append(payload())
        yield cured and kept.pop()


def variable(cured):
    text = io.BytesIO()
    while True:
        text.write(payload())
        text = io.BytesIO() if cured else text
        yield


def collector_off(cured):
    gc.disable()
    while True:
        request = Request()
        request.done = weakref.ref(request) if cured else request.close
        yield


def old_cycles(cured):
    gc.set_threshold(10**8)  # as if they had lived long enough to reach the oldest generation
    while True:
        request = Request()
        request.done = request.close
        del request
        yield cured and gc.collect(0)


def hidden_cycle(cured):
    import numpy as np

    while True:
        request = Request()
        request.cells = np.array([weakref.ref(request) if cured else request], object)
        yield gc.collect(0)


def notebook_out(cured):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.displayhook.write_output_prompt = shell.displayhook.write_format_data = lambda *_: None
    shell.run_cell("class Rows:\n    def __init__(self): self.data = bytearray(b'r') * 200_000")
    while True:
        yield shell.run_cell("Rows();" if cured else "Rows()", store_history=True)


def foreign_call(cured):
    import ctypes

    libc = ctypes.CDLL("libc.so.6")
    libc.strdup.restype = ctypes.c_void_p if cured else ctypes.c_char_p
    while True:
        copy = libc.strdup(payload().hex().encode())
        yield cured and libc.free(ctypes.c_void_p(copy))


def main(functions):
    name, variant, *seconds = sys.argv[1:]
    name = name.replace("-", "_")
    work = functions.get(f"{name}_", functions.get(name))(variant == "cured")
    if seconds:
        next(work)
        deadline = time.monotonic() + float(seconds[0])
        while time.monotonic() < deadline:
            next(work)
            time.sleep(0.004)
    for _ in () if seconds else sys.stdin:
        for _ in range(ROUND):
            next(work)
        print(file=sys.__stdout__, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(globals())
