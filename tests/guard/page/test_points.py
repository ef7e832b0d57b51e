import math

import numpy as np
import pytest

from fp8guard.report.page import plain, thinned


def test_plain_is_strict_json():
    assert plain([1 / 3, math.nan, math.inf, -math.inf], digits=3) == [0.333, None, "inf", "-inf"]


@pytest.mark.parametrize("length", [3001, 123_457, 1_000_000])
def test_thinning_keeps_ends_peaks_dips_and_gaps(length):
    values = np.ones(length)
    values[[1234, 1235, 2001, length - 2]] = 9, math.inf, -4, 7
    line = thinned(np.arange(length), values)
    points = dict(zip(line["x"], line["y"], strict=True))
    assert len(points) <= 3002 and line["x"] == sorted(points)
    assert {0: 1, 1234: 9, 1235: None, 2001: -4, length - 2: 7, length - 1: 1}.items() <= points.items()


def test_short_lines_are_kept_whole():
    assert thinned([], []) == {"x": [], "y": []}
    assert thinned([10**12, 10**12 + 1], [1, math.nan]) == {"x": [10**12, 10**12 + 1], "y": [1, None]}


def test_unequal_lengths_are_refused():
    with pytest.raises(ValueError, match="as many x as y"):
        thinned([1, 2], [1])
