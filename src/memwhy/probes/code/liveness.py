"""Liveness analysis: finds where a `del` of a variable can safely be suggested, from its source.

A wrong `del` breaks the user's program, so the analysis is conservative and ignores control flow:
the name must be bound for certain, must not appear again, and must not be reachable indirectly.
"""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memwhy.probes.code.loops import MAX_PARSED_CHARS

Block = Sequence[ast.stmt]
_Function = ast.FunctionDef | ast.AsyncFunctionDef
# The code inside these nodes runs later. A list, set or dict comprehension runs at once.
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
# A file that has one of these words may read a variable without naming it, may keep only its
# address, or may depend on when it is freed.
_INDIRECT = re.compile(
    r"\b(locals|globals|vars|dir|eval|exec|breakpoint|_getframe|currentframe|f_locals|f_globals"
    r"|inspect|pdb|IPython|dill|timeit|cProfile|get_referrers|get_objects"
    r"|duckdb|numexpr|pandasql|patsy|formulaic|statsmodels|SQLContext|sql"
    r"|ctypes|cffi|data_ptr|__array_interface__|foreign_buffer|weakref|__del__|suppress)\b"
    r"|\bsys\.modules\b|\bimport __main__|\bfrom __main__"
)
# pandas looks the names in these calls' strings up in the caller's frame.
_QUERIES = ("query",)


class DeletionPoint(NamedTuple):
    """The place for a `del`. Line numbers count from 1."""

    last_used_line: int
    after_line: int  # the last line of the statement that the `del` may follow
    is_after_block: bool  # that statement has a body, and the `del` goes at its own indentation
    # In a loop, the lines from its head to the end of the statement that binds the name again.
    next_turn_lines: tuple[int, int] | None = None


def parse(source: str) -> ast.Module | None:
    """Parse a module. Return None if it is too long or invalid, or if it may use a variable without
    naming it, so that no `del` in it is known to be safe."""
    if len(source) > MAX_PARSED_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            code = ast.unparse(_StringBlanker().visit(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return None if _INDIRECT.search(code) or any(map(_is_dynamic_query, ast.walk(tree))) else tree


class _StringBlanker(ast.NodeTransformer):
    """Blanks string literals, so that their words do not match `_INDIRECT`."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant("") if isinstance(node.value, str) else node


def _is_dynamic_query(node: ast.AST) -> bool:
    """True for a `.query(...)` whose text is not a literal, and so may name any variable."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    texts = [*node.args, *(each.value for each in node.keywords)][:1]
    return node.func.attr in _QUERIES and not all(isinstance(x, ast.Constant) for x in texts)


def _mentions(node: ast.AST, name: str) -> Iterator[ast.AST]:
    """Yield the nodes that read, bind or declare `name`, including `@name` in a pandas query."""
    for each in ast.walk(node):
        names = [getattr(each, field, None) for field in ("id", "name", "asname", "rest", "arg")]
        names += each.names if isinstance(each, ast.Global | ast.Nonlocal) else []
        text = each.value if isinstance(each, ast.Constant) else None
        is_queried = isinstance(text, str) and re.search(rf"@`?{re.escape(name)}\b", text)
        if is_queried or (name in names and not isinstance(each, ast.keyword)):
            yield each


def _blocks_in(statement: ast.stmt) -> Iterator[Block]:
    yield from (getattr(statement, field, []) for field in ("body", "orelse", "finalbody"))
    for field in ("handlers", "cases"):
        yield from (each.body for each in getattr(statement, field, ()))


def _spans(statement: ast.stmt, line: int) -> bool:
    first = min([statement.lineno, *(x.lineno for x in getattr(statement, "decorator_list", ()))])
    return first <= line <= (statement.end_lineno or 0)


def _enclosing_blocks(block: Block, line: int) -> list[tuple[Block, int]]:
    """Return each block around the line, outermost first, with the index in it of the statement
    that contains the line."""
    index = next((at for at, each in enumerate(block) if _spans(each, line)), None)
    if index is None:
        return []
    inner = () if isinstance(block[index], _DEFERRED) else _blocks_in(block[index])
    return [(block, index), *next(filter(None, (_enclosing_blocks(x, line) for x in inner)), [])]


def _assigns(statement: ast.stmt, name: str) -> bool:
    """True if the statement is a plain assignment to the name."""
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        targets = [statement.target]
    else:
        return False
    parts = (x for each in targets for x in getattr(each, "elts", [each]))
    return any(isinstance(each, ast.Name) and each.id == name for each in parts)


def _surely_binds(block: Block, name: str) -> bool:
    """Whether the name is bound whenever the block has run to its end."""

    def binds(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.With):
            return _surely_binds(statement.body, name)
        if isinstance(statement, ast.If):
            return _surely_binds(statement.body, name) and _surely_binds(statement.orelse, name)
        return _assigns(statement, name)

    return any(map(binds, block))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the descendants of `node`, without entering nested functions, classes or lambdas."""
    for child in ast.iter_child_nodes(node):
        yield child
        yield from () if isinstance(child, _DEFERRED) else _own_nodes(child)


def _is_local(function: ast.AST, name: str) -> bool:
    """True if the name is a local of `function`, and so shadows the outer variable."""
    if not isinstance(function, _Function):
        return False
    if any(isinstance(x, ast.Global | ast.Nonlocal) for x in _mentions(function, name)):
        return False
    outside = [*function.decorator_list, *function.args.defaults, *function.args.kw_defaults]
    if any(any(_mentions(each, name)) for each in outside if each):
        return False
    is_parameter = any(x.arg == name for x in ast.walk(function.args) if isinstance(x, ast.arg))
    statements = (each for each in _own_nodes(function) if isinstance(each, ast.stmt))
    return is_parameter or any(_assigns(each, name) for each in statements)


def _is_captured(scope: ast.AST, name: str) -> bool:
    """True if a nested function, class or generator may use the variable later."""
    nested = (each for each in _own_nodes(scope) if isinstance(each, _DEFERRED))
    return any(any(_mentions(each, name)) and not _is_local(each, name) for each in nested)


def scope_at(tree: ast.Module, function: str, line: int) -> ast.Module | _Function | None:
    """Return the module or function that a frame at this line is running, or None if ambiguous."""
    if function == "<module>":
        return tree
    functions = (each for each in ast.walk(tree) if isinstance(each, _Function))
    around = [each for each in functions if each.name == function and _spans(each, line)]
    return around[0] if len(around) == 1 else None


def deletion(scope: ast.Module | _Function, name: str, line: int) -> DeletionPoint | None:
    """Return where the variable `name` can be deleted before execution reaches `line`, or None if
    there is any doubt."""
    if _is_captured(scope, name):
        return None
    own = {*_own_nodes(scope)}
    statements = [each for each in scope.body if not isinstance(each, _DEFERRED)]
    uses = [x for each in statements for x in _mentions(each, name) if x in own]
    # Any other kind of mention is an import, a handler's or a pattern's name, or a declaration.
    if not all(isinstance(x, ast.Name | ast.Constant) for x in uses) or any(
        isinstance(getattr(x, "ctx", None), ast.Del) for x in uses
    ):
        return None
    last_line = max((getattr(each, "end_lineno", 0) for each in uses), default=line)
    is_bound = isinstance(scope, _Function) and any(_mentions(scope.args, name))
    loop: ast.For | ast.AsyncFor | ast.While | None = None
    for block, index in _enclosing_blocks(scope.body, line):
        # While a loop computes the next value, the variable still holds the previous one.
        is_rebinding = loop is not None and block is loop.body and _assigns(block[index], name)
        earlier = block if is_rebinding else block[:index]
        place = next((at for at, each in enumerate(earlier) if _spans(each, last_line)), None)
        if place is None:
            is_bound |= _surely_binds(block[:index], name)
            loop = inner if isinstance(inner := block[index], _LOOPS) else loop
            continue
        statement, end = earlier[place], earlier[place].end_lineno or 0
        is_bound |= _surely_binds(earlier[: place + 1], name)
        binding = loop and _rebinding(earlier[: place + 1], name, uses)
        is_alone = all(end < each.lineno for each in block[place + 1 :][:1])
        if not (is_bound and is_alone) or (loop and not binding):
            return None
        lines = (loop.lineno, binding.end_lineno or 0) if loop and binding else None
        return DeletionPoint(last_line, end, any(_blocks_in(statement)), lines)
    return None


def _rebinding(block: Block, name: str, uses: Sequence[ast.AST]) -> ast.stmt | None:
    """Return the statement with which each iteration binds the name before reading it. Return None
    if there is none, or if any of `uses` lies outside the block."""
    first = next(each for each in block if any(_mentions(each, name)))
    inside = {x for each in block for x in _mentions(each, name)}
    is_read = sum(1 for _ in _mentions(first, name)) > 1
    return first if _assigns(first, name) and not is_read and inside.issuperset(uses) else None
