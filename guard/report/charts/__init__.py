"""A stretch of a run, thinned to what a screen can show without losing a one-step peak."""

from fp8guard.report.charts.heatmaps import ROWS
from fp8guard.report.charts.views import BINS, Charts, Detail, is_sampled

__all__ = ["BINS", "ROWS", "Charts", "Detail", "is_sampled"]
