"""A tiny model of real TE modules, and the loops that the guard's tests compare."""

import json

import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

WIDTH = 32


def autocast(recipe=None, enabled=True):
    if hasattr(te, "autocast"):
        return te.autocast(enabled=enabled, recipe=recipe)
    return te.fp8_autocast(enabled=enabled, fp8_recipe=recipe)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = te.Linear(WIDTH, WIDTH)
        self.normed = te.LayerNormLinear(WIDTH, WIDTH)
        self.mlp = te.LayerNormMLP(WIDTH, 2 * WIDTH)
        self.dropout = torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(WIDTH, 8, device=self.first.weight.device)
        self.register_buffer("passes", torch.zeros((), device=self.first.weight.device))

    def forward(self, x):
        self.passes += 1
        x = x + self.first(x)
        x = x + self.dropout(self.normed(x))
        return self.head(x + self.mlp(x))


class Toy:
    """Noisy classification, so that the loss has a floor and step-to-step noise like a real one's."""

    def __init__(self, seed=0, recipe=None, model=Net, lr=3e-3):
        torch.manual_seed(seed)
        self.model = model()
        self.device = next(self.model.parameters()).device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr, foreach=True)
        self.recipe = recipe or DelayedScaling(amax_history_len=64)
        self.teacher = torch.randn(WIDTH, 8)
        self.seed, self.step = seed, 0

    def batch(self, index):
        generator = torch.Generator().manual_seed(1000 * self.seed + index)
        x = torch.randn(64, WIDTH, generator=generator)
        labels = (x @ self.teacher + 4 * torch.randn(64, 8, generator=generator)).argmax(-1)
        return x.to(self.device), labels.to(self.device)

    def loss(self, index=None):
        x, labels = self.batch(self.step if index is None else index)
        with autocast(self.recipe):
            return torch.nn.functional.cross_entropy(self.model(x), labels)

    def backward(self, index=None):
        loss = self.loss(index)
        loss.backward()
        self.step += 1
        return loss

    def plain(self, steps, clip=1.0):
        for _ in range(steps):
            self.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def guarded(self, guard, steps, replay=False):
        def once():
            index = self.step
            return guard.step(self.backward(), replay=(lambda: self.loss(index)) if replay else None)

        return [once() for _ in range(steps)]

    def learned(self):
        """Copies of the weights and the optimizer state."""
        found = dict(self.model.named_parameters())
        for name, parameter in list(found.items()):
            found |= {
                f"{name}/{key}": value for key, value in self.optimizer.state.get(parameter, {}).items()
            }
        return {name: tensor.detach().clone() for name, tensor in found.items()}

    def state(self):
        """Copies of all that decides the next step."""
        found = self.learned() | {"rng": torch.get_rng_state()}
        found |= {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        for name, module in self.model.named_modules():
            for key in ("scaling_fwd", "scaling_bwd"):
                if hasattr(state := getattr(module, "fp8_meta", {}).get(key), "amax_history"):
                    found[f"{name}/{key}/scale"] = state.scale.clone()
                    found[f"{name}/{key}/history"] = state.amax_history.clone()
        return found


def differing(a, b):
    """The names of the tensors that are not equal bit for bit."""

    def bits(tensor):
        return tensor.contiguous().reshape(-1).view(torch.uint8)

    return sorted(
        n for n in a.keys() | b.keys() if n not in a or n not in b or not torch.equal(bits(a[n]), bits(b[n]))
    )


def journal(run_dir):
    return [json.loads(line) for line in (run_dir / "events.jsonl").read_text().splitlines()]


def interventions(run_dir):
    return [(event["step"], event["rule"], event["action"]) for event in journal(run_dir) if event["action"]]
