"""The training loop, and the unguarded ways to end a step that the guard is compared with."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.common.recipe import DelayedScaling

from fp8guard.demo import text
from fp8guard.demo.faults import Fault
from fp8guard.demo.model import ByteTransformer

LR, CLIP = 5e-3, 1.0


def autocast(recipe: Any) -> Any:
    return te.autocast(recipe=recipe) if hasattr(te, "autocast") else te.fp8_autocast(fp8_recipe=recipe)


class Trainable(Protocol):
    @property
    def model(self) -> torch.nn.Module: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def train(self, until: int, update: Callable[[Tensor], object]) -> None: ...

    def validation_loss(self) -> float: ...


class Run:
    """A model, its optimizer and its data. `update` ends each step, as `guard.step` does:

    run = Run(seed=0, faults=[WeightFlip(step=50)])
    with fp8guard.attach(run.model, run.optimizer, clip_grad_norm=CLIP, run_dir=path) as guard:
        run.train(100, guard.step)
        print(run.validation_loss())
    """

    def __init__(
        self, seed: int = 0, faults: Iterable[Fault] = (), recipe: Any = None, lr: float = LR
    ) -> None:
        torch.manual_seed(seed)
        self.seed, self.faults, self.lr = seed, list(faults), lr
        self.recipe = recipe or DelayedScaling()
        self.model = ByteTransformer()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr, betas=(0.9, 0.95), foreach=True)
        self.step = 0

    def batch(self) -> Tensor:
        return text.training_batch(self.seed, self.step)

    def loss(self, batch: Tensor) -> Tensor:
        with autocast(self.recipe):
            loss: Tensor = self.model(batch)
        return loss

    def train(self, until: int, update: Callable[[Tensor], object]) -> None:
        """Train up to step number `until`. Steps lost to a rollback are not made up."""
        while self.step < until:
            for group in self.optimizer.param_groups:
                group["lr"] = self.lr
            for fault in self.faults:
                fault.before_step(self)
            loss = self.loss(self.batch())
            loss.backward()
            update(loss)
            self.step += 1

    def validation_loss(self) -> float:
        """On held-out text, in the precision that each layer now trains in."""
        with torch.no_grad():
            return torch.stack([self.loss(batch) for batch in text.validation_batches()]).mean().item()


class ClipAndSkip:
    """Common practice: clip the gradient norm, and skip a step that is not finite."""

    def __init__(self, run: Trainable) -> None:
        self.run = run

    def __call__(self, loss: Tensor) -> None:
        norm = torch.nn.utils.clip_grad_norm_(self.run.model.parameters(), CLIP)
        if self.accepts(loss.item(), norm.item()):
            self.run.optimizer.step()
        self.run.optimizer.zero_grad()

    def accepts(self, loss: float, norm: float) -> bool:
        return math.isfinite(loss) and math.isfinite(norm)


class SigmaSkip(ClipAndSkip):
    """OLMo's rule: also skip a step whose loss or gradient norm is 6 sigma above the last 128."""

    def __init__(self, run: Trainable) -> None:
        super().__init__(run)
        self.history: deque[tuple[float, float]] = deque(maxlen=128)

    def accepts(self, loss: float, norm: float) -> bool:
        if not super().accepts(loss, norm):
            return False
        usual = len(self.history) < 64 or all(
            value <= statistics.fmean(past) + 6 * statistics.stdev(past)
            for value, past in zip((loss, norm), zip(*self.history, strict=True), strict=True)
        )
        self.history.append((loss, norm))
        return usual
