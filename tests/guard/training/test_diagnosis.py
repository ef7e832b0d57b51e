"""Causes found by rerunning a batch, and the probe of FP8 against BF16."""

import pytest
import torch

from fp8guard.training.rerun import budget as rerun_budget
from tests.support.toys import Toy, autocast, differing, interventions, journal

pytestmark = pytest.mark.te


class Stack(torch.nn.Module):
    """Five layers that ignore their last input channel, where an outlier therefore harms FP8 alone."""

    def __init__(self):
        import transformer_engine.pytorch as te

        super().__init__()
        self.layers = torch.nn.ModuleList(te.Linear(32, 32) for _ in range(5))
        self.dropout = torch.nn.Dropout(0.1)
        self.outliers = {}
        for layer in self.layers:
            layer.weight.data.normal_(std=0.1)[:, -1] = 0
            layer.weight.register_hook(lambda grad: grad.index_fill(1, torch.tensor([31]), 0))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = x + layer(self.dropout(x).index_fill(1, torch.tensor([31]), self.outliers.get(index, 0.0)))
        return x[:, :8]


def warmed_up(attach, rules=None, **toy_options):
    toy = Toy(**toy_options)
    guard = attach(toy, rules)
    toy.guarded(guard, 24, replay=True)
    return toy, guard


def first_event(run_dir):
    return next(event for event in journal(run_dir) if event["action"])


@pytest.mark.parametrize("where", ["activation", "gradient"])
def test_a_fault_that_does_not_repeat_is_transient(attach, run_dir, where):
    def corrupt(_, args, output):
        handle.remove()
        if where == "activation":
            return output * float("nan")
        output.register_hook(lambda grad: grad * 1e6)

    toy, guard = warmed_up(attach)
    handle = toy.model.normed.register_forward_hook(corrupt)
    decision = toy.guarded(guard, 1, replay=True)[0]
    assert (decision.cause, decision.updated) == ("transient", False)
    assert "rank 0 on" in first_event(run_dir)["evidence"]


def test_an_overflow_is_rerun_with_the_scales_that_it_met_and_only_its_layers_switch(attach, run_dir):
    toy, guard = warmed_up(attach, model=Stack)
    toy.model.outliers = {1: 1e6, 3: 1e6}
    assert toy.guarded(guard, 1, replay=True)[0].cause == "precision"
    assert sorted(first_event(run_dir)["cause_layers"]) == ["layers.1", "layers.3"]
    toy.guarded(guard, 8, replay=True)
    assert sorted(guard.bf16_layers) == ["layers.1", "layers.3"]


def test_ruined_weights_are_rolled_back_at_once(attach, run_dir):
    toy, guard = warmed_up(attach)
    toy.model.head.weight.data.mul_(40)
    decision = toy.guarded(guard, 1, replay=True)[0]
    assert decision.cause == "weights" and "rollback" in decision.actions


def test_a_run_of_bad_data_is_skipped_and_never_rolled_back(attach, run_dir):
    toy, guard = warmed_up(attach, "extends: strict")
    usual = toy.batch
    toy.batch = lambda index: (usual(index)[0] * (30 if 24 <= index < 34 else 1), usual(index)[1])
    decisions = toy.guarded(guard, 14, replay=True)
    assert [decision.cause for decision in decisions[:10]] == ["data"] * 10
    assert "rollback" not in {action for *_, action in interventions(run_dir)}
    assert first_event(run_dir)["batch"] == 24 and decisions[-1].updated


def test_no_damage_and_no_snapshot_are_both_unknown(attach, run_dir):
    toy = Toy()
    guard = attach(toy, "rules: [{name: r, when: step == 9 or loss > 9, action: skip}]", snapshot_every=0)
    assert toy.guarded(guard, 10, replay=True)[-1].cause == "unknown"
    toy.model.head.weight.data.mul_(400)
    assert toy.guarded(guard, 1, replay=True)[0].cause == "unknown"
    assert "no trusted snapshot" in journal(run_dir)[-1]["evidence"]


def test_reruns_repeat_the_steps_randomness_and_leave_no_trace(attach):
    toy, guard = warmed_up(attach)
    toy.model.head.weight.data.mul_(40)
    torch.rand(3)  # a data loader's draw, before the model's
    loss, reruns = toy.backward(), []

    def replay():
        reruns.append(toy.loss(24))
        return reruns[-1]

    def everything():
        return toy.state() | {f"{name}.grad": p.grad.clone() for name, p in toy.model.named_parameters()}

    before = everything()
    assert guard.decide(loss, replay=replay).cause == "weights"
    assert len(reruns) == 3 and reruns[0] == loss
    assert differing(before, everything()) == []


def test_a_closure_that_accumulates_meets_each_micro_batchs_own_scales(attach):
    def accumulate():
        losses = [toy.loss(index) for index in (100, 101, 102)]
        (sum(losses) / 3).backward()
        totals.append(sum(losses).detach() / 3)
        return totals[-1]

    toy, guard = warmed_up(attach, model=Stack)
    toy.model.outliers, totals = {2: 1e6}, []
    assert guard.step(accumulate(), replay=accumulate).cause == "precision"
    assert totals[0] == totals[1]


def test_reruns_have_a_budget(attach, monkeypatch):
    monkeypatch.setattr(rerun_budget, "RERUNS", 7)
    toy, guard = warmed_up(attach, "rules: [{name: r, when: loss > 9, action: skip}]")
    toy.model.head.weight.data.mul_(400)
    assert [d.cause for d in toy.guarded(guard, 4, replay=True)] == [
        "weights",
        "weights",
        "unknown",
        "unknown",
    ]


def test_a_closure_that_raises_costs_one_warning(attach, capsys):
    toy, guard = warmed_up(attach)
    decisions = [guard.step(toy.backward() * float("nan"), replay=lambda: 1 / 0) for _ in range(2)]
    assert [(d.cause, d.actions) for d in decisions] == [("unknown", ("skip",))] * 2
    assert capsys.readouterr().err.count("warning: replay failed") == 1


def test_the_probe_gives_the_gap_to_bf16(attach):
    toy = Toy(model=Stack)
    guard = attach(toy, "rules: []", probe_every=10)
    decisions = toy.guarded(guard, 21, replay=True)
    gaps = {d.step: d.signals["precision_gap"] for d in decisions if "precision_gap" in d.signals}
    assert list(gaps) == [10, 20] and all(0 < abs(gap) < 0.02 for gap in gaps.values())
    toy.model.outliers = dict.fromkeys(range(5), 1e7)
    assert abs(toy.guarded(guard, 10, replay=True)[-1].signals["precision_gap"]) > 0.02


def test_evaluating_in_bf16_leaves_fp8_as_it_was(attach):
    toy, guard = warmed_up(attach)
    toy.model.eval()
    x = toy.batch(99)[0]
    before = toy.state()
    with torch.no_grad(), guard.bf16(), autocast(toy.recipe):
        inside = toy.model(x)
    assert differing(before, toy.state()) == ["passes"]
    with torch.no_grad():
        assert torch.equal(inside, toy.model(x))
    toy.loss()
    assert toy.model.first.fp8
