"""One tiny model of real TE modules, spread over two gloo ranks in each of the usual ways."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils._python_dispatch import TorchDispatchMode
from transformer_engine.common.recipe import DelayedScaling

import fp8guard.hooks.te.adapter  # here once, rather than in every rank
import fp8guard.training.builder
from fp8guard.hooks.storage import plain_parts

WIDTH, ROWS, CLASSES = 32, 64, 8


def autocast(recipe, group=None):
    if hasattr(te, "autocast"):
        return te.autocast(recipe=recipe, amax_reduction_group=group)
    return te.fp8_autocast(fp8_recipe=recipe, fp8_group=group)


def alone():
    """A process group of this rank only."""
    return [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]


def batch(step, part=0):
    """Noisy classification, so that the loss has a floor and noise like a real one's."""
    teacher = torch.randn(WIDTH, CLASSES, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + 16 * step + part)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    return x, (x @ teacher + 4 * torch.randn(ROWS, CLASSES, generator=generator)).argmax(-1)


class Block(torch.nn.Module):
    def __init__(self, up=None, down=None):
        super().__init__()
        self.up = te.Linear(WIDTH, 2 * WIDTH, **(up or {}))
        self.down = te.Linear(2 * WIDTH, WIDTH, **(down or {}))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Net(torch.nn.Module):
    def __init__(self, block=None):
        super().__init__()
        self.block = block or Block()
        self.head = torch.nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.block(x))


class Trainer:
    """What the layouts have in common."""

    bad_rank, bad_layer = 1, "block.up"  # where the tests plant a fault
    replicated = ()  # prefixes of the parameters that must be equal on both ranks

    def __init__(self, rank, recipe=None):
        torch.manual_seed(0)
        self.rank, self.step, self.amax_group = rank, 0, None
        self.recipe = recipe or DelayedScaling(amax_history_len=16)
        self.net = self.build()
        self.model = self.wrap(self.net)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, foreach=False)

    def build(self):
        return Net()

    def wrap(self, net):
        return net

    def placed(self, device):
        """On the simulated device. Batches, and what a stage receives from its neighbours, arrive there."""

        def place_gradient(_module, _args, output):
            output.register_hook(device.place)

        device.place(self.model)
        self.net.register_forward_pre_hook(lambda _, args: device.place(*args))
        self.net.register_forward_hook(place_gradient)
        return self

    def loss(self, step):
        x, labels = batch(step, self.rank)
        with autocast(self.recipe, self.amax_group):
            return F.cross_entropy(self.model(x), labels)

    def run(self, step):
        """Forward and backward. Returns the loss, if this rank has one."""
        loss = self.loss(step)
        loss.backward()
        return loss.detach()

    def backward(self):
        self.step += 1
        return self.run(self.step - 1)

    def sum_replicated_gradients(self):
        for name, parameter in self.net.named_parameters():
            if name.startswith(self.replicated):
                dist.all_reduce(parameter.grad)

    def plain(self, steps, clip=None):
        for _ in range(steps):
            self.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def attach(self, run_dir, **options):
        return fp8guard.attach(self.model, self.optimizer, run_dir=run_dir, **options)

    def guarded(self, guard, steps, replay=False):
        again = (lambda: self.run(self.step - 1)) if replay else None
        return [guard.step(self.backward(), replay=again) for _ in range(steps)]

    def weights(self):
        """Copies of this rank's shards."""
        return {name: plain_parts(p)[""].clone() for name, p in self.net.named_parameters()}

    def replicas(self):
        return {name: tensor for name, tensor in self.weights().items() if name.startswith(self.replicated)}

    def whole_gradient_norm(self):
        """Worked out from what the test knows about the layout."""
        squares = torch.zeros((), dtype=torch.float64)
        for name, parameter in self.net.named_parameters():
            copies = 2 if name.startswith(self.replicated) else 1
            squares += plain_parts(parameter.grad)[""].double().square().sum() / copies
        dist.all_reduce(squares)
        return float(squares.sqrt())

    @contextlib.contextmanager
    def fault(self, kind):
        """On the bad rank alone."""
        with contextlib.ExitStack() as stack:
            if self.rank == self.bad_rank:
                layer = self.net.get_submodule(self.bad_layer)
                if kind == "bit":
                    plain_parts(layer.weight)[""].view(torch.int32)[0, 0] ^= 1 << 30
                else:
                    stack.enter_context(layer.register_forward_pre_hook(_INPUT_FAULTS[kind]))
            yield


def _one_nan(_, args):
    spoilt = torch.zeros_like(args[0])
    spoilt[0, 0] = torch.nan
    return (args[0] + spoilt, *args[1:])


_INPUT_FAULTS = {"nan": _one_nan, "overflow": lambda _, args: (args[0] * 1000, *args[1:])}


class DataParallel(Trainer):
    replicated = ("",)

    def wrap(self, net):
        return torch.nn.parallel.DistributedDataParallel(net)


class FullySharded(Trainer):
    def wrap(self, net):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(net.block, mesh=mesh)
        return fully_shard(net, mesh=mesh)


class TensorParallel(Trainer):
    """TE's own column- and row-parallel layers. Each rank has half of the sequence outside them."""

    replicated = ("head.", "block.down.bias")

    def build(self):
        split = {"tp_group": dist.group.WORLD, "tp_size": 2, "sequence_parallel": True}
        torch.manual_seed(1 + self.rank)
        block = Block({"parallel_mode": "column", **split}, {"parallel_mode": "row", **split})
        torch.manual_seed(0)
        return Net(block)

    def run(self, step):
        loss = super().run(step)
        self.sum_replicated_gradients()
        return loss


class Stage(torch.nn.ModuleDict):
    def forward(self, x):
        with autocast(self.recipe, self.amax_group):
            for module in self.values():
                x = module(x)
        return x


class Pipeline(Trainer):
    """torch.distributed.pipelining, with two micro-batches. Only the last stage has a loss."""

    bad_rank, bad_layer = 0, "first.up"

    def build(self):
        torch.manual_seed(self.rank)
        head = torch.nn.Linear(WIDTH, CLASSES)
        net = Stage({"second": Block(), "head": head} if self.rank else {"first": Block()})
        net.recipe, net.amax_group = self.recipe, alone()
        x = torch.empty(ROWS // 2, WIDTH, requires_grad=bool(self.rank))
        y = torch.empty(ROWS // 2, CLASSES if self.rank else WIDTH, requires_grad=True)
        stage = PipelineStage(net, self.rank, 2, torch.device("cpu"), input_args=x, output_args=y)
        self.schedule = Schedule1F1B(stage, 2, loss_fn=F.cross_entropy)
        return net

    def run(self, step):
        x, labels = batch(step)
        if self.rank == 0:
            self.schedule.step(x)
            return None
        losses = []
        self.schedule.step(target=labels, losses=losses)
        return torch.stack(losses).mean().detach()


class Mixture(torch.nn.Module):
    """Half of each rank's tokens go to each expert."""

    def __init__(self, rank):
        super().__init__()
        self.dense = te.Linear(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, CLASSES)
        torch.manual_seed(1 + rank)
        self.experts = torch.nn.ModuleDict({str(rank): Block()})

    def forward(self, x):
        x = x + self.dense(x)
        (expert,) = self.experts.values()
        theirs = expert(differentiable.all_to_all_single(torch.empty_like(x), x))
        return self.head(differentiable.all_to_all_single(torch.empty_like(x), theirs))


class ExpertParallel(Trainer):
    bad_layer = "experts.1.up"
    replicated = ("dense.", "head.")

    def build(self):
        return Mixture(self.rank)

    def run(self, step):
        loss = super().run(step)
        self.sum_replicated_gradients()
        return loss


LAYOUTS = [DataParallel, FullySharded, TensorParallel, Pipeline, ExpertParallel]


class Collectives(TorchDispatchMode):
    """Every collective that reaches torch's dispatcher, with the sizes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented  # DTensor goes first, and its collectives then come here
        name = str(function)
        if "c10d" in function.namespace and "wait" not in name and "wrap" not in name:
            leaves = torch.utils._pytree.tree_leaves(args)
            self.seen.append((name, max(leaf.nbytes for leaf in leaves if torch.is_tensor(leaf))))
        return function(*args, **(kwargs or {}))


def on_host(name):
    """Ranks that claim hosts of their own, so that a test can tell which one the journal names."""
    return mock.patch("socket.gethostname", return_value=name)
