"""What the JVM's probe recorded. Pasted text and older recordings have only the first columns."""

import re

from memwhy.model.recording import Process
from memwhy.model.series import Column, Readings

GAUGE = "jvm"
HEAP, METASPACE, CODE, DIRECT = "java-heap", "java-metaspace", "java-code", "java-direct"
# Why the last collection was made.
FOR_HEAP, FOR_METASPACE, ON_REQUEST = 1, 2, 3
# In the order in which the JVM reads them: the last word counts.
_BEFORE_COMMAND, _AFTER_COMMAND = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"), "_JAVA_OPTIONS"


class Counters(Readings):
    used = Column()
    old_used = Column()
    committed = Column()
    maximum = Column()
    metaspace = Column()
    collections = Column()
    full_collections = Column()
    survivors = Column()
    old_maximum = Column()
    old_collections = Column()  # pauses of those that take in the old generation
    metaspace_committed = Column()
    class_space = Column()  # the part of it that compressed pointers reach
    classes = Column()
    cause = Column()
    code = Column()
    marked = Column()  # what ZGC without generations last found live; -1 if unknown

    @property
    def has_generations(self) -> bool:
        return not self.collections or bool((self.used.high != self.old_used.high).any())


class Counted(Readings):
    """From `--jfr`."""

    live = Column()
    counts = Column()


def counters_of(process: Process) -> Counters:
    return process.gauge(GAUGE, Counters)


def is_jvm(process: Process) -> bool:
    return bool(counters_of(process)) or any(
        path.endswith("/libjvm.so") for path in process.libraries
    )


def jcmd(process: Process, words: str) -> str:
    """A pid that has ended may be someone else's by now."""
    return f"`jcmd {'PID' if process.has_ended or not process.pid else process.pid} {words}`"


def options_of(process: Process) -> list[str]:
    """The JVM's own list is best, as it has those from files too."""
    before = (process.settings.get(name, "") for name in _BEFORE_COMMAND)
    typed = " ".join([*before, *process.command, process.settings.get(_AFTER_COMMAND, "")])
    return process.facts.get("java-options", typed).split()


def size_option(process: Process, prefix: str) -> int | None:
    pattern = re.compile(re.escape(prefix) + r"(\d{1,18})([kmgt]?)", re.I)
    sizes = filter(None, map(pattern.fullmatch, reversed(options_of(process))))
    return next((int(s[1]) << 10 * " kmgt".index(s[2].lower() or " ") for s in sizes), None)
