"""Megatron Core's real GPTModel on two ranks."""

import itertools
from unittest import mock

import pytest
import torch

from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions, journal
from tests.support.trainers import gpt


@pytest.fixture
def trainer():
    return "megatron"


EVERY_ACTION = """
rules:
  - {name: see, when: amax > 0 and step == 1, action: alert}
  - {name: slow, when: step == 2, action: lr, lr: {factor: 1.0e-9, steps: 1, ramp: 0}}
  - {name: scales, when: step == 3, action: rescale}
  - {name: out, when: step == 4, action: bf16, layers: ['*linear_fc1']}
  - {name: in, when: step == 6, action: fp8}
  - {name: nan, when: nonfinite, action: skip}
  - {name: save, when: step == 13, action: checkpoint}
  - {name: back, when: step == 14, action: rollback}
  - {name: end, when: step == 16, action: stop}
"""


def moved(history, step):
    before, after = history.held[step], history.held[step + 1]
    return max(float((after[n] - before[n]).abs().max()) for n in before if n.endswith("master"))


def rollback(runs):
    (event,) = (event for event in journal(runs.run_dir) if event["action"] == "rollback")
    return event["step"], event["restored_step"]


@pytest.mark.parametrize("model", [{}, gpt.EXPERTS], ids=["dense", "experts"])
def test_every_action_takes_effect_under_the_distributed_optimizer(runs, model):
    options = runs.job(0, EVERY_ACTION).guard
    ranks = run_ranks(2, lambda _: gpt.train(18, options, faults={8: "nan"}, overlap=True, **model))
    done = [action for _, _, action in interventions(runs.run_dir)]
    step, restored = rollback(runs)

    assert done == ["alert", "lr", "rescale", "bf16", "fp8", "skip", "checkpoint", "rollback", "stop"]
    assert runs.series("fp8_layers")[3:9] == [4, 4, 3, 3, 4, 4] and runs.series("tokens")[0] == 128
    assert runs.series("loss")[0] == pytest.approx((ranks[0].losses[0] + ranks[1].losses[0]) / 2)
    assert any(path.is_file() for path in (runs.run_dir / "checkpoints").rglob("*"))
    assert runs.status() == "stopped" and 0 < restored < step
    for run in ranks:
        assert moved(run, 2) < 1e-8 and moved(run, 3) > 1e-3 and moved(run, 5) > 1e-3
        assert differing(run.held[8], run.held[9]) == []
        assert differing(run.held[step + 1], run.held[restored]) == []
        assert differing(run.weights[step + 1], run.weights[restored]) == []
        assert run.stopped and len(run.losses) == 17
    apart = differing(ranks[0].weights[-1], ranks[1].weights[-1])
    assert all(".experts." in name for name in apart) and bool(apart) == bool(model)


def test_an_overlapped_gather_is_completed_for_snapshots_and_exports_and_changes_no_result(runs, tmp_path):
    options = runs.job(0, guard={"mode": "observe", "snapshot_every": 1}).guard
    kept = {}

    def after(guard, step):
        if step == 2:
            guard.export(tmp_path / "weights.pt")
        if step == 3:
            guard.snapshot()
            kept.update(guard._parts.snapshots.by_hand.tensors)

    plain = run_ranks(2, lambda _: gpt.train(6, overlap=True))
    observed = run_ranks(2, lambda _: (gpt.train(6, options, after=after, overlap=True), kept))
    exported = torch.load(tmp_path / "weights.pt")

    for alone, (run, snapshot) in zip(plain, observed, strict=True):
        assert run.losses == alone.losses and differing(run.held[-1], alone.held[-1]) == []
        assert all(exported[name].equal(value) for name, value in run.weights[3].items())
        assert all(snapshot[f"model/{name}"].equal(value) for name, value in run.weights[4].items())


def test_a_gradient_buffer_that_is_not_cleared_is_named(runs):
    def train(_):
        from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer

        with mock.patch.object(_ParamAndGradBuffer, "reset"):
            gpt.train(10, options, gradient_accumulation_fusion=False)

    options = runs.job(0, "extends: checks").guard
    run_ranks(1, train)
    (alert,) = (event for event in journal(runs.run_dir) if event["action"] == "alert")
    assert alert["rule"] == "gradient-leftover" and sum("linear_" in name for name in alert["layers"]) == 4


def lent_steps(runs):
    return [event["step"] for event in journal(runs.run_dir) if "on trial" in event["message"]]


@pytest.mark.parametrize("how", [{"overlap": True}, gpt.FSDP], ids=["overlapped", "fsdp"])
def test_a_trial_finds_ruined_weights_and_lends_the_snapshot_to_passes_only(runs, how):
    options = runs.job(0).guard
    ranks = run_ranks(2, lambda _: gpt.train(34, options, faults={21: "ruin"}, **how))
    step, restored = rollback(runs)

    for run in ranks:
        assert run.losses[21] > 10 and run.losses[-1] < 1 and restored == 20 and lent_steps(runs)
        for lent in lent_steps(runs):
            assert differing(run.weights[lent], run.weights[restored]) == []
            assert differing(run.held[lent], run.held_after_pass[lent]) == []
            assert differing(run.held[lent], run.held[lent + 1]) == []
        assert differing(run.weights[step + 1], run.weights[restored]) == []
        assert differing(run.held[step + 1], run.held[restored]) == []


def test_a_snapshot_scores_its_true_loss_where_mxfp8_weights_are_gathered_in_the_gradients_buffer(runs):
    options = runs.job(0).guard
    ranks = run_ranks(2, lambda _: gpt.train(27, options, faults={21: "mild ruin"}, **gpt.MXFP8_WEIGHTS))
    lent, norms = lent_steps(runs), runs.series("grad_norm")

    assert lent and all(0 < norms[step] < 3 * norms[20] for step in lent)
    for run, step in itertools.product(ranks, lent):
        assert differing(run.weights[step], run.weights[20]) == []
        assert run.losses[step] < 0.1 < 1 < run.losses[26]


def test_the_optimizer_that_shards_by_layer_still_waits_for_the_verdict(runs):
    options = runs.job(
        0, "extends: default\nrules:\n  - {name: back, when: step == 3, action: rollback}\n"
    ).guard
    ranks = run_ranks(2, lambda _: gpt.train(5, options, faults={1: "nan"}, sharding="by-layer"))

    for run in ranks:
        assert differing(run.weights[1], run.weights[2]) == [] and differing(run.weights[2], run.weights[3])
        assert differing(run.weights[4], run.weights[0]) == differing(run.held[4], run.held[0]) == []


def test_qk_clipping_is_part_of_a_snapshot_and_is_left_out_of_a_dropped_step(runs):
    rules = "rules:\n  - {name: drop, when: step == 1, action: skip}\n"
    options = runs.job(0, rules + "  - {name: back, when: step == 11, action: rollback}\n").guard
    how = {"sharding": None, "qk_clip": True, "qk_clip_threshold": 1e-3}
    (run,) = run_ranks(1, lambda _: gpt.train(13, options, **how))
    step, restored = rollback(runs)
    qkv = [weights["decoder.layers.0.self_attention.linear_qkv.weight"] for weights in run.weights]

    assert qkv[1][:16].abs().mean() < qkv[0][:16].abs().mean() / 2  # the first head's queries
    assert qkv[2].equal(qkv[1]) and restored > 2
    assert differing(run.weights[step + 1], run.weights[restored]) == []


@pytest.mark.parametrize("model", [{}, gpt.EXPERTS], ids=["dense", "experts"])
def test_megatrons_local_graphs_find_no_hook_that_they_refuse(runs, model):
    def train(_):
        from megatron.core.transformer.cuda_graphs import CudaGraphManager
        from megatron.core.transformer.transformer_layer import TransformerLayer

        forward, checked = TransformerLayer.forward, []

        def checking(layer, *args, **kwargs):
            checked.append([CudaGraphManager.call_ddp_preforward_hook(None, m) for m in layer.modules()])
            return forward(layer, *args, **kwargs)

        with mock.patch.object(TransformerLayer, "forward", checking):
            gpt.train(18, runs.job(0, EVERY_ACTION).guard, faults={8: "nan"}, **model)
        return len(checked)

    assert run_ranks(2, train) == [17, 17]


@pytest.mark.parametrize(
    "how",
    [gpt.FSDP, gpt.FSDP | {"overlap": False, "ddp": {"data_parallel_sharding_strategy": "optim"}}],
    ids=["fsdp", "fsdp-with-whole-weights"],
)
def test_a_rollback_reaches_the_buffers_that_fsdp_gathers_from(runs, how):
    options = runs.job(0).guard
    ranks = run_ranks(2, lambda _: gpt.train(16, options, faults={13: "nan-weights"}, **how))
    step, restored = rollback(runs)

    assert "decoder.layers.0.mlp.linear_fc1" in runs.reader().layers() and step == 13 and restored > 0
    for run in ranks:
        assert differing(run.weights[14], run.weights[restored]) == []
        assert differing(run.held[14], run.held[restored]) == []
        assert (
            run.losses[14] == pytest.approx(run.losses[restored], rel=0.1) and run.losses[15] < run.losses[14]
        )


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        ({"tensor_model_parallel_size": 2, "sharding": None}, ("final_layernorm", (1,))),
        (gpt.EXPERTS | {"sharding": None}, ("experts", (1,))),
    ],
    ids=["a-replica-that-another-rank-counts", "one-ranks-experts"],
)
def test_a_nan_gradient_is_dropped_wherever_it_is(runs, how, fault):
    options = runs.job(0).guard
    ranks = run_ranks(2, lambda _: gpt.train(3, options, faults={1: fault}, **how))

    assert interventions(runs.run_dir) == [(1, "nonfinite", "skip")]
    assert all(differing(run.held[1], run.held[2]) == [] for run in ranks)


def test_fp8_attention_leaves_fp8_alone_and_returns(runs, monkeypatch):
    monkeypatch.setenv("NVTE_UnfusedDPA_Emulate_FP8", "1")
    rules = "rules: [{name: out, when: step == 1, action: bf16, layers: '*core*', bf16: {steps: 2}}]"
    options = runs.job(0, rules).guard
    run_ranks(2, lambda _: gpt.train(6, options, fp8_dot_product_attention=True))
    assert runs.series("fp8_layers") == [5, 5, 4, 4, 5, 5]
    assert [action for _, _, action in interventions(runs.run_dir)] == ["bf16", "fp8"]


def test_reruns_find_causes_and_one_that_fails_on_one_rank_costs_nothing(runs):
    faults = {3: "glitch", 6: "no-memory", 12: "nan", 21: "ruin"}
    options = runs.job(0).guard
    ranks = run_ranks(2, lambda _: gpt.train(26, options, faults=faults, rerun=True, overlap=True))
    causes = runs.causes()

    assert [causes[step] for step in faults] == ["transient", "unknown", "data", "weights"]
    assert rollback(runs)[0] < 24 and not lent_steps(runs) and all(run.losses[-1] < 1 for run in ranks)


def test_reruns_leave_an_observed_run_bit_identical(runs):
    """test_pretrain.py has more layouts."""
    options = runs.job(0, guard={"mode": "observe", "snapshot_every": 2}).guard
    how = {"faults": {19: "ruin"}, "rerun": True, "hidden_dropout": 0.1, **gpt.MXFP8_WEIGHTS}
    plain = run_ranks(2, lambda _: gpt.train(22, **how))
    observed = run_ranks(2, lambda _: gpt.train(22, options, **how))

    assert runs.causes()[19] == "weights"
    for alone, run in zip(plain, observed, strict=True):
        assert run.losses == alone.losses and differing(run.held[-1], alone.held[-1]) == []
