"""Unit tests for rules: compact input series in, expected against actual firings out."""

from fp8guard.rules.testing.cases import Case, Firing, load_cases
from fp8guard.rules.testing.outcome import CaseResult, run_case

__all__ = ["Case", "CaseResult", "Firing", "load_cases", "run_case"]
