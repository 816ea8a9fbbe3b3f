"""A pytest plugin for CI, where a skipped test fails unless its reason is listed here."""

import re

import pytest

ALLOWED = {
    r"Python 3\.\d+ is not installed": "No package that CI installs brings other Pythons",
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_unless_allowed((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_unless_allowed((yield))


def _failed_unless_allowed(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(re.fullmatch(pattern, reason) for pattern in ALLOWED):
            report.outcome = "failed"
            report.longrepr = f"It was skipped, which CI does not allow: {reason}"
    return report
