"""A healthy step is judged while the next one runs, and the device holds back a bad update by itself."""

import contextlib
import copy
import dataclasses
import gc
import os
import random
import signal
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fp8guard
from fp8guard.record import RunReader
from fp8guard.record.checkpoints import CheckpointRecord
from fp8guard.training import launcher
from tests.support.backward import Job, handwritten
from tests.support.device_jobs import DeviceJob
from tests.support.late import HARMLESS, SKIPPED, FaultyToy, as_if_on_a_gpu, fused, judging_late
from tests.support.nccl_like import NcclLike
from tests.support.parallel import DataParallel, FullySharded
from tests.support.processes import run_ranks
from tests.support.recipes import fp8_weights, te_recipe
from tests.support.simulated_device import TO_HOST, WAIT, SimulatedDevice
from tests.support.toys import Toy, differing, interventions, journal

pytestmark = pytest.mark.te
EVERYWHERE = [pytest.param("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)]
ON_THE_LOSS = """
extends: numerics
rules:
  - {name: z, when: "zscore(loss, 8) > 5 and step % 2 == 0", action: skip, cooldown: 9}
  - {name: twice, when: "grad_norm > 1.1 * fallback(median(grad_norm, 4), 9)", for: 2, action: skip}
  - {name: wide, when: "log(amax) > log(max(amax, 4)) + 0.3", layers: mlp, tensors: [input], action: skip}
"""


@pytest.fixture
def late():
    with judging_late() as steps:
        yield steps


def dropped(decisions):
    return [decision.step for decision in decisions if not decision.updated]


# No wait


@pytest.mark.parametrize(
    "kind, mode", [("delayed", "enforce"), ("current", "enforce"), ("torchao", "observe")]
)
def test_a_healthy_step_never_waits_for_its_own_work(attach, kind, mode):
    with SimulatedDevice() as device:
        job = DeviceJob(device, kind)
        guard = attach(fused(job) if mode == "enforce" else job, mode=mode, snapshot_every=4)
        for step in range(9):
            device.take()
            job.guarded(guard, 1 + step % 2)
            seen = device.take()
            assert step < 2 or not seen.count(WAIT), seen.lines(WAIT)
            assert step < 2 or step % 4 == 3 or seen.count(TO_HOST) == 1
        assert [s.position.step for s in guard._parts.snapshots.trusted][-1:] == [4]
        guard.close()


def test_observing_does_not_wait_for_a_bad_step_either(attach, run_dir):
    with SimulatedDevice() as device:
        job = DeviceJob(device, "bf16")
        guard = attach(job, mode="observe", expect_fp8=False)
        for step in range(8):
            job.gain = float("nan") if step == 3 else 1.0
            job.guarded(guard)
            assert device.take().count(WAIT) == 0 or step < 2
        guard.close()
    found = interventions(run_dir)
    assert found[0] == (3, "nonfinite", "skip") and "corrupt-state" in [rule for _, rule, _ in found]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_the_vote_between_ranks_brings_no_wait_back(tmp_path, mode):
    def main(rank):
        with SimulatedDevice() as device, NcclLike() as nccl:
            trainer, steps = fused(DataParallel(rank)).placed(device), []
            with trainer.attach(tmp_path, mode=mode, snapshot_every=4, clip_grad_norm=1.0) as guard:
                for _ in range(8):
                    trainer.guarded(guard, 1)
                    steps.append((len(nccl.take()), device.take().count(WAIT)))
        return steps[2:]

    assert run_ranks(2, main) == [[(1, 0)] * 6] * 2


# The same result


@pytest.mark.parametrize("device", EVERYWHERE)
@pytest.mark.parametrize("seed", range(1, 1 + int(os.environ.get("FP8GUARD_SEEDS", 3))))
def test_late_and_same_step_judging_drop_the_same_updates(attach, tmp_path, late, seed, device):
    chance, rules = random.Random(seed), ON_THE_LOSS if seed % 3 == 2 else None
    recipe = te_recipe("current") if seed % 4 == 3 else None
    faults = {step: chance.choice(SKIPPED + HARMLESS) for step in chance.sample(range(4, 24), 4)}
    results = []
    for judge_late in (False, True):
        toy = FaultyToy(faults, seed=seed, recipe=recipe)
        schedule = torch.optim.lr_scheduler.LinearLR(toy.optimizer, 1.0, 0.1, 24)
        folder = tmp_path / str(judge_late)
        with attach(
            toy, rules, run_dir=folder, judge_late=judge_late, scheduler=schedule, sample_every=1
        ) as guard:
            decisions = toy.train(guard, 24)
        results.append((dropped(decisions), interventions(folder), toy.learned()))
    (expected, done, weights), (got, done_late, weights_late) = results
    assert got == expected and set(got) & set(late), faults
    assert [each for each in done_late if each[2] == "skip"] == [each for each in done if each[2] == "skip"]
    assert differing(weights, weights_late) == []


@pytest.mark.parametrize("device", EVERYWHERE)
@pytest.mark.parametrize("kind, options", [(torch.optim.Adam, {}), (torch.optim.SGD, {"momentum": 0.9})])
def test_a_healthy_run_is_bit_identical(attach, late, kind, options, device):
    plain = fused(Toy(), kind, **options)
    plain.plain(12)
    expected, toy = plain.state(), fused(Toy(), kind, **options)
    toy.guarded(attach(toy), 12)
    assert differing(expected, toy.state()) == [] and late == list(range(2, 12))


@pytest.mark.parametrize("device", EVERYWHERE)
@pytest.mark.parametrize("fault", ["weight jump", "nan weight"])
def test_a_rollback_comes_a_step_late_and_neither_update_lands(attach, run_dir, late, fault, device):
    toy = FaultyToy({14: fault})
    guard = attach(toy)
    decisions = toy.train(guard, 10)
    then = toy.learned()
    decisions += toy.train(guard, 6)
    assert differing(then, toy.learned()) == []
    decisions += toy.train(guard, 6)
    assert dropped(decisions) == [14, 15] and "rollback" in decisions[15].actions
    assert [step for step in late if step > 12] == [13, 14, 19, 20, 21]
    assert [e["restored_step"] for e in journal(run_dir) if e["action"] == "rollback"] == [10]


def test_a_late_remedy_is_applied_once(attach, run_dir, late):
    toy = FaultyToy()
    rule = (
        "{name: r, when: step == 5 or step == 6, action: rescale, escalate: {after: 1, within: 9, to: bf16}}"
    )
    guard = attach(toy, f"rules: [{rule}]")
    toy.train(guard, 9)
    assert interventions(run_dir) == [(6, "r", "rescale")] and guard.bf16_layers == []


@pytest.mark.parametrize("layout", [DataParallel, FullySharded])
def test_ranks_hold_back_together_and_name_the_one_at_fault(tmp_path, layout):
    def main(rank):
        results = []
        for judge_late in (False, True):
            trainer, folder = fused(layout(rank)), tmp_path / str(judge_late)
            options = {"judge_late": judge_late, "clip_grad_norm": 0.5, "snapshot_every": 4}
            with as_if_on_a_gpu(), trainer.attach(folder, **options) as guard:
                decisions = trainer.guarded(guard, 6)
                for kind in ("nan", "overflow"):
                    with trainer.fault(kind):
                        decisions += trainer.guarded(guard, 1)
                    assert guard._parts.progress.unjudged == judge_late
                    if rank == 0:  # as a loop that logs does, which must not need the other rank
                        assert not decisions[-1].updated
                        assert guard.state_dict()["progress"]["step"] == guard.steps
                    decisions += trainer.guarded(guard, 3)
            results.append((dropped(decisions), trainer.weights()))
        (expected, weights), (got, weights_late) = results
        return got == expected, differing(weights, weights_late)

    assert run_ranks(2, main) == [(True, [])] * 2
    waited, late = (
        [(e["step"], e["rule"], e["action"], e["rank"]) for e in journal(tmp_path / name) if e["action"]]
        for name in ("False", "True")
    )
    assert late == waited and late[0] == (6, "nonfinite", "skip", layout.bad_rank)


def test_ranks_whose_loop_reads_every_decision_get_them_whole(tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{name: r, when: step == 6, action: alert}]")

    def main(rank):
        trainer = fused(DataParallel(rank))
        with as_if_on_a_gpu(), trainer.attach(tmp_path / "run", rules=tmp_path / "rules.yaml") as guard:
            return [
                trainer.guarded(guard, 1)[0].actions if rank else trainer.guarded(guard, 1) and ()
                for _ in range(8)
            ]

    assert run_ranks(2, main)[1][5:] == [(), ("alert",), ()]


def test_trouble_that_one_rank_alone_has_seen_parts_no_ranks(tmp_path):
    rule = "{name: r, when: step > 4 and amax > 500, tensors: [input], for: 2, action: skip}"
    (tmp_path / "rules.yaml").write_text(f"rules: [{rule}]")

    def main(rank):
        trainer, seen = fused(DataParallel(rank)), []
        with as_if_on_a_gpu(), trainer.attach(tmp_path / "run", rules=tmp_path / "rules.yaml") as guard:
            for step in range(12):
                with trainer.fault("overflow") if step == 5 else contextlib.nullcontext():
                    trainer.guarded(guard, 1)
                seen.append((guard._parts.progress.unjudged, guard._parts.trust.streak))
        return seen

    first, second = run_ranks(2, main)
    assert first == second and [unjudged for unjudged, _ in first[5:]] == [1, 1, 0, 0, 0, 1, 1]


def test_a_spent_budget_lets_no_nan_land(attach, late):
    toy = FaultyToy({3: "nan loss", 9: "nan loss"})
    guard = attach(toy, "extends: cautious\nbudgets: {skip: {limit: 1}}")
    assert 9 in dropped(toy.train(guard, 10)) and toy.model.head.weight.isfinite().all()


def test_a_schedule_skips_while_its_other_action_is_owed(attach, late):
    toy = FaultyToy()
    guard = attach(toy, "rules: [{name: r, when: 5 <= step <= 6, action: [skip, rescale]}]")
    assert dropped(toy.train(guard, 8)) == [5, 6]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_expected_change_and_a_missing_loss_hold_nothing_back(tmp_path, ranks):
    rule = "{name: r, when: 'loss > 5 * median(loss, 4) or not isfinite(loss)', action: skip}"
    (tmp_path / "rules.yaml").write_text(f"rules: [{rule}]")

    def main(rank):
        trainer, decisions = fused(DataParallel(rank)), []
        with as_if_on_a_gpu(), trainer.attach(tmp_path / "run", rules=tmp_path / "rules.yaml") as guard:
            for step, gain in enumerate([1] * 6 + [None, 0] + [10] * 6 + [100]):
                if step == 8 and rank == 0:
                    guard.expect_change()
                loss = trainer.backward()
                if gain is not None:
                    guard.observe(loss * gain, tokens=torch.tensor(64 * bool(gain)))
                decisions.append(guard.step())
        return dropped(decisions)

    assert run_ranks(ranks, main) == [[14]] * ranks


def test_a_first_momentum_is_not_made_by_an_update_that_is_held_back(attach, late):
    toy = FaultyToy({4: "nan loss"})
    head = [*toy.model.head.requires_grad_(False).parameters()]
    rest = [each for name, each in toy.model.named_parameters() if "head" not in name]
    toy.optimizer = torch.optim.SGD(rest, 0.01, momentum=0.9, fused=True)
    guard = attach(toy)
    toy.train(guard, 4)
    toy.model.head.requires_grad_()
    toy.optimizer.add_param_group({"params": head})
    assert toy.train(guard, 1)[0].actions == ("skip",) and 4 in late and not toy.optimizer.state.get(head[0])


def test_a_late_rollback_leaves_out_only_the_batch_at_fault(attach, late):
    toy, drawn = FaultyToy(), []
    guard = attach(toy, "rules: [{name: r, when: loss > 100, action: rollback}]")
    for index in guard.batches(
        pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(range(17), batch_size=None)
    ):
        drawn.append(index)
        guard.step(toy.backward(index) + 1000 * (index == 14))
    assert drawn == [*range(16), 10, 11, 12, 13, 15, 16]


def test_a_faulty_gpu_is_found_late_and_reported_to_the_launcher(tmp_path):
    def main(rank):
        job = fused(Job(lambda: handwritten(dw=lambda dw: dw / (1 + rank))))
        job.model = nn.parallel.DistributedDataParallel(job.model)
        with as_if_on_a_gpu(), mock.patch.object(launcher, "ask_fault_tolerant_launcher") as ask:
            with fp8guard.attach(job.model, job.optimizer, "checks", tmp_path) as guard:
                job.train(guard, 14)
            return [call.args[0] for call in ask.call_args_list]

    assert run_ranks(2, main) == [[], ["ExcludeThisNode"]]
    assert [rule for _, rule, _ in interventions(tmp_path)] == ["gpu-wrong"]


# Settling


def test_ranks_may_close_after_their_group_with_a_bad_step_open(tmp_path):
    def main(rank):
        trainer = fused(DataParallel(rank))
        trainer.optimizer.param_groups[0]["lr"] = torch.tensor(0.5**10)
        with as_if_on_a_gpu(), trainer.attach(tmp_path) as guard:
            decisions = trainer.guarded(guard, 3)
            with trainer.fault("nan"):
                decisions += trainer.guarded(guard, 1)
            torch.distributed.destroy_process_group()
        optimizer = weakref.ref(trainer.optimizer)
        del trainer
        gc.collect()
        assert optimizer() is None, "a decision that has not been read keeps it alive"
        assert [decision.signals.get("lr") for decision in decisions] == [0.5**10] * 4
        return dropped(decisions)

    assert run_ranks(2, main) == [[3]] * 2


def test_a_load_cancels_a_rollback_that_is_owed(attach, run_dir, late):
    toy = FaultyToy({6: "weight jump"})
    guard = attach(toy)
    toy.train(guard, 5)
    guard.snapshot()
    last = toy.train(guard, 2)[-1]
    toy.loss()
    assert "rollback" in last.proposed
    guard.rollback()
    assert dropped(toy.train(guard, 2)) == []


def test_the_last_steps_rollback_does_not_undo_the_loops_own_load(attach, late):
    toy = FaultyToy({12: "weight jump"})
    guard = attach(toy, snapshot_every=4)
    toy.train(guard, 3)
    weight, state = toy.model.first.weight.detach().clone(), guard.state_dict()
    toy.train(guard, 10)
    toy.model.first.weight.data.copy_(weight)
    guard.load_state_dict(state)
    assert toy.model.first.weight.equal(weight) and dropped(toy.train(guard, 2)) == []


def test_a_switch_outlasts_an_evaluation_that_reads_its_decision(attach, late):
    toy = FaultyToy()
    guard = attach(toy, "rules: [{name: r, when: step == 4, action: bf16}]")
    last = toy.train(guard, 5)[-1]
    with guard.bf16():
        assert "bf16" in last.actions
    assert toy.train(guard, 1)[0].signals["fp8_layers"] == 0


@pytest.mark.parametrize("how", ["read", "state_dict", "snapshot", "close"])
def test_the_open_step_is_settled_first(attach, run_dir, late, how):
    toy = FaultyToy({6: "weight jump"})
    guard = attach(toy)
    last = toy.train(guard, 7)[-1]
    assert guard.steps == 7 and last.step == 6 and interventions(run_dir) == []
    last.updated if how == "read" else getattr(guard, how)()
    assert (6, "weight-jump", "rollback") in interventions(run_dir) and "rollback" in last.actions
    assert toy.model.first.weight.abs().max() < 4 and guard.steps == 7


def test_a_decision_read_between_two_passes_changes_nothing_under_them(attach, run_dir, late):
    toy = FaultyToy({6: "weight jump"})
    guard = attach(toy)
    last = toy.train(guard, 7)[-1]
    loss = toy.loss()
    assert not last.updated and "rollback" in {*last.proposed} - {*last.actions}
    loss.backward()
    assert "rollback" in guard.step(loss).actions


def test_a_decision_is_a_plain_one_to_whoever_reads_it(attach, late):
    toy, seen = FaultyToy({5: "nan loss"}), []
    guard = attach(toy)
    decisions = toy.train(guard, 4)
    assert copy.deepcopy(decisions[-1]) == decisions[-1] and dataclasses.asdict(decisions[-2])["updated"]
    last = toy.train(guard, 2)[-1]
    reader = threading.Thread(target=lambda: seen.append((last.updated, last.actions)))
    reader.start(), reader.join()
    assert seen == [(False, ("skip",))] and type(last) is fp8guard.Decision


def test_a_stop_ends_the_run_on_the_next_step(attach, late):
    toy = FaultyToy()
    guard = attach(toy, "rules: [{name: r, when: step == 5 and loss > 0, action: stop}]")
    toy.train(guard, 5)
    before = toy.learned()
    with pytest.raises(fp8guard.TrainingStopped):
        toy.train(guard, 2)
    assert differing(before, toy.learned()) == []


@pytest.mark.parametrize("how", ["unread", "read", "read after a pass", "state_dict"])
def test_a_stop_on_the_last_step_is_raised_by_close(attach, run_dir, late, how):
    toy = FaultyToy()
    guard = attach(toy, "rules: [{name: r, when: step == 5 and loss > 0, action: stop}]", checkpoint_every=50)
    last = toy.train(guard, 6)[-1]
    if how == "read after a pass":
        toy.loss()
    if how != "unread":
        guard.state_dict() if how == "state_dict" else last.updated
    with pytest.raises(fp8guard.TrainingStopped, match="at step 5 by r"):
        guard.close()
    health = RunReader(run_dir).health()
    assert late[-1] == 5 and guard.closed and health.actions["stop"] == 1
    assert "stopped at step 5 by rule r" in health.message and health.last_incident.outcome == "stopped"
    assert "by r" in CheckpointRecord.read(run_dir).stopped and attach(FaultyToy()).resume() == 6


def test_a_signal_and_a_checkpoint_make_their_step_wait(attach, run_dir, late):
    signal.signal(signal.SIGTERM, lambda *_: None)
    toy = FaultyToy()
    guard = attach(toy, checkpoint_every=6)
    toy.train(guard, 9)
    signal.raise_signal(signal.SIGTERM)
    toy.train(guard, 1)
    assert late == [2, 3, 4, 6, 7, 8]
    guard.close()
    assert attach(FaultyToy(), checkpoint_every=6).resume() == 10


def test_a_guard_that_is_never_closed_still_records_its_last_step(run_dir, late):
    toy = FaultyToy({4: "nan loss"})
    toy.train(fp8guard.attach(toy.model, toy.optimizer, run_dir=run_dir), 5)
    gc.collect()
    assert interventions(run_dir) == [(4, "nonfinite", "skip")]


def test_a_snapshot_of_a_bad_step_is_not_kept(attach, late):
    toy = FaultyToy({4: "nan loss"})
    guard = attach(toy)
    toy.train(guard, 10)
    assert 5 not in [snapshot.position.step for snapshot in guard._parts.snapshots.trusted]


# Waiting


@pytest.mark.parametrize(
    "case, words",
    [
        ("late", "while the next one runs"),
        ("optimizer", "fused=True"),
        ("hook", "step hooks"),
        ("stored", "stored in low precision"),
        ("stray", "none of its optimizers"),
        ("{name: r, when: kurtosis > 1e9, action: skip}", "`kurtosis`"),
        (
            "{name: r, when: loss > 1e9, action: lr, escalate: {after: 2, within: 9, to: stop}}",
            "rule r drops",
        ),
        ("{name: r, when: 'max(layer_update_ratio, 2) > 9', action: skip}", "`layer_update_ratio`"),
        ("replay", "replay"),
        ("decide", "guard.decide"),
    ],
)
def test_it_says_whether_it_waits_and_why(attach, late, capsys, case, words):
    with fp8_weights(te_recipe("delayed")) if case == "stored" else contextlib.nullcontext():
        toy = Toy() if case == "optimizer" else fused(Toy())
    if case == "stray":
        toy.optimizer.param_groups[0]["params"].pop()
    if case == "hook":
        toy.optimizer.register_step_post_hook(lambda *_: None)
    guard = attach(toy, f"rules: [{case}]" if "{" in case else None)
    for _ in range(3):
        if case == "decide":
            guard.finish(guard.decide(toy.backward()))
        else:
            toy.guarded(guard, 1, replay=case == "replay")
    assert capsys.readouterr().err.count(words) == 1 and bool(late) == (case == "late")
