#!python
"""Entry script that starts memwhy without the customisations that are meant for the job.

On Linux the `memwhy` command (memwhy.c) runs this script under `python -EPS`, so that PYTHONPATH
and the job's sitecustomize do not affect memwhy. Elsewhere this script is the command itself.
"""

import os
import site
import sys

if sys.flags.no_site:
    # Set up site-packages after all. A None in sys.modules blocks the import of that name.
    sys.modules.update(sitecustomize=None, usercustomize=None)
    site.main()
if "memwhy_launcher" in sys._xoptions:
    del sys.argv[0]  # this script's path; the launcher passes the command's own name next

try:
    import memwhy.cli
except ModuleNotFoundError:
    # With `pip install --target` or environment modules, memwhy itself is only on PYTHONPATH.
    sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    import memwhy.cli

memwhy.cli.main()
