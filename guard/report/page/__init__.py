"""HTML pages that carry their own data and plotting library, and so need no network."""

from fp8guard.report.page.document import Banner, Line, Plot, Tile, plots_page, run_page, text_page
from fp8guard.report.page.points import plain, thinned

__all__ = ["Banner", "Line", "Plot", "Tile", "plain", "plots_page", "run_page", "text_page", "thinned"]
