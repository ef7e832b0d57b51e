"""The HTML pages: a run's report, the list of runs and the comparison of two."""

from fp8guard.report.run import write_report

__all__ = ["write_report"]
