"""A run that fails quietly: at too high a rate its attention logits grow into the thousands, and it stalls.

Nothing overflows, and the loss never jumps. Each head just comes to look at one token and stops learning.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common.recipe import DelayedScaling

from fp8guard.demo import text
from fp8guard.demo.training import autocast

STEPS, WARM_UP, PEAK_LR = 200, 20, 0.12
_WIDTH, _DEPTH, _VOCABULARY, _ROWS = 64, 2, 256, 8


def _rotated(x: Tensor) -> Tensor:
    """Rotary position embeddings."""
    positions, pairs = (torch.arange(size, device=x.device) for size in (text.CONTEXT, _WIDTH // 2))
    angles, (a, b) = torch.outer(positions, 1e4 ** (-pairs / len(pairs))), x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


class _Block(nn.Module):
    """It has a single head."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = te.Linear(_WIDTH, 3 * _WIDTH, bias=False), te.Linear(_WIDTH, _WIDTH, bias=False)
        self.up, self.down = te.Linear(_WIDTH, 2 * _WIDTH, bias=False), te.Linear(_WIDTH, _WIDTH, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x))[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True)
        x = x + self.out(mixed[:, 0])
        gate, value = self.up(self.mlp_norm(x)).chunk(2, -1)
        output: Tensor = x + self.down(F.silu(gate) * value)
        return output


class RotaryTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_DEPTH)))
        self.norm, self.head = nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)
        if torch.cuda.is_available():
            self.cuda()

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.head.weight.device)
        x = self.norm(self.blocks(self.tokens(batch[:, :-1])))
        return F.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())


class StallingRun:
    """Used like `fp8guard.demo.training.Run`."""

    def __init__(self, seed: int = 0, peak_lr: float = PEAK_LR) -> None:
        torch.manual_seed(seed)
        self.seed, self.peak_lr, self.step = seed, peak_lr, 0
        self.recipe, self.model = DelayedScaling(), RotaryTransformer()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), peak_lr, (0.9, 0.95), weight_decay=0.1, foreach=True
        )

    def _loss(self, batch: Tensor) -> Tensor:
        with autocast(self.recipe):
            loss: Tensor = self.model(batch)
        return loss

    def train(self, until: int, update: Callable[[Tensor], object]) -> None:
        while self.step < until:
            share = min((self.step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * self.step / STEPS))
            self.optimizer.param_groups[0]["lr"] = share * self.peak_lr
            loss = self._loss(text.training_batch(self.seed, self.step)[:_ROWS])
            loss.backward()
            update(loss)
            self.step += 1

    def validation_loss(self) -> float:
        with torch.no_grad():
            return self._loss(torch.cat(text.validation_batches())).item()
