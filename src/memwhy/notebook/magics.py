"""IPython magics: `%%memwhy` watches a cell, and `%memwhy` shows what holds memory now.

Both run the `memwhy` command in a child process, which reads the notebook's kernel from outside.
"""

import ast
import ctypes
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memwhy.errors import MemwhyError

PR_SET_PTRACER = 0x59616D61
_LIBC = ctypes.CDLL(None)


@contextmanager
def _memwhy_on_kernel(*words: str) -> Iterator["subprocess.Popen[str]"]:
    """Run `memwhy WORDS PID` on this process, and allow it to read this process's memory.

    Without PR_SET_PTRACER, Yama allows that only to a process's ancestors.
    """
    # The child inherits a blocked SIGTERM, so a short cell cannot end it before it is ready.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        helper = subprocess.Popen(
            [sys.executable, "-P", "-m", "memwhy", *words, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,  # an interrupt is for the cell
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    _LIBC.prctl(PR_SET_PTRACER, ctypes.c_ulong(helper.pid), 0, 0, 0)
    try:
        with helper:
            yield helper
    finally:
        _LIBC.prctl(PR_SET_PTRACER, ctypes.c_ulong(0), 0, 0, 0)


def _run_cell(shell: Any, cell: str) -> object:
    """Run a cell, and return the value of its last expression.

    Unlike the shell's own `run_cell`, this lets an error fail the cell that holds the magic.
    """
    code = shell.transform_cell(cell)
    name = shell.compile.cache(code, shell.execution_count, raw_code=cell)
    tree = shell.transform_ast(shell.compile.ast_parse(code, name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    namespaces = shell.user_global_ns, shell.user_ns
    exec(shell.compile(tree, name, "exec"), *namespaces)
    return last and eval(shell.compile(ast.Expression(last.value), name, "eval"), *namespaces)


def _show(shell: Any, folder: str) -> None:
    """Display the report of the recording in `folder`."""
    from memwhy._results import Report

    try:
        shell.display_pub.publish(Report._read(folder)._repr_mimebundle_())
    except MemwhyError as error:
        print(f"memwhy: {error}", file=sys.stderr)


def _watch_cell(shell: Any, options: list[str], cell: str) -> object:
    """Run a cell under `memwhy watch`, and show the report even if the cell fails."""
    from IPython.core.error import UsageError

    from memwhy.cli.arguments import Parser

    parser = Parser(prog="%%memwhy", add_help=False)
    parser.add_argument("-o", "--output")
    with tempfile.TemporaryDirectory(prefix="memwhy-cell-") as scratch:
        given, others = parser.parse_known_args(options)
        folder = given.output or scratch
        with _memwhy_on_kernel("watch", "-o", folder, *others) as watch:
            assert watch.stderr
            if "watching" not in (first_line := watch.stderr.readline()):
                raise UsageError(first_line.strip())
            try:
                return _run_cell(shell, cell)
            finally:
                watch.terminate()
                watch.communicate()
                _show(shell, folder)


def load_ipython_extension(shell: Any) -> None:
    def memwhy(line: str, cell: str | None = None) -> object:
        """Why this kernel's memory grows.

        `%%memwhy` watches the kernel while the cell runs, and shows the report. It takes the
        options of `memwhy watch`, such as `-o DIR` to keep the recording, and `--limit SIZE`.

        `%memwhy` shows what holds the kernel's memory now, as `memwhy ps --holders` does.
        """
        if cell is not None:
            return _watch_cell(shell, shlex.split(line), cell)
        with _memwhy_on_kernel("ps", "--holders", *shlex.split(line)) as ps:
            print(*ps.communicate(), sep="", end="")
        return None

    shell.register_magic_function(memwhy, "line_cell")
