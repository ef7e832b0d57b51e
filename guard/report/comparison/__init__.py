"""Compare two runs: is there a consistent gap in quality, and what was gained in speed?"""

from fp8guard.report.comparison.curves import Curves, read_curves
from fp8guard.report.comparison.gaps import Comparison, compare
from fp8guard.report.comparison.page import plot_page
from fp8guard.report.comparison.presentation import summary_lines, verdict_sentence

__all__ = ["Comparison", "Curves", "compare", "plot_page", "read_curves", "summary_lines", "verdict_sentence"]
