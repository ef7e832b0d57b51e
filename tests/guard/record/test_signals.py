"""What goes into the recorder comes out of the reader: exactly while there is room, as peaks after that."""

import math

import numpy as np
import pytest

from fp8guard.record import Recorder, RunReader
from fp8guard.record.store import Limits
from tests.support.runs import SyntheticRun, build_run, tensor_names

SMALL = Limits(exact_steps=200, tier_bytes=8000, tier_rows=16, merged_rows=32, margin=4, segment_bytes=2000)
TENSORS = tensor_names(["a", "b"])


def recorder(path, tensors=TENSORS, **options):
    return Recorder(path, info={}, tensors=tensors, warn=pytest.fail, **options)


def write(path, steps, value, tensors=TENSORS, incidents=(), **options):
    """Record `value(step)` as the loss and as two signals of every tensor."""
    one = recorder(path, tensors, **options)
    for step in steps:
        plane = np.full(len(tensors), value(step), np.float32)
        one.record(
            step, {"loss": value(step)}, {"amax": plane, "range_bits": plane}, incident=step in incidents
        )
        if step % 97 == 0:
            one.flush()
    one.close("finished")
    return RunReader(path) if options.get("lead", True) else None


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_missing_and_nonfinite_values_stay_apart(tmp_path):
    one, amax = recorder(tmp_path), np.arange(6, dtype=np.float32)
    one.record(0, {"loss": 0.1, "cause": "data"}, {"amax": amax}, incident=False)
    amax[:] = [np.inf, np.nan, 0, 0, 0, 0]  # the caller reuses its array
    one.record(1, {"loss": math.nan, "val_loss": 2}, {"amax": amax, "kurtosis": amax}, incident=False)
    one.record(2, {"val_loss": -math.inf}, {}, incident=False)
    one.close("finished")
    reader = RunReader(tmp_path)
    first, second, third = reader.steps()
    assert first.run == {"step": 0, "loss": 0.1}
    assert first.tensors["amax"].tolist() == [0, 1, 2, 3, 4, 5]
    assert list(first.tensors) == ["amax"]
    assert math.isnan(second.run["loss"])
    np.testing.assert_array_equal(second.tensors["kurtosis"], amax)
    assert (third.run, third.tensors) == ({"step": 2, "val_loss": -math.inf}, {})
    assert reader.run_series("loss").nonfinite.tolist() == [False, True]
    assert reader.run_series("val_loss").steps.tolist() == [1, 2]
    assert len(reader.run_series("never")) == 0
    assert reader.signal_names() == ["loss", "val_loss"]
    assert reader.tensor_signal_names() == ["amax", "kurtosis"]


def test_an_empty_run_reads_as_empty(tmp_path):
    recorder(tmp_path, []).close("finished")
    reader = RunReader(tmp_path)
    assert (list(reader.steps()), reader.step_range(), reader.precision()) == ([], range(0), [])
    assert reader.tensor_series("amax").by_layer()[1].shape == (0, 0)
    assert len(reader.run_series("loss", points=10)) == 0
    assert reader.health().step is None


def test_space_is_bounded_and_every_step_keeps_its_peak(tmp_path):
    noise = np.random.default_rng(0).random(12000).astype(np.float32)
    write(tmp_path, range(3000), noise.item, incidents=range(0, 12000, 50), limits=SMALL)
    early = size_of(tmp_path)
    reader = write(tmp_path, range(3000, 12000), noise.item, incidents=range(0, 12000, 50), limits=SMALL)
    assert size_of(tmp_path) < 1.2 * early

    loss = reader.run_series("loss")
    assert loss.steps.tolist() == [0, *(loss.last_steps[:-1] + 1)]
    assert loss.values[-200:].tolist() == noise[-200:].tolist()
    assert len(loss) < 300
    for first, last, low, high, mean in zip(
        loss.steps, loss.last_steps, loss.low, loss.high, loss.values, strict=True
    ):
        stretch = noise[first : last + 1]
        assert (low, high, mean) == (stretch.min(), stretch.max(), pytest.approx(stretch.mean()))
    assert (reader.tensor_series("amax", bins=12000).values[:, 0] >= noise).all()
    assert (reader.tensor_series("range_bits", bins=12000).values[:, 0] <= noise).all()
    assert reader.health().totals["steps"] == 12000


def test_a_spike_shows_at_any_resolution(tmp_path):
    reader = write(tmp_path, range(1000), lambda step: {333: 50.0, 700: math.nan}.get(step, 1.0))
    loss = reader.run_series("loss", points=7)
    assert len(loss) == 7
    assert loss.high.tolist() == [1, 1, 50, 1, 1, 1, 1]
    assert loss.nonfinite.nonzero()[0].tolist() == [4]
    assert reader.tensor_series("amax", bins=10).values[:, 0].tolist() == [1, 1, 1, 50, *[1] * 6]
    assert reader.run_series("loss", start=332, stop=335).values.tolist() == [1, 50, 1]


def test_steps_around_an_incident_keep_full_detail(tmp_path):
    reader = write(tmp_path, range(2000), float, incidents=[300], limits=SMALL)
    zoomed = reader.tensor_series("amax", start=296, stop=305)
    assert zoomed.values[:, 0].tolist() == list(range(296, 305))
    assert reader.tensor_series("amax", start=200, stop=201).values[0, 0] > 200


def test_an_endless_incident_does_not_push_out_an_earlier_one(tmp_path):
    reader = write(tmp_path, range(3000), float, incidents={100, *range(500, 3000)}, limits=SMALL)
    assert reader.tensor_series("amax", start=99, stop=102).values[:, 0].tolist() == [99, 100, 101]


def test_evidence_outlives_a_restart(tmp_path):
    one = recorder(tmp_path, limits=SMALL)
    for step in range(50):
        one.record(step, {}, {"amax": np.full(6, step)}, incident=False)
    one.save_evidence(49)
    assert RunReader(tmp_path).step_range() == range(50)
    one.close("stopped")
    reader = write(tmp_path, range(50, 2000), float, limits=SMALL)
    assert reader.tensor_series("amax", start=46, stop=49).values[:, 0].tolist() == [46, 47, 48]


@pytest.mark.parametrize("limits", [None, SMALL])
def test_a_restart_takes_back_the_steps_it_repeats(tmp_path, limits):
    write(tmp_path, range(1000), lambda step: 9.0 if step > 800 else 1.0, limits=limits)
    reader = write(tmp_path, range(600, 700), lambda _: 2.0, limits=limits)
    assert reader.step_range() == range(700)
    loss = reader.run_series("loss")
    assert (np.diff(loss.steps) > 0).all()
    assert loss.values[-100:].tolist() == [2] * 100
    assert np.nanmax(reader.tensor_series("amax").values) == 2
    assert [one.step for one in reader.steps(start=600)] == list(range(600, 700))


def test_a_crash_loop_stays_bounded(tmp_path):
    for _ in range(100):
        reader = write(tmp_path, range(10, 25), float, limits=SMALL)
    assert size_of(tmp_path) < 40_000
    assert reader.run_series("loss").values.tolist() == list(range(10, 25))


def test_a_restart_may_have_other_tensors(tmp_path):
    write(tmp_path, range(500), lambda _: 1.0, limits=SMALL)
    reader = write(tmp_path, range(500, 1500), lambda _: 2.0, tensor_names(["b", "c"]), limits=SMALL)
    layers, values = reader.tensor_series("amax", bins=5).by_layer()
    columns = dict(zip(layers, values.T.tolist(), strict=True))
    assert (columns["a"][0], columns["b"][0], columns["b"][-1], columns["c"][-1]) == (1, 1, 2, 2)
    assert math.isnan(columns["a"][-1])
    assert math.isnan(columns["c"][0])


def test_the_shards_of_all_ranks_read_as_one_model(tmp_path):
    with (
        SyntheticRun(tmp_path, layers=["a"]) as lead,
        SyntheticRun(tmp_path, layers=["b"], rank=3, lead=False) as other,
    ):
        lead.advance(21)
        other.advance(20, loss=77.0)
        other.fault("overflow")
    reader = RunReader(tmp_path)
    assert reader.layers() == ["a", "b"]
    assert list(reader.steps())[20].tensors["overflow_ratio"][3] == 3.1e5
    assert reader.health().worst_layers[0].layer == "b"
    assert reader.run_series("loss").high.max() < 77
    assert reader.incidents() == []

    with SyntheticRun(tmp_path, layers=["a", "b"], first_step=10) as alone:
        alone.advance(30)
    assert np.nanmax(reader.tensor_series("overflow_ratio").values) <= 1


def test_wide_rows_read_like_narrow_ones(tmp_path):
    limits = Limits(tier_bytes=1, tier_rows=8, margin=2, segment_bytes=1)
    reader = RunReader(
        build_run(tmp_path, steps=100, layers=300, faults={30: ("overflow", 7)}, limits=limits)
    )
    layers, values = reader.tensor_series("overflow_ratio", start=28, stop=33).by_layer(["input"])
    assert len(layers) == 300
    assert np.argwhere(values > 1).tolist() == [[2, 7]]


def test_a_reader_follows_a_live_run_through_merges(tmp_path):
    with SyntheticRun(tmp_path, layers=1, limits=SMALL) as run:
        reader = RunReader(tmp_path)
        for _ in range(20):
            for _ in range(60):
                run.record()
            run.recorder._writer.hurry()  # the writer now races the reader
            loss = reader.run_series("loss")
            assert (loss.steps[1:] == loss.last_steps[:-1] + 1).all()
            run.recorder.flush()
            assert reader.step_range() == range(run.step)
            assert not np.isnan(reader.tensor_series("amax").values).any()


def test_precision_timeline(tmp_path):
    with SyntheticRun(tmp_path, layers=["a", "b"]) as run:
        for bf16 in ([], ["a"], ["a", "b"], ["b"]):
            run.recorder.update(bf16_layers=bf16)
            run.advance(10)
    reader = RunReader(tmp_path)
    assert [(s.layer, s.start, s.stop) for s in reader.precision()] == [("a", 10, 30), ("b", 20, None)]
    with SyntheticRun(tmp_path, layers=["a", "b"], first_step=15) as run:
        run.advance(10)
    assert [(s.layer, s.start, s.stop) for s in reader.precision()] == [("a", 10, 15)]


def test_endless_signal_names_cost_one_warning(tmp_path):
    with SyntheticRun(tmp_path) as run:
        for step in range(300):
            run.record({f"mine_{step}": 1.0})
    reader = RunReader(tmp_path)
    assert len(run.warnings) == 1
    assert len(reader.signal_names()) == 128
    assert len(reader.run_series("loss")) == 300
