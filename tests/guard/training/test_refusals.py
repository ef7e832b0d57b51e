"""Where the guard cannot come between gradient and update, or sees less than usual."""

import functools
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import fp8guard
from fp8guard import GuardError
from tests.support import optimizers
from tests.support.processes import run_ranks
from tests.support.toys import Toy, differing, interventions


def by_closure(model):
    own = {weight: torch.optim.AdamW([weight]) for weight in model.parameters()}
    model.weight.register_post_accumulate_grad_hook(lambda weight: own[weight].step())
    return list(own.values())


def by_partial(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model.weight.register_post_accumulate_grad_hook(functools.partial(lambda _, o: o.step(), o=optimizer))
    return optimizer


class ByMethod:
    def __init__(self, model):
        self.optimizer = torch.optim.AdamW(model.parameters())
        model.weight.register_post_accumulate_grad_hook(self.update)

    def update(self, _):
        self.optimizer.step()


def by_torch(model):
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    return torch.optim.SGD(model.parameters())


def by_transformers(_):
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    return LayerWiseDummyOptimizer()


@pytest.mark.parametrize("make", [by_closure, by_partial, ByMethod, by_torch, by_transformers])
def test_an_update_in_the_backward_pass_is_refused(run_dir, make):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(GuardError, match=r"layer-wise.*between gradient and update"):
        fp8guard.attach(model, make(model), run_dir=run_dir)
    assert not run_dir.exists()


def test_a_hook_that_only_looks_is_accepted(run_dir):
    model, seen = torch.nn.Linear(2, 2), []
    optimizer, trainer = torch.optim.AdamW(model.parameters()), mock.Mock(step=7)
    model.weight.register_post_accumulate_grad_hook(lambda _: seen.append(trainer.step))
    model.bias.register_post_accumulate_grad_hook(lambda _: seen.append(len(optimizer.state)))
    with fp8guard.attach(model, optimizer, run_dir=run_dir) as guard:
        (loss := model(torch.ones(2)).sum()).backward()
        assert guard.step(loss).updated and sorted(seen) == [0, 7]


@pytest.mark.parametrize(
    ("own", "options", "complaint"),
    [({"offload_gradients": True}, {}, "offload_gradients"), ({}, {"clip_grad_norm": 1.0}, "clipping")],
)
def test_offloading_is_refused_where_it_hides_the_gradients(run_dir, own, options, complaint):
    model = torch.nn.Linear(64, 64)
    with optimizers.without_a_gpu(), pytest.raises(GuardError, match=complaint):
        fp8guard.attach(
            model, optimizers.torchao_offload(model.parameters(), **own), None, run_dir, **options
        )


def capture(on=True):
    """torch.cuda as the guard finds it inside `torch.cuda.graph`, or after it."""
    stand_ins = {"is_current_stream_capturing": lambda: on, "max_memory_allocated": lambda: 0}
    return mock.patch.multiple(torch.cuda, is_initialized=lambda: True, **stand_ins)


def test_capturing_the_update_fails_at_once(run_dir):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    with fp8guard.attach(model, optimizer, run_dir=run_dir) as guard:
        for update in (optimizer.step, guard.step):
            with capture(), pytest.raises(GuardError, match="captured in a CUDA graph"):
                update()
    assert not optimizer._optimizer_step_pre_hooks


def test_fsdp1_is_refused_and_join_fails_at_once_unless_it_ends_all_ranks_together(tmp_path):
    def main(rank):
        said, inner = [], torch.nn.Linear(2, 2)
        sharded = FullyShardedDataParallel(inner, device_id=torch.device("cpu"))
        with pytest.raises(GuardError, match="FSDP1"):
            fp8guard.attach(sharded, torch.optim.SGD(sharded.parameters()), run_dir=tmp_path)
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters())

        def train(guard, steps):
            for _ in range(steps):
                (loss := model(torch.ones(2)).sum()).backward()
                guard.step(loss)

        with model.join():
            pass
        for options in ({"throw_on_early_termination": True}, {}):
            with fp8guard.attach(
                model, optimizer, None, tmp_path / str(len(said)), expect_fp8=False
            ) as guard:
                if options:
                    train(guard, 1)  # the block above has ended
                try:
                    with model.join(**options):
                        train(guard, 2 + rank)
                except (GuardError, RuntimeError) as error:
                    said.append((guard.steps, str(error)))
        return said

    for together, uneven in run_ranks(2, main):
        assert together[0] == 3 and "exhausted" in together[1]
        assert uneven[0] == 0 and "join()" in uneven[1]


def test_a_loss_that_stops_arriving_is_an_alert_and_one_that_comes_now_and_then_is_one_alert(attach, run_dir):
    toy = Toy()
    guard = attach(toy)
    for step in range(40):
        loss = toy.backward()
        guard.step(loss if step <= 5 or step in (10, 15, 20) else None)
    assert interventions(run_dir) == [(8, "no-loss", "alert"), (30, "no-loss", "alert")]


def test_gradients_that_never_reach_the_guard_are_an_alert(run_dir):
    model = torch.nn.Linear(2, 2)
    with fp8guard.attach(
        model, torch.optim.SGD(model.parameters()), None, run_dir, expect_fp8=False
    ) as guard:
        for _ in range(40):
            guard.step(1.0)
    assert interventions(run_dir) == [(31, "no-gradients", "alert")]


class Replayed(Toy):
    """After its third pass, as from a CUDA graph: no hook runs, and gradients go to where they were then."""

    static = None

    def backward(self, index=None):
        if self.static is None:
            with capture(self.step == 2):
                loss = super().backward()
            self.static = [weight.grad for weight in self.model.parameters()] if self.step == 3 else None
            return loss
        with mock.patch.object(
            torch.nn.Module, "_call_impl", lambda m, *args, **more: m.forward(*args, **more)
        ):
            loss = self.loss()
        for static, grad in zip(self.static, torch.autograd.grad(loss, self.model.parameters()), strict=True):
            static.copy_(grad)
        self.step += 1
        return loss


@pytest.mark.parametrize("declared", [False, True])
def test_passes_inside_a_cuda_graph_keep_what_still_works_and_say_what_is_lost(
    attach, run_dir, capsys, declared
):
    plain = Toy()
    plain.plain(20)
    toy = Replayed()
    mine = "{name: mine, when: step == 21, action: bf16, escalate: {after: 9, within: 99, to: skip}}"
    guard = attach(toy, f"extends: default\nrules: [{mine}]", cuda_graphs=declared)
    with capture(on=False), mock.patch("fp8guard.training.state.rng.torch.cuda.get_rng_state"):
        toy.guarded(guard, 3)
    toy.guarded(guard, 17)
    assert differing(toy.learned(), plain.learned()) == [] and interventions(run_dir) == []
    assert [d.actions for d in toy.guarded(guard, 2)] == [(), ("skip",)]
    assert guard._parts.fp8.last_amax.min() > 0

    toy.model.head.weight.data[0, 0] = torch.nan
    decision = guard.step(toy.backward(), replay=pytest.fail)
    assert "rollback" in decision.actions
    assert [d.updated for d in toy.guarded(guard, 2)] == [True, True]
    assert capsys.readouterr().err.count("Lost for those layers: bf16, the sampled signals") == 1
