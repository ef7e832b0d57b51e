"""Mixed layouts: each gradient counts once in the norm, and each layer once in the run directory."""

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fp8guard
from fp8guard.record import RunReader
from tests.support.parallel import WIDTH, Collectives, Trainer, alone
from tests.support.processes import run_ranks


def seeded(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def clipped(model, run_dir):
    """The norm that the guard reports, and how many collectives it takes to clip by it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    with fp8guard.attach(model, optimizer, run_dir=run_dir, clip_grad_norm=1, expect_fp8=False) as guard:
        with Collectives() as collectives:
            decision = guard.decide(1.0)
        guard.finish(decision)
    return decision.signals["grad_norm"], len(collectives.seen)


def test_four_ranks_of_several_meshes_and_plain_tensors(tmp_path):
    def train(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        ways = {
            "both": (mesh, [Shard(0), Shard(1)]),
            "hybrid": (mesh, [Replicate(), Shard(0)]),
            "one_axis": (mesh["tp"], [Shard(0)]),
            "partial": (mesh["tp"], [Replicate()]),
        }
        model, whole = torch.nn.ParameterDict(), {}
        for seed, name in enumerate([*ways, "plain"]):
            weight, whole[name] = seeded(seed, 5, 4), seeded(10 + seed, 5, 4)
            model[name] = distribute_tensor(weight, *ways[name]) if name in ways else weight
            model[name].grad = (
                distribute_tensor(whole[name], *ways[name]) if name in ways else whole[name] + 0
            )
        model["partial"].grad = DTensor.from_local(whole["partial"] / 2, mesh["tp"], [Partial()])
        norm, _ = clipped(model, tmp_path)
        expected = float(torch.nn.utils.get_total_norm(list(whole.values())))
        for name, parameter in model.items():
            grad = parameter.grad.full_tensor() if name in ways else parameter.grad
            torch.testing.assert_close(grad, whole[name] / expected)
        return norm / expected

    assert run_ranks(4, train) == [pytest.approx(1)] * 4


def test_replicated_stages_whose_layers_have_the_same_names(tmp_path):
    def stage(index):
        torch.manual_seed(index)
        model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))
        torch.nn.init.zeros_(model[1].bias)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        return model

    expected = torch.nn.utils.get_total_norm([p.grad for index in (0, 1) for p in stage(index).parameters()])
    found = run_ranks(4, lambda rank: clipped(stage(rank // 2), tmp_path))
    assert found == [(pytest.approx(float(expected)), 1)] * 4


def test_replicas_that_are_made_equal_only_after_attach(tmp_path):
    def train(rank):
        torch.manual_seed(rank)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        with fp8guard.attach(model, optimizer, run_dir=tmp_path, clip_grad_norm=1, expect_fp8=False) as guard:
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            wrapped(torch.randn(8, 4)).sum().backward()
            twin = [torch.nn.Parameter(parameter.detach()) for parameter in model.parameters()]
            for copy, parameter in zip(twin, model.parameters(), strict=True):
                copy.grad = parameter.grad.clone()
            norm = torch.nn.utils.clip_grad_norm_(twin, 1)
            return guard.decide(1.0).signals["grad_norm"] / float(norm), twin[0].grad.equal(model.weight.grad)

    assert run_ranks(2, train) == [(pytest.approx(1), True)] * 2


class Wide(Trainer):
    """Eight layers on every rank, and one expert on each."""

    def build(self):
        self.amax_group = alone()
        layers = {f"dense{index}": te.Linear(WIDTH, WIDTH) for index in range(8)}
        net = torch.nn.Sequential()
        for name, layer in (layers | {f"expert{self.rank}": te.Linear(WIDTH, WIDTH)}).items():
            net.add_module(name, layer)
        return net


def test_the_run_directory_does_not_grow_as_ranks_times_layers(tmp_path):
    def train(rank):
        trainer = Wide(rank)
        with trainer.attach(tmp_path / str(dist.get_world_size())) as guard:
            return trainer.guarded(guard, 6)[-1].signals["fp8_layers"]

    def tensor_bytes(ranks):
        return sum(
            path.stat().st_size for path in (tmp_path / f"{ranks}/tensors").rglob("*") if path.is_file()
        )

    assert run_ranks(1, train) == [9] and run_ranks(4, train) == [12] * 4
    assert len(RunReader(tmp_path / "4").tensors()) == 12 * 3
    assert tensor_bytes(4) < 2.5 * tensor_bytes(1)  # a third more layers, and three more files' headers
