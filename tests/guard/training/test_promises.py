"""The promises in docs/contributing.md, one section each."""

import builtins
import copy
import errno
import inspect
import os
import pickle
import shutil
import time

import pytest
import torch
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

import fp8guard
from tests.support.toys import Toy, autocast, differing, interventions, journal

pytestmark = pytest.mark.te
EVERYTHING = "rules: [{name: all, when: step % 3 == 2, action: [skip, rescale, bf16, rollback, lr, stop]}]"


def rollbacks(run_dir):
    return [(e["step"], e["restored_step"]) for e in journal(run_dir) if e["action"] == "rollback"]


def ruin(toy):
    toy.model.head.weight.data.mul_(40)


# 1. No harm


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "observe", "rules": EVERYTHING}, {"probe_every": 4}],
    ids=["enforce", "observe", "probe"],
)
def test_training_is_bit_identical(attach, run_dir, options):
    states = []
    for guarded in (False, True):
        toy = Toy()
        guard = attach(toy, **options) if guarded else None
        for _ in range(3):
            toy.guarded(guard, 10, replay=True) if guarded else toy.plain(10)
            with torch.no_grad():
                toy.loss(999)
        states.append(toy.state())
    assert differing(*states) == []
    assert bool(interventions(run_dir)) == ("rules" in options)
    assert not any(event.get("applied") for event in journal(run_dir))


@pytest.mark.parametrize("share_of_norm", [0.5, 0.99, 1.0, 1.01, 1.03, 2.0])
def test_clipping_is_bit_identical_on_either_side_of_the_limit(attach, share_of_norm):
    probe = Toy()
    probe.backward()
    limit = share_of_norm * float(torch.nn.utils.get_total_norm([p.grad for p in probe.model.parameters()]))
    plain = Toy()
    plain.plain(3, clip=limit)
    toy = Toy()
    toy.guarded(attach(toy, clip_grad_norm=limit), 3)
    assert differing(plain.learned(), toy.learned()) == []


@pytest.mark.parametrize("sparse", [False, True])
def test_the_norm_of_mixed_gradients_is_torchs_to_the_bit(attach, sparse):
    toy = Toy()
    toy.model.table = torch.nn.Embedding(9, 300, sparse=sparse).bfloat16()
    guard = attach(toy)
    loss = toy.backward()
    toy.model.table(torch.arange(4)).square().mean().backward()
    grads = (each.grad for each in toy.model.parameters())
    norm = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads])
    assert guard.decide(loss).signals["grad_norm"] == float(norm)


def test_a_users_hook_on_a_weight_outlasts_its_turn(attach):
    toy, calls = Toy(), []
    toy.model.first.weight.register_hook(calls.append)
    toy.guarded(attach(toy), 12)
    assert len(calls) == 12


@pytest.mark.gpu
def test_no_harm_and_exact_rollback_on_cuda(attach):
    plain = Toy()
    plain.plain(12)
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 12)
    assert toy.device.type == "cuda" and differing(plain.learned(), toy.learned()) == []
    guard.snapshot()
    before = toy.state()
    toy.guarded(guard, 3)
    guard.rollback()
    assert differing(before, toy.state()) == []


def test_close_removes_every_hook_and_patch(attach):
    def traces():
        patched = {
            name: inspect.getattr_static(FP8GlobalStateManager, name) for name in vars(FP8GlobalStateManager)
        }
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in toy.model.modules()]
        methods = {name: value for name, value in patched.items() if isinstance(value, classmethod)}
        hooks += [weight._backward_hooks for weight in toy.model.parameters()]  # an empty one costs time too
        return methods, hooks, len(toy.optimizer._optimizer_step_post_hooks)

    toy = Toy()
    before = traces()
    guard = attach(toy, "rules: [{name: r, when: step == 1, action: [bf16, lr]}]")
    toy.guarded(guard, 3, replay=True)
    assert traces() != before
    guard.close()
    guard.close()
    assert traces() == before


def test_a_guarded_model_can_be_copied_and_pickled(attach, run_dir):
    toy = Toy()
    guard = attach(toy, "{extends: default, rules: [{name: r, when: step == 1, action: bf16, layers: mlp}]}")
    toy.guarded(guard, 3, replay=True)
    twin = copy.deepcopy(toy.model)
    with autocast(toy.recipe):
        twin(toy.batch(0)[0])
    assert twin.mlp.fp8 and not toy.model.mlp.fp8
    hooks = [(m._forward_hooks, m._forward_pre_hooks) for m in toy.model.modules()]
    assert len(pickle.dumps([[list(each.values()) for each in kinds] for kinds in hooks])) < 1000
    toy.guarded(guard, 3)
    assert interventions(run_dir) == [(1, "r", "bf16")]


# 2. Exact


@pytest.mark.parametrize("warm_up", [0, 6])
def test_a_rollback_is_exact_every_time(attach, warm_up):
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, warm_up)
    guard.snapshot()
    before, runs = toy.state(), []
    for _ in range(3):
        toy.step = warm_up
        runs.append([decision.signals["loss"] for decision in toy.guarded(guard, 8)])
        guard.rollback()
        # Before the first forward TE has no state to compare; equal losses show that it was reset.
        assert [
            name for name in differing(before, toy.state()) if name in before or "scaling" not in name
        ] == []
    assert runs[0] == runs[1] == runs[2]


def test_a_rule_restores_exactly_what_the_snapshot_saw_but_the_generators(attach, run_dir):
    toy = Toy()
    ema = torch.optim.swa_utils.AveragedModel(torch.nn.Linear(4, 4))
    other = torch.optim.SGD([torch.nn.Parameter(torch.ones(2))], lr=1.0, momentum=0.9)
    guard = attach(toy, state={"ema": ema, "other": other})
    other.state[other.param_groups[0]["params"][0]]["momentum_buffer"] = torch.ones(2)
    toy.guarded(guard, 10)
    before = toy.state()
    ema.n_averaged += 5
    next(iter(other.state.values()))["momentum_buffer"].mul_(7)
    toy.guarded(guard, 4)
    toy.model.first.weight.data[0, 0] = 1e30
    assert "rollback" in toy.guarded(guard, 1)[0].actions
    assert rollbacks(run_dir) == [(14, 10)] and differing(before, toy.state()) == ["rng"]
    assert ema.n_averaged == 0 and next(iter(other.state.values()))["momentum_buffer"].tolist() == [1, 1]


# 3. Trusted state only


def test_a_snapshot_of_ruined_weights_is_never_restored(attach, run_dir):
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 19)
    handle = toy.optimizer.register_step_post_hook(
        lambda *_: ruin(toy)
    )  # just before the snapshot of step 20
    toy.guarded(guard, 1)
    handle.remove()
    last = toy.guarded(guard, 16)[-1]
    assert [restored for _, restored in rollbacks(run_dir)] == [15]
    assert last.updated and last.signals["loss"] < 2.5


@pytest.mark.parametrize("damage", ["huge weight", "negative moment"])
def test_damage_that_the_loss_hides_is_found_in_the_snapshot(attach, run_dir, damage):
    toy = Toy()
    toy.model.unused = torch.nn.Parameter(torch.ones(4))
    toy.optimizer.add_param_group({"params": [toy.model.unused]})
    toy.optimizer.state[toy.model.unused]["exp_avg_sq"] = moment = torch.ones(4)
    guard = attach(toy)
    toy.guarded(guard, 12)
    (toy.model.unused.data.mul_(1e9) if damage == "huge weight" else moment.neg_())
    toy.guarded(guard, 12)
    assert toy.model.unused.tolist() == [1] * 4 and moment.tolist() == [1] * 4
    assert [restored for _, restored in rollbacks(run_dir)][-1] == 10


def test_a_corrupt_weight_is_named_before_its_symptoms(attach, run_dir):
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 12)
    toy.model.head.weight.data[0, 0] = float("inf")
    toy.guarded(guard, 1)
    first = next(event for event in journal(run_dir) if event["action"])
    assert (first["rule"], first["action"], first["first_bad_layer"]) == ("corrupt-state", "rollback", "head")


def test_a_failed_rollback_goes_further_back(attach, run_dir):
    toy = Toy()
    guard = attach(toy, "rules: [{name: r, when: step == 19 or step == 21, action: rollback}]")
    toy.guarded(guard, 22)
    assert rollbacks(run_dir) == [(19, 15), (21, 10)]


# 5. Bounded


@pytest.mark.parametrize("rules", [None, "rules: [{name: r, when: nonfinite, action: skip}]"])
def test_a_fault_that_nothing_cures_ends_in_a_stop(attach, run_dir, rules):
    toy = Toy()
    guard = attach(toy, rules)
    toy.guarded(guard, 10)
    toy.model.register_forward_hook(lambda _, args, output: output * float("nan"))
    with pytest.raises(fp8guard.TrainingStopped, match="nonfinite"):
        toy.guarded(guard, 100)
    actions = [action for *_, action in interventions(run_dir)]
    assert list(dict.fromkeys(actions)) == ["skip", "rollback", "alert", "stop"]
    assert all(tensor.isfinite().all() for tensor in toy.learned().values())


def test_a_rollback_with_nowhere_to_go_alerts(attach, run_dir):
    toy = Toy()
    guard = attach(toy, "rules: [{name: r, when: step == 2, action: rollback}]", snapshot_every=0)
    assert all(decision.updated for decision in toy.guarded(guard, 5))
    assert interventions(run_dir) == [(2, "r", "alert")]


def test_harder_data_is_accepted_once_rollbacks_have_not_helped(attach, run_dir):
    toy = Toy()
    guard = attach(toy, "extends: strict")
    toy.guarded(guard, 40)
    decisions = [guard.step(toy.backward() * 1.6) for _ in range(90)]
    assert all(decision.updated for decision in decisions[-20:])
    assert 1 <= len(rollbacks(run_dir)) <= 2


# 6. Never blind in silence


@pytest.mark.parametrize("rules", [None, "rules: [{name: r, when: nonfinite, action: skip}]"])
@pytest.mark.parametrize("blindness", ["no-fp8-layers", "fp8-inactive", "hooks-silent"])
def test_blindness_is_one_alert_whatever_the_rules(attach, run_dir, rules, blindness):
    toy = Toy(model=lambda: torch.nn.Linear(32, 8)) if blindness == "no-fp8-layers" else Toy()
    guard = attach(toy, rules)
    if blindness == "fp8-inactive":
        toy.model.forward = autocast_off(toy.model.forward)
    elif blindness == "hooks-silent":
        toy.guarded(guard, 3)
        toy.model.forward = lambda x: toy.model.head(toy.model.first.forward(x))
    toy.guarded(guard, 10)
    assert [(rule, action) for _, rule, action in interventions(run_dir) if action == "alert"] == [
        (blindness, "alert")
    ]


def autocast_off(forward):
    def wrapped(x):
        with autocast(enabled=False):
            return forward(x)

    return wrapped


def test_a_baseline_run_and_a_model_that_the_guard_switched_are_not_blind(attach, run_dir):
    baseline, switched = Toy(model=lambda: torch.nn.Linear(32, 8)), Toy()
    baseline.guarded(attach(baseline, expect_fp8=False, run_dir=run_dir / "a"), 8)
    rules = "{extends: default, rules: [{name: r, when: step == 1, action: bf16}]}"
    switched.guarded(attach(switched, rules, run_dir=run_dir / "b"), 8)
    assert interventions(run_dir / "a") == [] and interventions(run_dir / "b") == [(1, "r", "bf16")]


# 7. Monitoring never kills training


@pytest.mark.parametrize("mishap", ["full disk", "deleted directory"])
def test_a_failing_record_costs_one_warning(attach, run_dir, monkeypatch, capsys, mishap):
    toy = Toy()
    guard = attach(toy, "rules: [{name: r, when: step % 4 == 3, action: skip}]")
    toy.guarded(guard, 2)
    if mishap == "full disk":

        def full(*_, **__):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        real_open = builtins.open
        monkeypatch.setattr(
            builtins, "open", lambda f, *a, **k: (full if str(run_dir) in str(f) else real_open)(f, *a, **k)
        )
        for name in ("write", "pwrite", "replace"):
            monkeypatch.setattr(os, name, full)
    else:
        shutil.rmtree(run_dir)
    decisions = toy.guarded(guard, 10)
    guard.close()
    monkeypatch.undo()
    assert [d.step for d in decisions if not d.updated] == [3, 7, 11]
    assert capsys.readouterr().err.count("warning") == 1


def test_a_bad_rule_edit_is_one_alert_and_a_good_one_applies(attach, run_dir, tmp_path):
    def train_until(seen):
        deadline = time.monotonic() + 60
        while not seen():
            assert time.monotonic() < deadline
            toy.guarded(guard, 1)
            time.sleep(0.05)

    toy = Toy()
    guard = attach(toy, "rules: [{name: old, when: loss > 0, action: alert}]")
    (tmp_path / "rules.yaml").write_text("rules: [{name: new, when: loss >, action: skip}]")
    train_until(lambda: any(rule == "rules-invalid" for _, rule, _ in interventions(run_dir)))
    assert toy.guarded(guard, 1)[0].actions == ("alert",)
    (tmp_path / "rules.yaml").write_text("rules: [{name: new, when: loss > 0, action: skip}]")
    train_until(lambda: any(event.get("kind") == "rules" for event in journal(run_dir)))
    assert toy.guarded(guard, 1)[0].actions == ("skip",)
    assert [rule for _, rule, _ in interventions(run_dir)].count("rules-invalid") == 1


def test_a_failing_sampler_costs_one_warning(attach, monkeypatch, capsys):
    toy = Toy()
    guard = attach(toy)
    monkeypatch.setattr("fp8guard.hooks.samples.spread", None)
    monkeypatch.setattr("fp8guard.training.measure.adam_rms.AdamLag.collect", lambda *_: None)
    assert all(decision.updated for decision in toy.guarded(guard, 4))
    assert "cannot sample" in capsys.readouterr().err


# 8. Cheap


def test_a_healthy_step_makes_one_copy_to_the_host(attach, monkeypatch):
    toy = Toy()
    guard = attach(toy, clip_grad_norm=None)
    toy.optimizer.step = lambda: None  # AdamW reads its own step count, which lives on the host
    toy.guarded(guard, 2)
    reads = []
    for name in ("cpu", "numpy", "item", "tolist", "__float__", "__bool__", "__int__"):
        real = getattr(torch.Tensor, name)

        def counted(self, *args, name=name, real=real):
            caller = inspect.currentframe().f_back.f_globals["__name__"]
            if caller.startswith("fp8guard") and ".reference" not in caller:
                reads.append(name)
            return real(self, *args)

        monkeypatch.setattr(torch.Tensor, name, counted)
    toy.guarded(guard, 10)
    assert reads == ["numpy"] * (10 + 2)  # two snapshots fall in these, and each is checked
