"""A real process whose application is still being imported is neither walked nor called a leak."""

import sys

import pytest

from memwhy.holder import WALKED

APPLICATION = """
import time
CATALOG = []
while True:
    CATALOG.append(b"x" * 200_000)
    time.sleep(0.05)
"""


@pytest.mark.parametrize("flags", [[], ["--no-trace"]])
def test_an_application_that_a_server_is_importing_is_starting_up(record, tmp_path, flags):
    server = tmp_path / "lib" / "site-packages" / "server.py"
    server.parent.mkdir(parents=True)
    server.write_text("import importlib, sys; sys.path[0] = '.'; importlib.import_module('shop')")
    (tmp_path / "shop.py").write_text(APPLICATION)
    run = record(sys.executable, server, flags=["--for", "12s", *flags])
    assert run.report["verdict"] == "inconclusive"
    assert WALKED not in {note.topic for note in run.root.notes}
