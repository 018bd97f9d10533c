"""A pytest plugin that makes a skip a failure, so that none goes unnoticed.

A case that cannot run everywhere is marked, and deselected. Only these may skip: cases on real
data, where there is none; `gpu` cases, which may need more of a card than there is; and Ray's,
where it cannot be kept from the network.
"""

import pytest

NO_NAMESPACE = "no network namespace with nothing but loopback can be made here"


def _fail(report):
    report.outcome = "failed"
    report.longrepr = f"Only cases on real data, a GPU or Ray may be skipped: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("gpu"):
        if not any(
            cause in str(report.longrepr) for cause in ("FRAMEFEED_REAL_DATA", NO_NAMESPACE)
        ):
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
