"""HTML pages that carry their own data and plotting library, and so need no network."""

from fp8guard.dashboards.page.document import Line, Plot, plots_page, run_page
from fp8guard.dashboards.page.points import plain, thinned

__all__ = ["Line", "Plot", "plain", "plots_page", "run_page", "thinned"]
