"""Stands in for launcher/main.py, so that `memwhy run` prints no report when its job ends."""

import site
import sys

sys.modules.update(sitecustomize=None, usercustomize=None)
site.main()
del sys.argv[0]

from functools import partial  # noqa: E402

import memwhy.cli  # noqa: E402
from memwhy.record.launch import supervisor  # noqa: E402

supervisor.run = partial(supervisor.run, reports=False)
memwhy.cli.main()
