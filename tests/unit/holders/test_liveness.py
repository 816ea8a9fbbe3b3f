"""Tests when a `del` is safe to advise. In each source, `work()` marks the job's current line."""

import dis
import sys
import textwrap

import pytest

from memwhy.holders.objects.python.stacks import line_at
from memwhy.probes.code import liveness


def deletion_in(source, function="<module>"):
    source = textwrap.dedent(source).lstrip("\n")
    line = next(at for at, text in enumerate(source.splitlines(), 1) if "work()" in text)
    tree = liveness.parse(source)
    scope = tree and liveness.scope_at(tree, function, line)
    return scope and liveness.deletion(scope, "data", line)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("data = load()\nuse(data)\nwork()", (2, 2, False)),
        ("data = load()\nuse(\n  data,\n)\nwork()", (3, 4, False)),
        ("data = load()\nfor x in data:\n  use(x)\nwork()", (2, 3, True)),
        ("with open() as f:\n  data = f.read()\nuse(data)\nwork()", (3, 3, False)),
        ("if a:\n  data = 1\nelse:\n  data = 2\nuse(data)\nwork()", (5, 5, False)),
        ("for x in y:\n  data = load()\n  use(data)\n  work()", (3, 3, False)),
        ("for x in y:\n  data = work()\n  use(data)", (3, 3, False)),
        ("def f(data):\n  return data\ndata = load()\nf(data)\nwork()", (4, 4, False)),
        ("data = load()\nuse(data)\nwork()\nother(data=1)\nprint('eval data')", (2, 2, False)),
    ],
)
def test_a_variable_that_is_not_read_again_can_be_deleted(source, expected):
    assert deletion_in(source)[:3] == expected


@pytest.mark.parametrize(
    "source",
    [
        "data = load()\nwork()\nuse(data)",
        "data = load()\nwork()\nprint(f'{data}')",
        "data = load()\nwork()\ndata += 1",
        "data = load()\nwork()\ndel data",
        "data = load()\nfor x in y:\n  use(data)\n  work()",
        "for x in y:\n  data = work()\nuse(data)",
        "for x in y:\n  use(data)\n  data = work()",
        "data = load()\nwhile use(data):\n  work()",
        "data = None\nfor x in y:\n  data = grow(data)\n  work()",
        "data = load()\ntry:\n  work()\nexcept OSError:\n  use(data)",
        "data = load()\ntry:\n  work()\nfinally:\n  use(data)",
        "def f():\n  return data\ndata = load()\nwork()",
        "def f():\n  global data\n  data = 1\ndata = load()\nwork()",
        "data = load()\nf = lambda: data\nwork()",
        "data = load()\nrows = (data[x] for x in y)\nwork()",
        "data = load()\nclass A:\n  def f(self):\n    return data\nwork()",
        "if a:\n  data = load()\nwork()",
        "try:\n  data = load()\nexcept OSError:\n  pass\nwork()",
        "data = load()\nwork()\nprint(eval('data'))",
        "data = load()\nwork()\nprint('{data}'.format(**locals()))",
        "data = load()\nwork()\nframe.query('a in @data')",
        "data = load()\nwork()\nframe.query(text)",
        "import duckdb\ndata = load()\nwork()\nduckdb.execute('select * from data')",
        "data = load()\naddress = data.ctypes.data\nwork()",
        "data = load(); work()",
        "data = load(\nwork()",
    ],
)
def test_no_deletion_is_advised_if_the_variable_may_be_read_again(source):
    assert deletion_in(source) is None


def test_a_parameter_can_be_deleted_unless_a_closure_captures_it():
    assert deletion_in("def f(data):\n  use(data)\n  work()", "f")[:3] == (2, 2, False)
    closure = "def f(data):\n  def g():\n    return data\n  work()\n  g()"
    assert deletion_in(closure, "f") is None


@pytest.mark.parametrize("function", [textwrap.TextWrapper._wrap_chunks, liveness.deletion])
def test_the_line_table_is_read_as_python_reads_it(function):
    code = function.__code__
    for offset, line in dis.findlinestarts(code):
        if line is not None:
            assert (
                line_at(code.co_linetable, sys.version_info[1], code.co_firstlineno, offset) == line
            )
