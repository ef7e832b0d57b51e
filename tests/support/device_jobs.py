"""Small jobs of each kind that the guard watches, placed on the simulated device."""

import torch
from torch import nn

from tests.support.learners import Block, Learner, Mixture, te_linear
from tests.support.recipes import converted, te_recipe
from tests.support.toys import WIDTH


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
    "torchao": lambda: (None, lambda: converted(Block(nn.Linear))),
    "bf16": lambda: (None, None),
    "router": lambda: (None, _Routed),
}


class DeviceJob(Learner):
    def __init__(self, device, kind):
        super().__init__(*KINDS[kind](), prepare=nn.Module.bfloat16 if kind == "bf16" else None)
        self.gain = 1.0  # of the loss
        self.expect_fp8 = kind not in ("bf16", "router")
        device.place(self.model)

    def loss(self, index=None):
        return super().loss(index) * self.gain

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
