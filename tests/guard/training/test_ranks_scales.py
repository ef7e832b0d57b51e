"""TE's amax reduction: a switch to BF16 never leaves it waiting, and scales that should agree are checked."""

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

from tests.support.parallel import (
    WIDTH,
    Block,
    Collectives,
    DataParallel,
    ExpertParallel,
    Pipeline,
    TensorParallel,
    Trainer,
    alone,
)
from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions, journal

pytestmark = pytest.mark.te


def switching(tmp_path, layers, first=1):
    path = tmp_path / "rules.yaml"
    rule = f"name: out, when: step == {first}, layers: ['{layers}'], action: bf16, bf16: {{steps: 3}}"
    path.write_text(f"extends: default\nrules: [{{{rule}}}]")
    return {"rules": path, "run_dir": tmp_path / "run"}


class Named(torch.nn.ModuleDict):
    reentrant = None

    def forward(self, x):
        (block,) = self.values()
        if self.reentrant is None:
            return block(x)
        return te.checkpoint(block, x.requires_grad_(), use_reentrant=self.reentrant)


class OwnLayers(Trainer):
    """No layer in common, yet one amax reduction, which pairs the layers by position."""

    def build(self):
        torch.manual_seed(self.rank)
        return Named({f"part{self.rank}": Block()})


@pytest.mark.parametrize(
    ("layout", "layers", "fp8_layers"),
    [
        (DataParallel, "*", 0),
        (TensorParallel, "*.up", 1),
        (Pipeline, "first.*", 2),
        (ExpertParallel, "experts.1.*", 3),
    ],
)
def test_layers_leave_fp8_and_return(layout, layers, fp8_layers, tmp_path):
    options = switching(tmp_path, layers)

    def train(rank):
        trainer = layout(rank)
        with trainer.attach(**options) as guard:
            return [d.signals["fp8_layers"] for d in trainer.guarded(guard, 8)], trainer.replicas()

    (counts, replicas), (_, other_replicas) = run_ranks(2, train, group_timeout=20)
    assert counts[3] == fp8_layers < counts[0] == counts[-1]
    assert differing(replicas, other_replicas) == []
    assert [action for *_, action in interventions(options["run_dir"])] == ["bf16", "fp8"]


@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non-reentrant"])
def test_one_rank_wholly_in_bf16_still_joins_the_reduction(reentrant, tmp_path):
    options = switching(tmp_path, "part1.*")

    def train(rank):
        trainer, reductions = OwnLayers(rank), []
        trainer.net.reentrant = reentrant
        with trainer.attach(**options) as guard:
            for _ in range(7):
                with Collectives() as collectives:
                    loss = trainer.backward()
                reductions.append(collectives.seen)
                guard.step(loss)
        return reductions

    reductions, others = run_ranks(2, train, group_timeout=20)
    assert reductions == others == [reductions[0]] * 7 and len(reductions[0]) >= 2
    assert [action for *_, action in interventions(options["run_dir"])] == ["bf16", "fp8"]


def test_a_layer_that_is_in_bf16_before_its_first_fp8_forward(tmp_path):
    options = switching(tmp_path, "experts.1.up", first=0)

    def train(rank):
        trainer = ExpertParallel(rank)
        with trainer.attach(**options) as guard:
            trainer.model(torch.ones(16, WIDTH)).sum().backward()  # a warm-up outside FP8
            trainer.optimizer.zero_grad()
            guard.step(2.2)
            return [decision.signals["fp8_layers"] for decision in trainer.guarded(guard, 5)]

    counts, others = run_ranks(2, train, group_timeout=20)
    assert counts == others and (counts[0], counts[-1]) == (4, 5)


def test_tensor_parallelism_with_amax_reduced_over_the_wrong_group(tmp_path):
    """TransformerEngine issue 335: FP8 bytes are decoded with another rank's scale."""

    def train(rank):
        trainer, counts = TensorParallel(rank), []
        trainer.amax_group = alone()
        with trainer.attach(tmp_path) as guard:
            for _ in range(5):
                loss = trainer.backward()
                with Collectives() as collectives:
                    guard.step(loss)
                counts.append(len(collectives.seen))
        return counts

    assert run_ranks(2, train)[0][-1] == 1  # a lasting mismatch is not gathered on every step
    (event,) = (event for event in journal(tmp_path) if event["action"])
    assert (event["step"], event["rule"]) == (1, "scale-mismatch")
    assert set(event["tensors"]) == {"block.up/input", "block.down/grad_output"}


def test_a_history_that_differs_within_the_reduction_group_is_found_and_mended(tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("rules: [{name: apart, when: scale_mismatch, action: rescale}]")

    def train(rank):
        trainer = DataParallel(rank)
        with trainer.attach(tmp_path / "run", rules=rules) as guard:
            trainer.guarded(guard, 2)
            if rank == 1:
                trainer.net.block.down.fp8_meta["scaling_fwd"].amax_history[-1, 1] = 3.0
            trainer.guarded(guard, 6)
        return trainer.net.block.down.fp8_meta["scaling_fwd"].scale

    assert torch.equal(*run_ranks(2, train))
    assert interventions(tmp_path / "run")[0] == (3, "apart", "rescale")
    assert {tuple(e["tensors"]) for e in journal(tmp_path / "run") if e["action"]} == {("block.down/weight",)}
    assert interventions(tmp_path / "run")[-1][0] <= 4


class IdleExpert(Trainer):
    """Rank 1's second expert never gets a token."""

    def build(self):
        net = te.GroupedLinear(2, WIDTH, WIDTH)
        net.register_forward_pre_hook(lambda _, args: (args[0], [64, 0] if self.rank else [32, 32]))
        return net


@pytest.mark.parametrize(("layout", "reduce_amax"), [(DataParallel, False), (IdleExpert, True)])
def test_scales_that_need_not_agree_raise_no_alarm(layout, reduce_amax, tmp_path):
    def train(rank):
        trainer = layout(rank, DelayedScaling(reduce_amax=reduce_amax))
        with trainer.attach(tmp_path) as guard:
            return [decision.actions for decision in trainer.guarded(guard, 6)]

    assert run_ranks(2, train) == [[()] * 6] * 2


def test_a_stage_without_fp8_layers_votes_like_the_others(tmp_path):
    """Megatron-LM issues 912 and 1444: a reduction hung because one stage lacked the layers it was about."""

    class Uneven(OwnLayers):
        bad_layer = "part1.up"

        def build(self):
            self.amax_group = alone()
            return super().build() if self.rank else torch.nn.Linear(WIDTH, WIDTH)

    def train(rank):
        trainer = Uneven(rank)
        with trainer.attach(tmp_path) as guard:
            trainer.guarded(guard, 4)
            with trainer.fault("overflow"):
                return [decision.updated for decision in trainer.guarded(guard, 1)]

    assert run_ranks(2, train) == [[False], [False]]
    event = next(event for event in journal(tmp_path) if event["action"])
    assert (event["step"], event["rank"], event["layers"][0]) == (4, 1, "part1.up")
