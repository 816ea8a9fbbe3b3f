"""Reads the out-of-memory errors of Java, Node, Go and numpy, and the stack that raised them."""

import re

from memwhy.masking.secrets import mask_text
from memwhy.model.pasted import Death, Killer
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.sizes import size_patterns, sizes_in
from memwhy.pasted.text import Block, Line, squeeze

_JAVA = r"OutOf(?:Direct)?MemoryError\W+"
# (runtime, what ran out, pattern). The first pattern that matches a line wins.
_MESSAGES: tuple[tuple[Killer, str, str], ...] = (
    ("java", "javacpp", r"maxPhysicalBytes|totalBytes ?[=(].*(?:physical|max)Bytes"),
    ("java", "java-direct", _JAVA + r".*direct (?:buffer )?memory"),
    ("java", "java-metaspace", _JAVA + r"(?:Metaspace|Compressed class|PermGen)"),
    ("java", "threads", _JAVA + r"unable to create (?:new )?native thread"),
    ("java", "array", _JAVA + r"(?:Requested array size|Required array (?:size|length))"),
    ("java", "java-heap", _JAVA + r"(?:Java heap space|GC overhead)"),
    ("java", "host", r"Native memory allocation \(\w+\) failed"),
    ("java", "unknown", r"java\.lang\.OutOfMemoryError(?::|$| thrown)"),
    ("node", "node-heap", r"JavaScript heap out of memory|failed - process out|Last few GCs -"),
    ("go", "host", r"runtime: (?:out of memory|cannot allocate memory)|fatal error: out of memory"),
    ("numpy", "host", r"Unable to allocate [\d.]+ \w+ for an array"),
)
_FIGURES = size_patterns(
    asked=r"(?:reserve|allocate|map) @(?: bytes?)?|totalBytes ?[=(] ?\w+\)? \+ @",
    used=r"(?:allocated|used): @|(?:\bphysical|total(?=[^,]*\+))Bytes ?[=(] ?@|\(@ in use",
    limit=r"(?:limit|max): @|max(?:Physical)?Bytes ?[=(] ?@",
    pointers=r"totalBytes ?[=(] ?@",
)
_NODE_GC = re.compile(r"\d ms: [a-z -]+(?:\([a-z ]+\) )?[\d.]+ \([\d.]+\) -> (\d{1,9})", re.I)
_PLACE = r"(?P<file>(?:\w:)?[^\n\"():]+)(?::|\", line )(?P<line>\d{1,9})"
_NAME = r"(?P<function>[^\s/]+)"
# By runtime: a pattern for the whole stack trace near the error, and one for a frame of it.
_STACKS = {
    "java": (r"\A.*(?:\n\n?.{0,80}?\bat \S+\(.*)*", rf"\bat (?:\S+/)?{_NAME}\({_PLACE}"),
    "go": (r"\A(?s:.*?)\[running.*(?:\n.+)*", rf"(?m)^(?:\S+/)?{_NAME}\([^()\n]*\)\n{_PLACE}"),
    "numpy": (r"Traceback \((?s:(?!.*Traceback \().*)", rf'File "{_PLACE}, in {_NAME}'),
}
_LIBRARY_FRAME = re.compile(
    r"\bat (?:\S+/)?(?:javax?|jdk|sun|com\.sun|scala|kotlin|io\.netty|org\.bytedeco)\."
    r"|^runtime[./]|[/\\]src[/\\](?:bytes|strings|bufio|io|encoding)[/\\]|(?:site|dist)-packages"
)
# A stack trace, or the GC lines before Node's error, are looked for within this many lines.
MAX_LINES = 80


def _caller(killer: Killer, line: Line) -> str:
    """Return the innermost frame of the program's own code, and consume the stack's lines."""
    if killer not in _STACKS:
        return ""
    whole, frame = _STACKS[killer]
    # Python prints its stack above the error, with the innermost frame last.
    first = max(0, line.at - MAX_LINES) if killer == "numpy" else line.at
    lines = line.text.lines[first : first + MAX_LINES if first == line.at else line.at]
    near = "\n".join(map(squeeze, lines))
    if not (stack := re.search(whole, near)):
        return ""
    line.text.take(range(*(first + near.count("\n", 0, end) + 1 for end in stack.span())))
    own = [each for each in re.finditer(frame, stack[0]) if not _LIBRARY_FRAME.search(each[0])]
    named = ["{function} ({file}:{line})".format(**each.groupdict()) for each in own] or [""]
    return mask_text(named[-1 if killer == "numpy" else 0])


@reader(Phase.MESSAGE, "memoryerror", "out of memory", "allocat", "physicalbytes", "totalbytes")
def read(block: Block, parsed: Parsed) -> None:
    for line in block:
        found = (each for each in _MESSAGES if re.search(each[2], line.whole, re.IGNORECASE))
        if not (message := next(found, None)):
            continue
        (killer, source, _), sizes = message, sizes_in(line.whole, _FIGURES)
        near = range(max(0, line.at - MAX_LINES), line.at + len(line.ahead(10)))
        for at in near if killer == "node" else ():
            if left := _NODE_GC.findall(squeeze(block.text.lines[at])):
                sizes["used"], block.text.unread[at] = int(left[-1]) << 20, False
        shape = re.search(r"shape (\([\d, ]+\)) and data type (\w+)", line.whole)
        subject = f"{shape[2]} array of shape {shape[1]}" if shape else ""
        figures = sizes.get("limit"), sizes.get("used"), sizes.get("asked")
        parts, caller = sizes | {"thrown": 1}, _caller(killer, line)
        death = Death(killer, source, *figures, parts=parts, subject=subject, caller=caller)
        parsed.kill(death, "the JVM" if killer == "java" else "the job")
        line.take()
