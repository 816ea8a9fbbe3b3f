"""`@pytest.mark.memwhy`: runs a test again and again under the tracer, and fails it if it leaks.

The user's pytest, in `outer`, starts a second pytest under `memwhy run`. That one, in `inner`,
repeats the test in steps, and waits after each while `outer` reads its memory.

Every pytest run imports this file, so it imports nothing more until a test is marked.
"""

import os
from functools import partial

import pytest

MARKER = "memwhy"
# The variable that tells the inner pytest, in JSON, which test to repeat.
PLAN_VARIABLE = "MEMWHY_PYTEST_PLAN"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    """In the inner pytest, register the repeater. This hook runs early enough for that."""
    if plan := os.environ.pop(PLAN_VARIABLE, None):
        from memwhy.pytest_plugin.inner import Repeater

        pluginmanager.register(Repeater(plan), PLAN_VARIABLE)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(repeat=None, max_peak=None): repeat the test under memwhy's tracer, and fail "
        "if it leaks, or takes more than max_peak, such as '200M'",
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """In the user's pytest, replace each marked test by its traced run."""
    if config.pluginmanager.has_plugin(PLAN_VARIABLE):
        return
    for item in items:
        if marker := item.get_closest_marker(MARKER):
            from memwhy.pytest_plugin.outer import run_traced

            # The test's fixtures are set up in the traced process, and not here as well.
            vars(item).update(runtest=partial(run_traced, item, marker), setup=lambda: None)
