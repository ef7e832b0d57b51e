"""Run pytest, and print each result with its reason at once: a later test may hang.

Exit code: 0 if tests passed and none failed, 5 if none ran, and otherwise 1.
"""

import collections
import os
import re
import sys
import textwrap

import pytest

NOTHING_RAN = 5
_OPTIONS = ("-qq", "--no-summary", "--tb=short", "-Wignore", "-pno:cacheprovider", "-pno:faulthandler")


class Results:
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._console = os.fdopen(os.dup(1), "w", buffering=1)
        self._rank = int(os.environ.get("RANK", 0))

    def _say(self, verdict: str, name: str, details: str = "") -> None:
        self.counts[verdict] += 1
        if self._rank and verdict != "FAILED":
            return
        where = f", on rank {self._rank}" if self._rank else ""
        print(f"{verdict:<8}{name.rpartition('::')[2]}{where}", file=self._console)
        if details:
            print(textwrap.indent(details, 8 * " "), file=self._console)

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str]:
        return report.outcome, "", ""  # no row of dots

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if missing := re.search(r"No module named '(?!fp8guard|tests)([^']+)'", report.longreprtext):
            self._say("skipped", report.nodeid, f"needs {missing[1]}")
        elif report.failed:
            self._say("FAILED", report.nodeid, report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._say("FAILED", report.nodeid, report.longreprtext)
        elif isinstance(report.longrepr, tuple):
            self._say("skipped", report.nodeid, report.longrepr[2].removeprefix("Skipped: "))
        elif report.when == "call":
            figures = "\n".join(f"{name}: {value}" for name, value in report.user_properties)
            self._say("passed", report.nodeid, figures)


def main() -> int:
    results = Results()
    code = pytest.main([*_OPTIONS, "--continue-on-collection-errors", *sys.argv[1:]], plugins=[results])
    if results.counts["FAILED"] or code not in (0, 1, NOTHING_RAN):
        return 1
    return 0 if results.counts["passed"] else NOTHING_RAN


if __name__ == "__main__":
    sys.exit(main())
