"""Cures in the field's own terms, as data. Each gives one cause and one cure. The first that fits
wins, so the particular stand before the general."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# What a cure can ask about. Each is one text, and a cure has a regular expression for it:
#   kind       of the finding               state      of its first holder
#   name       the holder's own             container  its type
#   types      all on its path              traits     what else the walk saw
#   package    the holder's                 capacity   the container's, if it has one
#   bound      "bounded" if the growth ends when the container is full
#   inferred   set if the capacity is       removals   set if an entry was seen to be removed
#   second     the name of an unbounded holder that keeps the same objects
#   object     the type that piles up       python     set if that is a Python object
#   hidden     what in a cycle the collector cannot see into
#   stack      files and functions of the leading site
#   group      and command, of the process  declared   the setting that bounds it, if it has one
Facts = Mapping[str, str]


class Cure(NamedTuple):
    when: Mapping[str, str]
    advice: str  # it may name any fact, in braces

    def fits(self, facts: Facts) -> bool:
        return all(re.search(pattern, facts.get(key, "")) for key, pattern in self.when.items())


def _cure(advice: str, **when: str) -> Cure:
    return Cure(when, advice)


_GRAPH = (
    "A tensor that was computed with gradients keeps its whole graph alive. Keep `loss.item()` or "
    "`output.detach()` instead, and evaluate under `torch.no_grad()`."
)
_GROWTH, _PEAK = "^(leak|grew)$", "^(spike|out-of-memory|grew)$"

OF_HOLDERS = (
    _cure(
        "The cache's keys hold `self`, so no instance is freed while it is in there. Use "
        "`functools.cached_property`, or cache a plain function and give it a `maxsize`.",
        traits="cached-method",
    ),
    # Django's FAQ, "Why is Django leaking memory?"
    _cure(
        "With `DEBUG = True`, Django keeps the text of its last queries. Turn `DEBUG` off, or call "
        "`django.db.reset_queries()` in long-running code.",
        name=r"\.queries_log\b",
    ),
    _cure(
        "`{name}` has a limit, but something else refers to its entries too, so dropping one may "
        "free nothing. Look for native code that is given them.",
        traits=r"\bshared\b",
    ),
    _cure(
        "An attribute beside `{name}` is named like a limit on it. If the code keeps to that, this "
        "is no leak: lower that limit, or make the entries smaller, to use less.",
        bound="bounded",
        inferred=".",
    ),
    _cure(
        "`{name}` has a limit, so this is no leak. Lower that limit, or make its entries smaller, "
        "to use less.",
        bound="bounded",
    ),
    # PyTorch's FAQ, "Don't accumulate history across your training loop"
    _cure(_GRAPH, state="kept", types="torch::autograd"),
    _cure(
        "Each entry is a view, which keeps its whole base array alive. Keep a `.copy()` of the "
        "part that you need.",
        state="kept",
        traits="view",
        package="^$",
    ),
    _cure(
        "The logging module keeps every logger for good. Call `getLogger` with a few fixed names, "
        "and pass what differs in `extra=` or a `LoggerAdapter`.",
        name=r"\.loggerDict$",
    ),
    _cure(
        "Another one is added to this logger again and again. Add handlers and filters once, at "
        "start-up, or remove each when its work is done.",
        name=r"\.(handlers|filters)( in .*)?$",
        types=r"logging\.(Root)?Logger",
    ),
    _cure(
        "This logging handler keeps its output in memory. Log to a file, or empty the handler now "
        "and then.",
        name=r"\.handlers\[",
        types=r"logging\.(Root)?Logger",
    ),
    # The warnings module, "Repeated Warning Suppression Criteria"
    _cure(
        "Python remembers the text of each warning, so as to show it once. Keep what varies out of "
        "the text, or log it instead.",
        name="__warningregistry__",
    ),
    _cure(
        "Threads that never end keep their arguments and local variables. End and join each when "
        "its work is done, or use a pool of fixed size.",
        name=r"^Thread\._bootstrap|^threading\._active$",
    ),
    # Prometheus, "Metric and label naming"
    _cure(
        "Each new combination of labels is a time series that is kept for good. Leave ids and full "
        "paths out of labels, or call the metric's `remove` when one is done.",
        name=r"\._metrics\b",
        types="prometheus_client",
    ),
    # SQLAlchemy, "Session Basics"
    _cure(
        "A session keeps each added or changed object until it is flushed. Commit in batches, and "
        "use a new session for each piece of work.",
        name=r"\._(new|modified|deleted)\b",
        types=r"sqlalchemy\.orm",
    ),
    _cure(
        "Each call that draws adds to the axes, and nothing is replaced. Update a line with "
        "`set_data`, or call `clear()` on the axes first.",
        name=r"\._children\b",
        types=r"matplotlib\.axes",
    ),
    _cure(
        "IPython keeps the result of every cell in `Out`. End a cell with `;` to keep nothing, or "
        "free them all with `%reset -f out`.",
        name=r"^Out$|\b_oh$|\.output_hist$",
    ),
    # matplotlib.pyplot.figure, "Notes"
    _cure(
        "pyplot keeps every figure until it is closed. Call `plt.close(figure)` after saving it.",
        name=r"\bGcf\.figs\b",
    ),
    _cure(
        "Tasks that are never woken or cancelled stay in this list of waiters, with all that they "
        "hold. Cancel the ones that you stop waiting for, such as the `pending` of `asyncio.wait`.",
        name=r"\._(waiters|getters|putters)\b",
    ),
    _cure(
        "The event loop keeps each timer and sleeping task until its time comes. Cancel those that "
        "are no longer needed.",
        name=r"\._scheduled\b",
    ),
    _cure(
        "Tasks are submitted faster than the pool runs them, and it queues them all. Wait for "
        "earlier results, or take a semaphore, before you submit more.",
        name=r"\._(work_queue|pending_work_items|taskqueue)\b",
    ),
    _cure(
        "Entries are put into this queue faster than they are taken out. Give it a `maxsize`, so "
        "that the producer waits, or add consumers.",
        traits="queue",
    ),
    _cure(
        "`atexit` keeps each callback and its arguments until the process ends. Register once, or "
        "call `atexit.unregister` when the object is closed.",
        name=r"^atexit\b",
    ),
    _cure(
        "`weakref.finalize` keeps its callback and arguments, and one of them refers to the object "
        "itself. Pass it neither a bound method nor anything else that holds the object.",
        name=r"\bfinalize\._registry\b",
    ),
    _cure(
        "A mock records the arguments of every call. Call `reset_mock()` now and then, or use a "
        "plain function in its place.",
        name=r"\._mock_(call_args_list|mock_calls)\b|\.method_calls\b",
    ),
    _cure(
        "An exception keeps its traceback, and with it every local variable of every frame. Keep "
        "its text instead, or call `traceback.clear_frames` or `with_traceback(None)` first.",
        state="kept",
        types=r"\btraceback frame\b",
    ),
    _cure(
        "This cache has no limit, and new arguments keep coming. Use "
        "`functools.lru_cache(maxsize=...)`, or call `cache_clear()`.",
        container=r"^functools\.cache$",
        package="^$",
    ),
    _cure(
        "A default argument is made once, so every call adds to the same one. Default to `None`, "
        "and make it inside the function.",
        name="<default>",
        package="^$",
    ),
    _cure(
        "The values refer to their own keys, so this weak dictionary never drops them. Have the "
        "value hold only a weak reference to its key.",
        traits="own-keys",
        types=r"weakref\.WeakKeyDictionary",
        package="^$",
    ),
    _cure(
        "`{name}` refers to its objects weakly, so something else keeps them alive. Look for where "
        "they are stored.",
        traits=r"\bweak\b",
    ),
    _cure(
        "`{name}` and `{second}` keep the same objects, so neither frees them alone. Remove each "
        "from both when its work is done, or give both a limit.",
        second=".",
        package="^$",
    ),
    _cure(
        "`{name}` has a limit on the number of its entries, not on their size. Lower that limit, "
        "or make the entries smaller and see that they do not grow.",
        state="kept",
        capacity=".",
    ),
    _cure(
        "`{name}` gains objects whose buffers lie in a library's own pool, so it is inferred to "
        "keep what that pool gains. Remove each entry when its work is done, or give it a limit.",
        traits="pooled",
    ),
    _cure(
        "This belongs to {package}, which adds to it and does not empty it. Look for its way to "
        "close, clear or reuse what you ask it for, or for a release that fixes this.",
        state="kept",
        package=".",
    ),
    _cure(
        "Tensors pile up here, and one that was computed with gradients keeps its whole graph too. "
        "Keep `loss.item()` or `output.detach().cpu()`, and only as many as you need.",
        state="kept",
        types=r"\btorch\.Tensor\b",
    ),
    _cure(
        "An element keeps all its children, even while a parser streams them. Call `clear()` on "
        "`{name}`, or `remove` each child, once you have read it.",
        state="kept",
        types=r"\bxml\.etree\.ElementTree\.Element native memory",
    ),
    _cure(
        "Entries are added to `{name}` faster than they are removed. If they expire, it levels off "
        "once the oldest do. Otherwise remove each when its work is done, or give it a limit.",
        state="kept",
        removals=".",
    ),
    _cure(
        "Remove each entry from `{name}` when its work is done, or give it a limit.",
        state="kept",
        container=".",
    ),
    _cure(
        "`{name}` keeps more and more. Let go of what is no longer needed, or replace it with a "
        "new one now and then.",
        state="kept",
    ),
    _cure(
        "Python's collector would free these cycles, but it is turned off. Call `gc.enable()` or "
        "`gc.collect()`, or make the link back a `weakref`.",
        traits="collector-off",
    ),
    _cure(
        "These hold each other through `shared_ptr`, so their counts never reach zero. Make the "
        "link back a `weak_ptr`.",
        state="cycle",
        types="shared_ptr",
    ),
    _cure(
        "The cycle passes through {hidden}, which Python's collector cannot see into. Make one "
        "link a `weakref`; if they are all a library's, reuse the object or try a newer release.",
        state="cycle",
        hidden=".",
    ),
    _cure(
        "Python looks for cycles among older objects only seldom, and by their number, not their "
        "size. Make the link back a `weakref`, or call `gc.collect()` after each large piece of "
        "work.",
        state="cycle",
    ),
    _cure(
        "Native code in {package} forgot to release them, and nothing in your Python can. Look for "
        "a release of {package} that fixes it.",
        state="lost",
        package=".",
    ),
    _cure(
        "A C function returned memory that its caller must free. Keep the pointer, as a `c_void_p` "
        "rather than a `c_char_p`, and pass it to the library's own function for freeing it.",
        state="lost",
        stack="_ctypes|_cffi_backend",
        object="^$",
    ),
    _cure(
        "An extension module took a reference to them, and never released it. Look at the native "
        "libraries that these objects are passed to.",
        state="lost",
        python=".",
    ),
    _cure(
        "Native code that this Python calls has lost them, and nothing in your Python can free "
        "them. Look for a release of that library that fixes it.",
        state="lost",
        kind="fragmentation",
        stack=r"\.py ",
    ),
    _cure(
        "The last pointer to each was dropped before it was freed. Free it on every path, errors "
        "included, or give it an owner such as a `unique_ptr`.",
        state="lost",
    ),
)

# These need no holder.
OF_LIBRARIES = (
    _cure(_GRAPH, kind=_GROWTH, stack="torch::autograd"),
    # torch.utils.data, "Multi-process data loading"
    _cure(
        "Each `DataLoader` worker ends up with its own copy of the dataset's Python lists and "
        "dicts, as reading an object writes to its reference count. Keep the samples in a numpy, "
        "pandas or Arrow array (not of `object` dtype), or lower `num_workers`.",
        kind="copy-on-write",
        group="DataLoader worker",
    ),
    # pandas's guides, "Merge, join, concatenate and compare" and "Scaling to large datasets"
    _cure(
        "`pd.concat` makes a full copy while its pieces are still alive. Process each piece and "
        "keep only its result, or call it once on a list and `del` the list; never call it in a "
        "loop.",
        kind=_PEAK,
        stack=r"pandas/core/reshape/concat\.py",
    ),
    _cure(
        "pandas reads the whole file at once. Pass `usecols=` or `columns=`, smaller types such as "
        "`dtype='category'`, or `chunksize=` to work on a piece at a time.",
        kind=_PEAK,
        stack=r"pandas/io/\S* read_",
    ),
    _cure(
        "Many pandas operations make a copy of the whole frame. Select the columns that you need "
        "first, and `del` each frame once the next is made.",
        kind=_PEAK,
        stack="pandas/core/",
    ),
    # redis.conf, "Memory management"
    _cure(
        "Redis keeps every key until it is given a limit. Set `maxmemory` below what the machine "
        "has, with `maxmemory-policy allkeys-lru` if it is a cache. If a limit was set out of "
        "memwhy's sight, give it as `--allow`.",
        declared="^$",
        kind="^(leak|grew|levelled-off|out-of-memory)$",
        group=r"^(redis|valkey)-server\b",
    ),
    # memcached -h
    _cure(
        "memcached fills the memory that it was given, and then evicts. Set `--memory-limit` to "
        "what you can spare.",
        kind="^levelled-off$",
        group=r"^memcached\b",
    ),
)

# These follow the advice for growth whose holder is not known.
STOPGAPS = (
    # gunicorn's settings, "max_requests"
    _cure(
        "Until it is found, `--max-requests` makes gunicorn replace each worker in time.",
        kind="^leak$",
        command=r"\bgunicorn\b",
    ),
)


def advice_from(cures: tuple[Cure, ...], facts: Facts) -> str | None:
    return next((cure.advice.format_map(facts) for cure in cures if cure.fits(facts)), None)
