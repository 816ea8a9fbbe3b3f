"""A pytest plugin that orders the tests for `--dist loadgroup`, to keep every core busy."""

from collections import Counter

import pytest


def _shares_a_fixture(item):
    """Whether the test has a fixture that is set up once for its file, such as a browser."""
    fixtures = (each[-1] for each in item._fixtureinfo.name2fixturedefs.values())
    return any(each.scope == "module" for each in fixtures)


@pytest.hookimpl(tryfirst=True)  # xdist's own hook reads the groups
def pytest_collection_modifyitems(config, items):
    """Spread each file's tests evenly over the run, and leave the unit tests for the end.

    Some files mostly sleep and others compute, so a mixture loads the cores evenly. The unit tests
    are short, and fill the time in which the last long test finishes.
    """
    if not hasattr(config, "workerinput"):
        return
    totals, seen, places = Counter(item.path for item in items), Counter(), {}
    for item in items:
        if _shares_a_fixture(item):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        is_unit = item.path.is_relative_to(config.rootpath / "tests" / "unit")
        places[item] = is_unit, (seen[item.path] + 0.5) / totals[item.path]
        seen[item.path] += 1
    items.sort(key=places.get)
