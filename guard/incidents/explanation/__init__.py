"""Incidents in plain words, for `fp8guard explain`, the page and annotations."""

from fp8guard.incidents.explanation.story import Explanation, explain, explain_run

__all__ = ["Explanation", "explain", "explain_run"]
