"""The IPython extension, which runs `watch` and `ps` on a kernel that is already running.
It may import the Python API, and only `%load_ext memwhy` imports it."""

from memwhy.notebook.magics import load_ipython_extension

__all__ = ["load_ipython_extension"]
