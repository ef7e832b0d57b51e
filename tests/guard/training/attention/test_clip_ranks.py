"""On several ranks the clip is agreed, so that shards fit together and replicas stay equal."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8guard
from tests.support import attention
from tests.support.attention import CLIP_FROM_STEP_3
from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions


def replicated(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model, mesh=None, dtype=None):
    how = {"mesh": mesh or init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(dtype)}
    for part in (*model.layers, model):
        fully_shard(part, **how)
    return model


def sharded_compiled_blocks(model):
    for layer in model.layers:
        layer.compile(backend="eager", fullgraph=True)
    return sharded(model, dtype=torch.bfloat16)


def compiled_sharded(model):
    return torch.compile(sharded(model), backend="eager")


def split(model, mesh=None):
    plan = {f"into.{at}": ColwiseParallel() for at in range(3)} | {"back": RowwiseParallel()}
    for layer in model.layers:
        parallelize_module(layer.mixer, mesh or init_device_mesh("cpu", (2,)), plan)
    return model


def split_and_sharded(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return sharded(split(model, mesh["tp"]), mesh["dp"])


@pytest.mark.parametrize(
    "layout", [replicated, sharded, sharded_compiled_blocks, compiled_sharded, split, split_and_sharded]
)
def test_all_ranks_scale_the_one_head_alike(tmp_path, run_dir, layout):
    (rules := tmp_path / "rules.yaml").write_text(CLIP_FROM_STEP_3)

    def whole(weight):
        return (weight.full_tensor() if hasattr(weight, "placements") else weight).detach().clone()

    def train(rank):
        torch.manual_seed(0)
        plain = attention.own(depth=2, layout="separate")
        plain.layers[0].drop.p = 0
        model, queries = layout(plain), plain.layers[0].mixer.into[0]
        optimizer = torch.optim.AdamW(model.parameters(), 0.0, foreach=False)
        batch = {split: 0, split_and_sharded: rank // 2}.get(layout, rank)
        with fp8guard.attach(model, optimizer, rules=rules, run_dir=run_dir, expect_fp8=False) as guard:
            for step in range(6):
                if step == 2:
                    grown = whole(queries.weight)
                    grown[2 * attention.HEAD : 3 * attention.HEAD] *= 400
                    if hasattr(queries.weight, "placements"):
                        grown = distribute_tensor(
                            grown, queries.weight.device_mesh, queries.weight.placements
                        )
                    queries.weight.data.copy_(grown)
                    before = {name: whole(weight) for name, weight in plain.named_parameters()}
                (loss := attention.loss_of(model, batch)).backward()
                guard.step(loss)
        return before, {name: whole(weight) for name, weight in plain.named_parameters()}

    (before, after), *others = run_ranks(4 if layout is split_and_sharded else 2, train)
    assert all(differing(after, theirs) == [] for _, theirs in others)
    assert differing(before, after) == [
        f"layers.0.mixer.into.{at}.{key}" for at in "01" for key in ("bias", "weight")
    ]
    keys = "layers.0.mixer.into.1.weight"
    assert (before[keys] != after[keys]).any(1).nonzero().flatten().tolist() == list(range(32, 48))
    clipped = attention.own(depth=2, layout="separate")
    clipped.load_state_dict(after)
    batches = range(1 if layout is split else 2)
    assert max(attention.true_logits(clipped, index)[2] for index in batches) == pytest.approx(50, rel=0.03)
    assert [rule for _, rule, _ in interventions(run_dir)] == ["start"]
