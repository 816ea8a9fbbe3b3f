"""The tables of cures for particular libraries and servers, such as PyTorch, pandas and Redis.

Each entry has a name, a premise and a template of advice. In both, `f` is the `Facts` about the
finding, and `{match}` is the value that the premise returned. The first entry whose premise holds
wins. A comment above an entry cites the library's own documentation.
"""

import re
from itertools import pairwise

from memwhy.diagnose.findings.holders.facts import Cure, Facts, Lead
from memwhy.holder import Trait
from memwhy.runtimes.servers import declared_bound

_BACKWARD = re.compile(r"torch::autograd::.*(Backward\d*|PyNode)$")
_QT_OBJECT = re.compile(r"(?:PySide\d|PyQt\d)\.Qt\w+\.(Q\w+)$")
_QT_PRIVATE = re.compile(r"(?:sip)?(Q[A-Z]\w+?)(?:Private|Wrapper)$")
_XML_CHILDREN = "xml.etree.ElementTree.Element", "native memory"
_LOGGERS = "logging.Logger", "logging.RootLogger"


def _has_graph(facts: Facts) -> bool:
    """True if the holder keeps a tensor together with its autograd graph."""
    return facts.has(Trait.GRAD_FN) or any(map(_BACKWARD.match, facts.holder.types))


def _qt_class(facts: Facts) -> str | None:
    """Return the Qt class whose objects pile up, if Qt's object tree is on the reference path."""
    on_path = [found[1] for each in facts.holder.types if (found := _QT_PRIVATE.match(each))]
    piling = (each.name for each in facts.finding.types) if facts.finding else ()
    gaining = [found[1] for name in piling if (found := _QT_OBJECT.match(name))]
    return next(iter(gaining + on_path), None) if on_path else None


def _is_peak(facts: Facts) -> bool:
    """True if the finding is about how high memory went, and is not a confirmed leak."""
    return facts.is_kind("spike", "out-of-memory", "grew", "levelled-off")


# These apply to memory that has stopped growing too.
NOTEBOOK_CURES = (
    Cure(
        "notebook-out",
        lambda f: f.is_kept and (f.name == "Out" or f.is_named("_oh", "output_hist")),
        "IPython keeps the result of every cell in `Out`. End a cell with `;` to keep nothing, or "
        "free them all with `%reset -f out`.",
    ),
    # The sys module, "sys.last_exc"
    Cure(
        "last-traceback",
        lambda f: f.is_named("sys") and f.is_named("last_traceback", "last_value", "last_exc"),
        "The last exception is kept for the debugger, with every local variable of the calls that "
        "failed. Run `import sys, traceback; traceback.clear_frames(sys.last_traceback)`.",
    ),
)

# These apply even to a container that has a limit.
OF_HOLDERS = (
    # Django's FAQ, "Why is Django leaking memory?"
    Cure(
        "django-debug",
        lambda f: f.is_named("queries_log") and f.has_type_on_path("django.db."),
        "With `DEBUG = True`, Django keeps the text of its last queries. Turn `DEBUG` off, or call "
        "`django.db.reset_queries()` in long-running code.",
    ),
    Cure(
        "cached-method",
        lambda f: f.has(Trait.CACHED_METHOD),
        "The cache's keys hold `self`, so no instance is freed while it is in there. Use "
        "`functools.cached_property`, or cache a plain function and give it a `maxsize`.",
        is_for_user=False,
    ),
)

# A container that is filling up to its limit needs none of these.
UNBOUNDED_HOLDER_CURES = (
    *NOTEBOOK_CURES,
    # PyTorch's FAQ, "Don't accumulate history across your training loop"
    Cure(
        "tensor-graph",
        lambda f: f.is_kept and _has_graph(f),
        "`{f.name}` holds a tensor that has a `grad_fn`, and that keeps its whole graph alive. "
        "Keep `loss.item()` or `output.detach()` instead, and evaluate under `torch.no_grad()`.",
    ),
    Cure(
        "tensor-view",
        lambda f: f.is_in_user_code and f.has(Trait.TENSOR_VIEW),
        "Each tensor here is a small view, which keeps all of its base's storage alive. Keep a "
        "`.clone()` of the part that you need.",
    ),
    Cure(
        "array-view",
        lambda f: f.is_in_user_code and f.has(Trait.SMALL_VIEW),
        "Each array here is a small view, which keeps its whole base array alive. Keep a `.copy()` "
        "of the part that you need.",
    ),
    Cure(
        "duckdb-transaction",
        lambda f: (
            f.has_type_on_path("duckdb::ViewCatalogEntry")
            and f.has_type_on_path("pandas.", "pyarrow.", "polars.")
        ),
        "DuckDB keeps each registered frame until its transaction ends, even after `unregister`. "
        "Call `commit()` after each batch, or name the frame's variable in the query and do not "
        "register it.",
    ),
    Cure(
        "qt-objects",
        _qt_class,
        "{match} objects pile up. Qt keeps an object that has a parent or a connection until it is "
        "destroyed: call `deleteLater()` on each that you are done with, or reuse one. If a "
        "library made them, it has to do that.",
        is_for_user=False,
    ),
    Cure(
        "loggers",
        lambda f: f.is_attribute("loggerDict") and f.has_type_on_path("logging."),
        "The logging module keeps every logger for good. Call `getLogger` with a few fixed names, "
        "and pass what differs in `extra=` or a `LoggerAdapter`.",
    ),
    Cure(
        "log-handlers",
        lambda f: f.has_type_on_path(*_LOGGERS) and f.is_attribute("handlers", "filters"),
        "Another one is added to this logger again and again. Add handlers and filters once, at "
        "start-up, or remove each when its work is done.",
    ),
    Cure(
        "log-buffer",
        lambda f: f.has_type_on_path(*_LOGGERS) and f.is_named("handlers"),
        "This logging handler keeps its output in memory. Log to a file, or empty the handler now "
        "and then.",
    ),
    # The warnings module, "Repeated Warning Suppression Criteria"
    Cure(
        "warnings",
        lambda f: f.is_named("__warningregistry__"),
        "Python remembers the text of each warning, so as to show it once. Keep what varies out of "
        "the text, or log it instead.",
    ),
    Cure(
        "threads",
        lambda f: f.name.startswith("Thread._bootstrap") or f.name == "threading._active",
        "Threads that never end keep their arguments and local variables. End and join each when "
        "its work is done, or use a pool of fixed size.",
    ),
    # Prometheus, "Metric and label naming"
    Cure(
        "metric-labels",
        lambda f: f.is_named("_metrics") and f.has_type_on_path("prometheus_client."),
        "Each new combination of labels is a time series that is kept for good. Leave ids and full "
        "paths out of labels, or call the metric's `remove` when one is done.",
    ),
    # SQLAlchemy, "Session Basics"
    Cure(
        "orm-session",
        lambda f: (
            f.is_named("_new", "_modified", "_deleted") and f.has_type_on_path("sqlalchemy.orm.")
        ),
        "A session keeps each added or changed object until its transaction ends. Commit in "
        "batches, and use a new session for each piece of work.",
    ),
    Cure(
        "axes",
        lambda f: f.is_named("_children") and f.has_type_on_path("matplotlib.axes."),
        "Each call that draws adds to the axes, and nothing is replaced. Update a line with "
        "`set_data`, or call `clear()` on the axes first.",
    ),
    # matplotlib.pyplot.figure, "Notes"
    Cure(
        "figures",
        lambda f: f.is_named("Gcf") and f.is_named("figs"),
        "pyplot keeps every figure until it is closed. Call `plt.close(figure)` after saving it.",
    ),
    Cure(
        "waiters",
        lambda f: (
            f.is_named("_waiters", "_getters", "_putters")
            and f.has_type_on_path("asyncio.", "_asyncio.")
        ),
        "Tasks that are never woken or cancelled stay in this list of waiters, with all that they "
        "hold. Cancel the ones that you stop waiting for, such as the `pending` of `asyncio.wait`.",
    ),
    Cure(
        "timers",
        lambda f: f.is_named("_scheduled") and f.has_type_on_path("asyncio."),
        "The event loop keeps each timer and sleeping task until its time comes. Cancel those that "
        "are no longer needed.",
    ),
    Cure(
        "executor",
        lambda f: (
            f.is_named("_work_queue", "_pending_work_items") and f.has_type_on_path("concurrent.")
        ),
        "Tasks are submitted faster than the pool runs them, and it queues them all. Wait for "
        "earlier results, or take a semaphore, before you submit more.",
    ),
    Cure(
        "pool-input",
        lambda f: (
            f.is_named("_inqueue", "_taskqueue") and f.has_type_on_path("multiprocessing.pool.")
        ),
        "The pool takes its input faster than it works it off: `imap` reads all of it ahead. Take "
        "a semaphore for each item that you give it, and release that for each result.",
    ),
    Cure(
        "atexit",
        lambda f: f.name.startswith("atexit"),
        "`atexit` keeps each callback and its arguments until the process ends. Register once, or "
        "call `atexit.unregister` when the object is closed.",
    ),
    Cure(
        "finalizers",
        lambda f: f.is_named("finalize") and f.is_named("_registry"),
        "`weakref.finalize` keeps its callback and arguments until the object dies. If one of them "
        "is a bound method or anything else that holds the object, it never does: pass none such.",
    ),
    Cure(
        "mock",
        lambda f: f.is_named("_mock_call_args_list", "_mock_mock_calls", "method_calls"),
        "A mock records the arguments of every call. Call `reset_mock()` now and then, or use a "
        "plain function in its place.",
    ),
    Cure(
        "xml-tree",
        lambda f: f.is_kept and _XML_CHILDREN in pairwise(f.holder.types),
        "An element keeps all its children, even while a parser streams them. Call `clear()` on "
        "`{f.name}`, or `remove` each child, once you have read it.",
    ),
)

# These go by the allocating stack or the process's role, and need no holder.
SITE_CURES = (
    Lead(
        "tensors",
        lambda f: f.is_kind("leak", "grew") and f.has_frame_in("/libc10.", "c10::alloc_cpu"),
        "Something keeps the tensors that this line makes, and it is not known what. Look for a "
        "result that is kept with its `grad_fn`, in place of its `.item()`, and for a slice that "
        "is kept in place of its `.clone()`.",
    ),
    Lead(
        "cudnn-plans",
        lambda f: f.is_kind("leak", "grew") and f.has_frame_in("/libcudnn", "cudnnBackend"),
        "cuDNN builds and keeps a plan for each new shape of input, so this may end when all "
        "shapes have been seen. Pad the inputs to a few fixed sizes, and see whether it stops.",
    ),
    # torch.utils.data, "Multi-process data loading"
    Cure(
        "data-loader",
        lambda f: f.is_kind("copy-on-write") and f.is_role("DataLoader worker"),
        "Each `DataLoader` worker ends up with its own copy of the dataset's Python lists and "
        "dicts, as reading an object writes to its reference count. Keep the samples in a numpy, "
        "pandas or Arrow array (not of `object` dtype), or lower `num_workers`.",
    ),
    # pandas's guides, "Merge, join, concatenate and compare" and "Scaling to large datasets"
    Cure(
        "pandas-concat",
        lambda f: _is_peak(f) and f.has_frame_in("pandas/core/reshape/concat.py"),
        "`pd.concat` makes a full copy while its pieces are still alive. Process each piece and "
        "keep only its result, or call it once on a list and `del` the list; never call it in a "
        "loop.",
    ),
    Cure(
        "pandas-read",
        lambda f: _is_peak(f) and f.has_frame_in("pandas/io/", "read_"),
        "pandas reads the whole file at once. Pass `usecols=` or `columns=`, smaller types such as "
        "`dtype='category'`, or `chunksize=` to work on a piece at a time.",
    ),
    Cure(
        "pandas-copies",
        lambda f: _is_peak(f) and not f.is_kind("levelled-off") and f.has_frame_in("pandas/core/"),
        "Many pandas operations make a copy of the whole frame. Select the columns that you need "
        "first, and `del` each frame once the next is made.",
    ),
)

# These outrank a holder's cure: a server's setting is of more use than the name of an internal
# table.
SERVER_CURES = (
    # redis.conf, "Memory management"
    Cure(
        "redis-maxmemory",
        lambda f: (
            f.is_kind("leak", "grew", "levelled-off", "out-of-memory")
            and f.is_role("redis-server", "valkey-server")
            and f.process
            and not declared_bound(f.process)
        ),
        "Redis keeps every key until it is given a limit. Set `maxmemory` below what the machine "
        "has, with `maxmemory-policy allkeys-lru` if it is a cache.",
    ),
)

# These are appended to the advice when the holder is not known.
STOPGAPS = (
    # gunicorn's settings, "max_requests"
    Cure(
        "gunicorn-recycling",
        lambda f: f.is_kind("leak") and f.process and "gunicorn" in f.process.group,
        "Until it is found, `--max-requests` makes gunicorn replace each worker in time.",
    ),
)
