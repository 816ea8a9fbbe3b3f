"""Finds, in Python source, the length at which code evicts entries from a container by hand."""

import ast
import re
import warnings
from collections.abc import Iterator

from memwhy.probes.code.loops import MAX_PARSED_CHARS


def _limits(tree: ast.Module, name: str) -> Iterator[int]:
    """Yield N for each `if` or `while` on `len(name) > N` whose own body removes from `name`."""
    test = re.compile(rf"len\(((?:\w+\.)*{re.escape(name)})\) (?:>|>=|==) (\d+)")
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.While) and (
            found := test.fullmatch(ast.unparse(node.test))
        ):
            container = re.escape(found[1])
            removal = rf"del {container}\[|(.+ = )?{container}\.(pop|popitem|popleft|clear)\("
            if any(re.match(removal, ast.unparse(each)) for each in node.body):
                yield int(found[2])


def eviction_limit(source: str, name: str) -> int | None:
    """Return the literal length at which a module evicts from the variable or attribute `name`.

    Returns None if there is no such length, or more than one.
    """
    if len(source) > MAX_PARSED_CHARS or not re.search(rf"{re.escape(name)}\) *[>=]=? *\d", source):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            limits = set(_limits(ast.parse(source), name))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return limits.pop() if len(limits) == 1 else None
