"""The IPython extension, which runs `watch` and `ps` on a kernel that is already running.

Only `%load_ext memwhy` imports this package, which may import the Python API.
"""

from memwhy.notebook.magics import load_ipython_extension

__all__ = ["load_ipython_extension"]
