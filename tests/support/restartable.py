"""A whole training script that can be killed and started again, on one rank or several.

It has every kind of state that a restart could lose. Under torchrun:

    torchrun --nproc-per-node 2 --max-restarts 1 -m tests.support.restartable FOLDER
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

import fp8guard
from fp8guard.hooks import reference

reference.install()

import fp8guard.hooks.te.adapter  # noqa: E402  here once, rather than in every rank
import fp8guard.rules.loader  # noqa: E402
import fp8guard.training.builder  # noqa: E402
import fp8guard.training.checkpoint.loading  # noqa: E402
from fp8guard.hooks.storage import plain_parts  # noqa: E402
from tests.support.toys import WIDTH, Net, Toy, autocast  # noqa: E402

EPOCHS, BATCHES, ROWS = 3, 6, 16
STEPS = EPOCHS * BATCHES
RULES = """
rules:
  - {name: nan, when: nonfinite, action: skip}
  - {name: rest, when: step == 5, layers: [normed], action: bf16, bf16: {steps: 8}}
  - {name: slow, when: step == 7, action: lr, lr: {factor: 0.3, steps: 4, ramp: 4}}
"""


def light_net():
    """For the tests that start many processes: one layer that stays in FP8, and one that leaves it."""
    net = Net()
    net.normed, net.mlp = type(net.first)(WIDTH, WIDTH, bias=False), torch.nn.Linear(WIDTH, WIDTH, bias=False)
    return net


class Script(Toy):
    def __init__(self, folder, layout=None, seed=0):
        super().__init__(seed, model=light_net if layout else Net)
        self.folder, self.run_dir = folder, folder / "run"
        self.rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.net = self.model
        if layout == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(self.net)
        elif layout == "fsdp":
            mesh = init_device_mesh("cpu", (size,))
            fully_shard(self.net.mlp, mesh=mesh)
            fully_shard(self.net, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: np.cos(step / 40))
        rows = torch.randn(size * BATCHES * ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
        data = torch.utils.data.TensorDataset(rows, rows[:, :8].argmax(-1))
        sampler = torch.utils.data.DistributedSampler(data, size, self.rank)
        self.loader = StatefulDataLoader(data, ROWS, sampler=sampler)
        torch.manual_seed(seed + 100 + self.rank)  # each rank has dropout of its own

    def attach(self, **options):
        (rules := self.folder / f"rules-{self.rank}.yaml").write_text(RULES)
        options = {"checkpoint_every": 4, "clip_grad_norm": 1.0, "scheduler": self.scheduler, **options}
        return fp8guard.attach(self.model, self.optimizer, rules, self.run_dir, **options)

    def train(self, guard, until=STEPS, before_step=lambda step: None, after_step=lambda steps: None):
        for x, labels in guard.batches(self.loader, epochs=EPOCHS):
            if guard.steps == until:
                break  # with a batch drawn that no step has used
            before_step(guard.steps)
            with autocast(self.recipe):
                loss = torch.nn.functional.cross_entropy(self.model(x), labels)
            (loss * (np.nan if guard.steps == 10 else 1)).backward()
            guard.step(loss)
            after_step(guard.steps)

    def run(self, **arguments):
        """Returns the step that it began at, and this rank's state at the end."""
        with self.attach() as guard:
            start = guard.resume()
            self.train(guard, **arguments)
        return start, {name: plain_parts(tensor)[""].clone() for name, tensor in self.state().items()}

    def whole(self):
        """The weights and the optimizer state, gathered."""
        found = {name.removeprefix("module."): tensor for name, tensor in self.learned().items()}
        return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in found.items()}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun keeps its store over a restart, and gloo would find the dead ranks' addresses there.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
    doomed = attempt == "0" and rank == 1
    result = Script(folder, "ddp").run(before_step=lambda step: doomed and step == 14 and die())
    torch.save(result, folder / f"result-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
