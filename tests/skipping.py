"""A pytest plugin that makes a skip a failure, so that none goes unnoticed.

A case that cannot run everywhere is marked, and deselected. Only these may skip: cases on real
data, where there is none, and `gpu` cases, which may need more of a card than there is.
"""

import pytest


def _fail(report):
    report.outcome = "failed"
    report.longrepr = f"Only cases on real data or a GPU may be skipped: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("gpu"):
        if "FRAMEFEED_REAL_DATA" not in str(report.longrepr):
            _fail(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped:
        # A module that needs a peer to be imported has no cases yet to carry the mark. A run
        # with the extras still fails here.
        if "not extras" in collector.config.option.markexpr:
            report.outcome, report.longrepr = "passed", None
        else:
            _fail(report)
    return report
