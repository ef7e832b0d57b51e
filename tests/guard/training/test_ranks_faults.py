"""Each kind of parallelism on two real ranks: no harm when healthy, and recovery from one rank's fault."""

import math
import pickle

import pytest
import torch
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

from fp8guard.hooks.transfer import Transfer
from fp8guard.training.consensus.nan_origin import NanTracer
from tests.support.parallel import LAYOUTS, Collectives, DataParallel, ExpertParallel, FullySharded, on_host
from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions, journal

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
FAULTS = {"nan": [10, 11], "overflow": [20], "bit": [30]}


@each_layout
def test_a_fault_on_one_rank_ends_in_recovery(layout, tmp_path):
    def train(rank):
        trainer = layout(rank)
        with on_host(f"node-{rank}"), trainer.attach(tmp_path, snapshot_every=5, clip_grad_norm=0.5) as guard:
            decisions = trainer.guarded(guard, 10)
            for kind, steps in FAULTS.items():
                with trainer.fault(kind):
                    decisions += trainer.guarded(guard, len(steps))
                decisions += trainer.guarded(guard, 10 - len(steps))
        largest = max(float(weight.abs().max()) for weight in trainer.weights().values())
        return [(d.actions, d.updated, d.signals["loss"]) for d in decisions], trainer.replicas(), largest

    (decisions, replicas, largest), (others, other_replicas, other_largest) = run_ranks(2, train)
    assert repr(decisions) == repr(others)
    assert differing(replicas, other_replicas) == []
    assert largest < 1 and other_largest < 1
    assert [step for step, (_, updated, _) in enumerate(decisions) if not updated] == [10, 11, 20, 30]
    assert all(actions == () and loss < 2.3 for actions, _, loss in decisions[-5:])

    events = {(event["step"], event["action"]): event for event in reversed(journal(tmp_path))}
    nan, overflow, bit = events[11, "skip"], events[20, "skip"], events[30, "rollback"]
    for event in (events[10, "skip"], nan, overflow, bit):
        assert (event["rank"], event["host"]) == (layout.bad_rank, f"node-{layout.bad_rank}")
    assert nan["first_bad_layer"] == overflow["layers"][0] == bit["layers"][0] == layout.bad_layer
    assert (20, "rescale") not in events  # the other rank's scale is shared, not poisoned


@each_layout
def test_a_healthy_run_is_unchanged_and_costs_one_small_collective(layout, tmp_path):
    def train(rank):
        plain = layout(rank)
        plain.plain(8)
        FP8GlobalStateManager.reset()
        trainer, seen, errors = layout(rank), [], []
        with trainer.attach(tmp_path, snapshot_every=2) as guard:
            for step in range(8):
                loss = trainer.backward()
                norm = trainer.whole_gradient_norm()
                if step == 3:
                    guard.log(val_loss=1.0)
                with Collectives() as collectives:
                    errors.append(guard.step(loss).signals["grad_norm"] / norm - 1)
                seen.append(collectives.seen)
        return differing(plain.weights(), trainer.weights()), seen, errors

    for changed, seen, errors in run_ranks(2, train):
        assert changed == []
        ((_, size),) = seen[0]
        assert size < 320 and seen == [seen[0]] * 8
        assert max(map(abs, errors)) < 1e-5
    assert interventions(tmp_path) == []


@pytest.mark.parametrize("layout", [DataParallel, FullySharded])
def test_clipping_equals_clip_grad_norm_to_the_bit(layout, tmp_path):
    def train(rank):
        plain = layout(rank)
        plain.plain(4, clip=0.05)
        FP8GlobalStateManager.reset()
        trainer = layout(rank)
        with trainer.attach(tmp_path, clip_grad_norm=0.05) as guard:
            decisions = trainer.guarded(guard, 4)
        return differing(plain.weights(), trainer.weights()), min(d.signals["grad_norm"] for d in decisions)

    for changed, least_norm in run_ranks(2, train):
        assert changed == [] and least_norm > 0.05


@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_ranks_with_different_weights_clip_by_the_whole_norm(layout, tmp_path):
    def train(rank):
        trainer = layout(rank)
        with trainer.attach(tmp_path, clip_grad_norm=0.05) as guard:
            loss = trainer.backward()
            with Collectives() as collectives:
                decision = guard.decide(loss)
            clipped = trainer.whole_gradient_norm()
            guard.finish(decision)
        return clipped, len(collectives.seen)

    assert run_ranks(2, train) == [(pytest.approx(0.05, rel=1e-4), 1)] * 2


def test_a_tensor_of_nans_names_its_layer_at_once(tmp_path):
    def train(rank):
        trainer = ExpertParallel(rank)
        with trainer.attach(tmp_path) as guard:
            if rank == 1:
                trainer.net.experts["1"].up.register_forward_pre_hook(lambda _, args: args[0] * math.nan)
            trainer.guarded(guard, 1)

    run_ranks(2, train)
    event = next(event for event in journal(tmp_path) if event["action"])
    assert (event["rank"], event["first_bad_layer"]) == (1, "experts.1.up")


def test_the_probes_survive_compiling_and_copying():
    def location():
        tracer.collect(transfer := Transfer())
        transfer.run()
        return tracer.location(1.0, {}, gradients=True)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    tracer = NanTracer(model, [("0", "input", "")], stage=0, always=True)
    nans = torch.full((4,), math.nan)
    torch.compile(model, fullgraph=True, backend="eager")(nans)
    pickle.loads(pickle.dumps(model))(nans)
    assert location() is None
    model(nans)
    assert location().place == "the input of 0"


def test_a_nan_in_one_ranks_backward_pass_is_traced_through_the_all_reduce(tmp_path):
    def spoil(_module, _args, output):
        output.register_hook(lambda grad: grad.index_fill(0, torch.tensor([3]), math.nan))

    def train(rank):
        trainer = DataParallel(rank)
        with trainer.attach(tmp_path) as guard:
            trainer.guarded(guard, 2)
            with trainer.net.head.register_forward_hook(spoil if rank else lambda *_: None):
                trainer.guarded(guard, 1)
            # Nothing before the all-reduce shows this one.
            with trainer.net.head.weight.register_hook(lambda grad: grad * (math.nan if rank else 1)):
                trainer.guarded(guard, 1)

    run_ranks(2, train)
    traced, shared = (event for event in journal(tmp_path) if event["action"] == "skip")
    assert (traced["rank"], traced["first_bad_layer"]) == (1, "block.down")
    assert shared["first_bad_layer"] == "head" and "on 2 ranks at once" in shared["message"]


@each_layout
def test_all_ranks_rerun_the_batch_together(layout, tmp_path):
    def train(rank):
        trainer = layout(rank)
        with trainer.attach(tmp_path, snapshot_every=4) as guard:
            trainer.guarded(guard, 8, replay=True)
            with trainer.fault("nan"):
                loss = trainer.backward()
            # Where a forward pass is all it takes, leave the backward pass to the guard.
            again = trainer.loss if layout in (DataParallel, FullySharded) else trainer.run
            found = [guard.step(loss, replay=lambda: again(trainer.step - 1))]
            for kind in ("nan", "bit"):
                found += trainer.guarded(guard, 2, replay=True)
                with trainer.fault(kind):
                    found += trainer.guarded(guard, 1, replay=True)
            found += trainer.guarded(guard, 2, replay=True)
        return [(d.cause, d.updated) for d in found], trainer.replicas()

    (found, replicas), (others, other_replicas) = run_ranks(2, train)
    well = [(None, True)] * 2
    assert found == others == [("transient", False), *well, ("data", False), *well, ("weights", False), *well]
    assert differing(replicas, other_replicas) == []
    evidence = next(e["evidence"] for e in journal(tmp_path) if e.get("cause") == "transient")
    assert f"rank {layout.bad_rank} on" in evidence


def test_fsdp2_rolls_back_exactly_from_its_own_shards(tmp_path):
    def evaluate(trainer):
        with torch.no_grad():
            trainer.loss(999)

    def train(rank):
        trainer = FullySharded(rank)
        whole = sum(parameter.numel() for parameter in trainer.model.parameters())
        evaluate(trainer)  # leaves the root's weights gathered
        with trainer.attach(tmp_path, clip_grad_norm=0.05) as guard:
            trainer.guarded(guard, 3)
            evaluate(trainer)
            with Collectives() as collectives:
                guard.snapshot()
            runs = []
            for _ in range(3):
                trainer.step = 3
                runs.append(([d.signals["loss"] for d in trainer.guarded(guard, 3)], trainer.weights()))
                evaluate(trainer)
                guard.rollback()
        return runs, collectives.seen, whole

    for runs, collectives, whole in run_ranks(2, train):
        for losses, weights in runs[1:]:
            assert losses == runs[0][0] and differing(weights, runs[0][1]) == []
        assert collectives == []
        weights_and_moments = 3 * 4 * whole
        assert 0.5 < journal(tmp_path)[0]["snapshot_bytes"] / weights_and_moments < 0.55
