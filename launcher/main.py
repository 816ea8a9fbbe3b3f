#!python
"""Starts memwhy without the customisations that are meant for the job. See memwhy.c."""

import os
import site
import sys

if sys.flags.no_site:
    sys.modules.update(sitecustomize=None, usercustomize=None)
    site.main()
if "memwhy_launcher" in sys._xoptions:
    del sys.argv[0]

try:
    import memwhy.cli
except ModuleNotFoundError:
    # `pip install --target` and environment modules leave memwhy itself to be found this way.
    sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    import memwhy.cli

memwhy.cli.main()
