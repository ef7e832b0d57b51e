"""Small jobs of each kind that the guard watches, on a real GPU or the simulated one."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.learners import Block, Learner, Mixture, te_linear
from tests.support.recipes import converted, te_recipe
from tests.support.toys import WIDTH, autocast


class RealDevice:
    """What the tests need of the simulated device, from CUDA."""

    def __init__(self):
        torch.cuda.init()
        self.generator = torch.cuda.default_generators[torch.cuda.current_device()]

    def place(self, thing):
        return thing.cuda()

    def holds(self, tensor):
        return tensor.is_cuda


def has_fp8():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


class _Experts(nn.Module):
    """In the form that Hugging Face gives them: one parameter, and the routing as a device tensor."""

    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, WIDTH, WIDTH) / WIDTH)

    def forward(self, x, top_k_index):
        return torch.einsum("ti,tkoi->to", x, self.weight[top_k_index])


class _Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), _Experts(4)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        return x + (weights[:, :1] * self.experts(tokens, chosen)).view_as(x)


def _te(recipe, block=lambda: Block(te_linear)):
    return lambda: (te_recipe(recipe), block)


# Each gives a recipe of TE's or None, and what makes the model's one block. `Block` has attention.
KINDS = {
    "delayed": _te("delayed"),
    "current": _te("current"),
    "block": _te("block"),
    "2 experts": _te("current", lambda: Mixture([64] * 2)),
    "8 experts": _te("current", lambda: Mixture([16] * 8)),
    "16 experts": _te("current", lambda: Mixture([8] * 16)),
    "torchao": lambda: (None, lambda: converted(Block(nn.Linear), emulate=not has_fp8())),
    "bf16": lambda: (None, None),
    "router": lambda: (None, _Routed),
}


class DeviceJob(Learner):
    def __init__(self, device, kind, wrap=None, rank=0):
        """`wrap` spreads the model over ranks, each of which has its own data."""

        def prepare(model):
            device.place(model.bfloat16() if kind == "bf16" else model)
            self.forward = wrap(model) if wrap else model

        super().__init__(*KINDS[kind](), prepare=prepare)
        self.device, self.rank = device, rank
        self.gain = 1.0  # of the loss
        self.expect_fp8 = kind not in ("bf16", "router")

    def loss(self):
        tokens = self.device.place(self.tokens(1000 * self.rank + self.step))
        with autocast(self.recipe) if self.recipe else contextlib.nullcontext():
            logits = self.forward(tokens[:, :-1])
        return self.gain * F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def guarded(self, guard, micro_batches=1, replay=False):
        """One step."""
        for _ in range(micro_batches):
            loss = self.loss()
            (loss / micro_batches).backward()
            guard.observe(loss)
        decision = guard.step(replay=self.loss if replay else None)
        self.step += 1
        return decision

    def state(self):
        """The live tensors that belong on the device, by name."""
        found = dict(self.model.named_parameters())
        for name, parameter in list(found.items()):
            moments = self.optimizer.state.get(parameter, {})
            found |= {f"{name}/{key}": value for key, value in moments.items() if key != "step"}
        for name, module in self.model.named_modules():
            for key, scaling in getattr(module, "fp8_meta", {}).items():
                if hasattr(scaling, "amax_history"):
                    found |= {f"{name}/{key}": scaling.scale, f"{name}/{key}/history": scaling.amax_history}
        return found
