"""Every later release must open `format-1/`, a synthetic run of the first release. Never rewrite it."""

import shutil
from pathlib import Path

import numpy as np

from fp8guard.record import RunReader
from fp8guard.record.precision import PrecisionSpan
from tests.support.runs import build_run

FIXTURE = Path(__file__).with_name("format-1")


def test_format_1_is_read():
    reader = RunReader(FIXTURE)
    health = reader.health()
    assert (health.status, health.step, health.steps_lost, health.problems) == ("finished", 89, 12, ())
    assert [one.rule for one in reader.incidents()] == ["overflow", "underflow", "loss-spike"]
    assert reader.precision() == [PrecisionSpan("blocks.0.attention.proj", 36, None)]
    assert reader.step_range() == range(90)
    assert reader.run_series("loss", start=60, stop=61).values.tolist() == [9.5]
    assert np.argwhere(reader.tensor_series("overflow_ratio", start=8, stop=13).values > 1).tolist() == [
        [2, 0]
    ]
    assert [one.step for one in reader.steps() if one.tensors] == [*range(58, 63), *range(72, 90)]


def test_format_1_is_appended_to(tmp_path):
    reader = RunReader(
        build_run(shutil.copytree(FIXTURE, tmp_path / "run"), first_step=90, steps=10, layers=2)
    )
    assert (reader.step_range(), reader.health().totals["steps"], reader.problems()) == (range(100), 100, [])
