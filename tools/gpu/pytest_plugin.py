"""A pytest plugin that skips the tests whose only failure is a missing optional package."""

import pytest

from tools.gpu.check import find_missing_packages


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    for name in find_missing_packages() if report.failed else []:
        if f"No module named '{name}'" in str(report.longrepr):
            # A shared location makes pytest print one summary line per package.
            report.outcome, report.longrepr = "skipped", ("tests", 0, f"needs {name}")
    return report


pytest_runtest_makereport = pytest_make_collect_report
