"""What sampling costs does not grow with the job, and it still finds what it found."""

import types

import numpy as np
import pytest
import torch
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.hooks import rotation, samples
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import KINDS
from fp8guard.hooks.stopwatch import SAMPLING
from fp8guard.record import Recorder
from fp8guard.training.flags import Votes
from fp8guard.training.measure import sampling_interval as pace
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.schedule import Schedule
from fp8guard.training.recorded_pace import RecordedPace
from fp8guard.training.state import snapshots
from tests.support.processes import run_ranks
from tests.support.readings import Seen
from tests.support.recipes import Stack, layer_of, plant_outlier, te_recipe, toy_of
from tests.support.toys import Toy, autocast, interventions


@pytest.fixture
def watching():
    watches = []
    yield lambda model: watches.append(Fp8Layers(model, pytest.fail)) or watches[-1]
    for watch in watches:
        watch.close()


@pytest.fixture
def on_host(monkeypatch):
    """One entry for each sample whose statistics the host works out."""
    calls = []
    for name in ("statistics", "dynamic_statistics"):
        real = getattr(samples, name)
        monkeypatch.setattr(samples, name, lambda *args, real=real: calls.append(1) or real(*args))
    return calls


@pytest.fixture
def recorded(monkeypatch):
    """For each step, which tensors had each signal."""
    steps, real = [], Recorder.record

    def record(self, step, run, tensors, **rest):
        steps.append({name: set(np.flatnonzero(~np.isnan(x)).tolist()) for name, x in tensors.items()})
        real(self, step, run, tensors, **rest)

    monkeypatch.setattr(Recorder, "record", record)
    return steps


@pytest.mark.parametrize("name", ["delayed", "current", "block", "tensorwise", "rowwise"])
@pytest.mark.parametrize("worst", [0, 17, 39])
def test_of_many_uneven_micro_batches_the_host_gets_only_the_worst(watching, on_host, name, worst):
    torch.manual_seed(0)
    layer, context = layer_of(name, 128)
    watch = watching(layer)
    for micro in range(40):
        x = torch.randn(128 * (1 + micro % 3), 128)
        x[:, 0] = 1e7 if micro == worst else float("nan") if micro == 20 else 0
        with context():
            y = layer(x)
        y.sum().backward()
    seen = Seen(watch)
    assert len(on_host) == len(KINDS)
    assert seen("amax", "input") == 1e7 or (name == "delayed" and np.isnan(seen("amax", "input")))
    assert seen("kurtosis", "input") > 50


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_experts_take_turns_and_a_suspect_does_not_wait(watching, on_host, name):
    model, recipe, counts, covered = te.GroupedLinear(32, 32, 32), te_recipe(name), [], set()
    watch = watching(model)

    def step():
        with autocast(recipe):
            y = model(torch.randn(32 * 16, 32), [16] * 32)
        y.sum().backward()
        on_host.clear()
        found = np.flatnonzero(Seen(watch).signals["kurtosis"] > 0)
        counts.append(len(on_host))
        return {watch.tensors[index][2] for index in found}

    for _ in range(4):
        covered |= step()
        watch.plan()
    assert covered == set(map(str, range(32)))
    assert counts == [rotation.IN_TURN * rotation.EXPERTS_IN_TURN * len(KINDS)] * 4
    watch.plan([watch.tensors.index(("model", "input", "21"))], turn=False)
    assert step() == {"20", "21", "22", "23"}


def test_the_sweep_after_trouble_is_bounded_and_still_reaches_every_layer(attach, on_host, recorded):
    toy = Toy(recipe=te_recipe("current"), model=lambda: Stack(te.Linear, 70), lr=1e-5)
    guard = attach(toy, snapshot_every=0)
    assert guard.step(toy.backward() * float("nan")).actions == ("skip",)
    counts = []
    for _ in range(4):
        on_host.clear()
        toy.guarded(guard, 1)
        counts.append(len(on_host))
    in_turn = rotation.IN_TURN * len(KINDS)
    assert max(counts) <= rotation.SWEEP + in_turn and counts[-1] == in_turn
    assert set().union(*(step["kurtosis"] for step in recorded[1:4])) == set(range(140 * len(KINDS)))


@pytest.mark.parametrize("in_turn", [rotation.IN_TURN_WITH_AMAX, rotation.IN_TURN])
def test_64_replicas_cover_560_layers_in_nine_steps(in_turn):
    tensors = [(f"layers.{layer}", kind, "") for layer in range(560) for kind in KINDS]
    matrices = [Matrix(layer, f"layers.{layer}", "", None, "weight") for layer in range(560)]
    sampled, checked = set(), set()
    for rank in range(64):
        turns, schedule = rotation.Rotation(tensors), Schedule(matrices)
        turns.start, turns.in_turn = rank / 64, in_turn
        for step in range(9):
            sampled |= turns.next()
            checked.update(schedule.choose(step, [], step, rank / 64))
    assert (len(sampled), len(checked)) == (len(tensors), len(matrices))


def test_replicas_look_at_different_layers_and_all_act_on_what_one_finds(tmp_path):
    def train(rank):
        toy = Toy(recipe=te_recipe("current"), model=lambda: Stack(te.Linear, 8), lr=1e-5)
        plant_outlier(toy.model.blocks[4].up, 1e6)
        with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path) as guard:
            return [decision.actions for decision in toy.guarded(guard, 3)], guard.bf16_layers

    # Alone, the first rank would reach that layer on the fifth step.
    for actions, layers in run_ranks(2, train):
        assert actions == [(), (), ("bf16",)] and list(layers) == ["blocks.4.up"]


def turns_of(monkeypatch, steps, step_seconds, sampling_seconds, every=None):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)
    paced, turns = pace.SamplingInterval(every, RecordedPace(None, None)), []
    for step in range(1, steps):
        clock.now += step_seconds + 60 * (step % 100 == 0)  # an evaluation
        paced.hear(step - 1, Votes(paced.flags()))
        if paced.is_turn(step):
            turns.append(step)
            monkeypatch.setattr(SAMPLING, "seconds", SAMPLING.seconds + sampling_seconds)
    return turns


@pytest.mark.parametrize("step_seconds, interval", [(3, 1), (0.7, 2), (0.2, 8), (0.1, 16)])
def test_sampling_keeps_to_its_share_of_the_time(monkeypatch, step_seconds, interval):
    late = [step for step in turns_of(monkeypatch, 4000, step_seconds, 0.003) if step >= 2048]
    assert late == list(range(2048, 4000, interval))
    assert 0.003 / (interval * step_seconds) <= pace.TIME_SHARE


def test_a_young_run_samples_often_whatever_it_costs(monkeypatch):
    turns = turns_of(monkeypatch, 512, 0.001, 0.001)
    assert turns == [*range(1, 32), *range(32, 128, 2), *range(128, 512, 4)]
    assert turns_of(monkeypatch, 512, 0.001, 0.001, every=1) == list(range(1, 512))


@pytest.mark.parametrize("name", ["delayed", "current", "tensorwise"])
def test_steps_between_turns_sample_nothing_and_raise_no_alert(attach, run_dir, recorded, name):
    toy = toy_of(name)
    decisions = toy.guarded(attach(toy, sample_every=8), 20)
    assert [step for step, signals in enumerate(recorded) if "kurtosis" in signals] == [0, 8, 16]
    assert [step for step, signals in enumerate(recorded) if "layer_output_error" in signals] == [8, 16]
    assert {decision.signals["fp8_layers"] for decision in decisions} == {4}
    assert interventions(run_dir) == []


def test_a_suspect_and_lost_fp8_do_not_wait_for_a_turn(attach, run_dir):
    toy = toy_of("current")
    guard = attach(toy, sample_every=1000)
    plant_outlier(toy.model.blocks[0].up, 1e6)
    toy.guarded(guard, 3)
    assert interventions(run_dir) == [(2, "underflow", "bf16")]
    for _ in range(5):
        loss = toy.model(toy.batch(0)[0]).square().mean()
        loss.backward()
        guard.step(loss)
    assert "fp8-inactive" in [rule for _, rule, _ in interventions(run_dir)]


@pytest.mark.parametrize("step_seconds, apart", [(0.125, 64), (2, 15)])
def test_cheap_snapshots_are_64_steps_or_30_seconds_apart(attach, monkeypatch, step_seconds, apart):
    toy = Toy(model=lambda: torch.nn.Linear(32, 8))
    monkeypatch.setattr(snapshots, "time", types.SimpleNamespace(monotonic=lambda: toy.step * step_seconds))
    monkeypatch.setattr(snapshots, "TIME_SHARE", 1e9)
    decisions = toy.guarded(attach(toy, snapshot_every=None, expect_fp8=False), 250)
    taken = sorted({d.step - d.signals["snapshot_age"] for d in decisions if "snapshot_age" in d.signals})
    assert taken[-1] > 128 and set(np.diff([step for step in taken if step >= 128])) == {apart}


def test_a_second_run_reuses_the_pace_of_the_first_whatever_its_clock_says(tmp_path, monkeypatch):
    def paced(name, step_seconds, share, **options):
        toy = toy_of("current")
        clock = types.SimpleNamespace(monotonic=lambda: toy.step * step_seconds)
        monkeypatch.setattr(snapshots, "time", clock)
        monkeypatch.setattr(pace, "TIME_SHARE", share)
        monkeypatch.setattr(snapshots, "TIME_SHARE", 1e9)
        with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path / name, **options) as guard:
            signals = [each.signals for each in toy.guarded(guard, 60)]
        return [[each.get(name) for each in signals] for name in ("snapshot_age", "sample_interval")]

    first, other = paced("first", 3, 1e-9), paced("other", 0.1, 1e9)
    assert first[0] != other[0] and first[1] != other[1]
    assert paced("second", 0.1, 1e9, pace_from=tmp_path / "first") == first
    with pytest.raises(fp8guard.GuardError, match="nowhere"):
        paced("third", 1, 1, pace_from=tmp_path / "nowhere")
