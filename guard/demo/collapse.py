"""A run that fails by itself: a post-norm transformer whose warm-up climbs to too high a rate.

It learns for some forty steps and then diverges for good, although its gradients are clipped.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common.recipe import DelayedScaling

from fp8guard.demo import text
from fp8guard.demo.training import autocast

STEPS, WARM_UP, PEAK_LR = 140, 100, 0.05
_WIDTH, _HEADS, _DEPTH, _VOCABULARY, _ROWS = 64, 2, 2, 128, 8


def _projection(inputs: int, outputs: int) -> nn.Module:
    layer: nn.Module = te.Linear(
        inputs, outputs, bias=False, init_method=lambda weight: nn.init.normal_(weight, std=inputs**-0.5 / 2)
    )
    return layer


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = _projection(_WIDTH, 3 * _WIDTH), _projection(_WIDTH, _WIDTH)
        self.up, self.down = _projection(_WIDTH, 4 * _WIDTH), _projection(2 * _WIDTH, _WIDTH)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = self.attention_norm(x + self.out(mixed.transpose(1, 2).flatten(2)))
        gate, value = self.up(x).chunk(2, -1)
        output: Tensor = self.mlp_norm(x + self.down(F.silu(gate) * value))
        return output


class PostNormTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.1 * torch.randn(_VOCABULARY, _WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(text.CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(_Block() for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Parameter(torch.randn(_VOCABULARY, _WIDTH) * _WIDTH**-0.5 / 2)
        if torch.cuda.is_available():
            self.cuda()

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.head.device)
        x = self.norm(self.blocks(F.embedding(batch[:, :-1], self.tokens) + self.positions))
        return F.cross_entropy(F.linear(x, self.head).flatten(0, 1), batch[:, 1:].flatten())


def _repeating(batch: Tensor) -> Tensor:
    """Each row repeats its first two bytes, so that even a model this small depends on its attention."""
    return batch[:, torch.from_numpy(np.arange(batch.shape[1]) % 2)] % _VOCABULARY


class CollapsingRun:
    """Used like `fp8guard.demo.training.Run`."""

    def __init__(self, seed: int = 0, peak_lr: float = PEAK_LR) -> None:
        torch.manual_seed(seed)
        self.seed, self.peak_lr, self.step = seed, peak_lr, 0
        self.recipe = DelayedScaling()
        self.model = PostNormTransformer()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), peak_lr, weight_decay=0, foreach=True)

    def rate(self) -> float:
        """A linear warm-up, then a cosine decay to a tenth."""
        if self.step < WARM_UP:
            return self.peak_lr * (self.step + 1) / WARM_UP
        return self.peak_lr * (0.55 + 0.45 * math.cos(math.pi * (self.step - WARM_UP) / (STEPS - WARM_UP)))

    def loss(self) -> Tensor:
        """Of this step's batch."""
        return self._loss(text.training_batch(self.seed, self.step)[:_ROWS])

    def _loss(self, batch: Tensor) -> Tensor:
        with autocast(self.recipe):
            loss: Tensor = self.model(_repeating(batch))
        return loss

    def train(self, until: int, update: Callable[[Tensor], object]) -> None:
        while self.step < until:
            self.optimizer.param_groups[0]["lr"] = self.rate()
            loss = self.loss()
            loss.backward()
            update(loss)
            self.step += 1

    def validation_loss(self) -> float:
        with torch.no_grad():
            return self._loss(torch.cat(text.validation_batches())).item()
