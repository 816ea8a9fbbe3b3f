"""The gauges and options recorded for a JVM. Pasted text and old recordings lack the later
columns."""

from memwhy.model.recording import Process
from memwhy.model.series import Column, Readings
from memwhy.runtimes.settings import size_setting

GAUGE = "jvm"
HEAP, METASPACE, CODE, DIRECT = "java-heap", "java-metaspace", "java-code", "java-direct"
# The cause of the last GC, as stored in `Counters.cause`.
FOR_HEAP, FOR_METASPACE, ON_REQUEST = 1, 2, 3
# The variables that the JVM reads before and after its command line. The last value wins.
_BEFORE_COMMAND, _AFTER_COMMAND = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"), "_JAVA_OPTIONS"


class Counters(Readings):
    """A JVM's perf counters over time. All are bytes, except the counts and the cause."""

    used = Column()
    old_used = Column()
    committed = Column()
    maximum = Column()
    metaspace = Column()
    collections = Column()
    full_collections = Column()
    survivors = Column()
    old_maximum = Column()
    old_collections = Column()  # pauses of GCs that cover the old generation
    metaspace_committed = Column()
    class_space = Column()  # the part of metaspace that compressed class pointers reach
    classes = Column()
    cause = Column()
    code = Column()
    marked = Column()  # what ZGC without generations last found live; -1 if unknown

    @property
    def has_generations(self) -> bool:
        return not self.collections or bool((self.used.high != self.old_used.high).any())


class JfrCounts(Readings):
    """The gauge that `--jfr` records: live bytes, and how often they have been counted."""

    live = Column()
    counts = Column()


def counters_of(process: Process) -> Counters:
    return process.gauge(GAUGE, Counters)


def is_jvm(process: Process) -> bool:
    return bool(counters_of(process)) or any(
        path.endswith("/libjvm.so") for path in process.libraries
    )


def jcmd(process: Process, words: str) -> str:
    """Return a `jcmd` command for advice. An ended process's pid may be reused, so it is left
    out."""
    return f"`jcmd {'PID' if process.has_ended or not process.pid else process.pid} {words}`"


def options_of(process: Process) -> list[str]:
    """Return the JVM's options. Its own list is preferred, as that includes those from files."""
    before = (process.settings.get(name, "") for name in _BEFORE_COMMAND)
    typed = " ".join([*before, *process.command, process.settings.get(_AFTER_COMMAND, "")])
    return process.facts.get("java-options", typed).split()


def size_option(process: Process, prefix: str) -> int | None:
    """Return the bytes given to the last option with this prefix, such as "-Xmx", or None."""
    given = [each.removeprefix(prefix) for each in options_of(process) if each.startswith(prefix)]
    return size_setting("".join(given[-1:]))
