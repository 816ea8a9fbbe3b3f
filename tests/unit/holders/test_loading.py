"""Tells from a stack whether a process is importing code, or doing its work inside an import."""

import pytest

from memwhy.holders.objects.python.stacks import is_loading

IMPORT, RUNPY = "<frozen importlib._bootstrap>", "<frozen runpy>"
IMPORT_MODULE = "/usr/lib/python3.11/importlib/__init__.py"
SERVER = "/venv/lib/python3.11/site-packages/gunicorn/util.py"
LIBRARY = "/venv/lib/python3.11/site-packages/torch/__init__.py"


@pytest.mark.parametrize(
    ("outermost_first", "expected"),
    [
        (["/venv/bin/gunicorn", SERVER, IMPORT_MODULE, IMPORT, "/app/shop.py"], True),
        (["/app/train.py", IMPORT, LIBRARY], True),
        (["/app/main.py", IMPORT, "/app/train.py", LIBRARY], False),
        (["<string>", IMPORT, "/app/train.py"], False),
        ([RUNPY, IMPORT, "/app/job/__init__.py"], False),
        (["/venv/bin/gunicorn", SERVER, "/app/shop.py"], False),
        ([], False),
    ],
)
def test_only_the_import_of_a_library_or_by_one_is_loading(outermost_first, expected):
    assert is_loading(outermost_first[::-1]) is expected
