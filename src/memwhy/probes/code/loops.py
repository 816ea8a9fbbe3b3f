"""Which lines of a Python file are inside a loop. A line outside all of them runs once per call."""

import ast
import warnings

# Parsing takes about a hundred times a file's size in memory, and the recorder must stay small.
MAX_PARSED_CHARS = 128 << 10
_LOOPS = (
    *(ast.For, ast.AsyncFor, ast.While),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


def looped_lines(source: str) -> frozenset[int] | None:
    """Return the numbers of the lines inside loops and comprehensions, or None if the source is too
    long or this Python cannot parse it."""
    if len(source) > MAX_PARSED_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for invalid escape sequences
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    loops = (node for node in ast.walk(tree) if isinstance(node, _LOOPS))
    return frozenset(
        line for loop in loops for line in range(loop.lineno, (loop.end_lineno or 0) + 1)
    )
