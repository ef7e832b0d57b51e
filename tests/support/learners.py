"""A small transformer whose parts can be swapped, and a loop that keeps what the checks measured."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import nn

from fp8guard.record import RunReader
from tests.support.toys import WIDTH, autocast, journal

LENGTH, VOCABULARY = 8, 32


def te_linear(inputs, outputs):
    return te.Linear(inputs, outputs, init_method=lambda w: nn.init.normal_(w, std=inputs**-0.5))


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
        self.up, self.down = linear(WIDTH, 2 * WIDTH), linear(2 * WIDTH, WIDTH)
        self.activation = F.gelu

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        self.logit = (q[:2] @ k[:2].mT).detach().tril().abs().max() / q.shape[-1] ** 0.5
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.norm(x))))


class Transformer(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.tokens, self.block, self.head = (
            nn.Embedding(VOCABULARY, WIDTH),
            block,
            nn.Linear(WIDTH, VOCABULARY),
        )

    def forward(self, tokens):
        return self.head(F.layer_norm(self.block(self.tokens(tokens)), [WIDTH])).float()


def adamw(parameters, lr=3e-3):
    return torch.optim.AdamW(parameters, lr=lr, foreach=True)


class Learner:
    """Learns that a token is mostly the one before it plus one. With a recipe, its block is TE's."""

    def __init__(self, recipe=None, block=None, prepare=None, optimizer=adamw):
        torch.manual_seed(0)
        self.recipe, self.step = recipe, 0
        self.model = Transformer(block() if block else Block(te_linear if recipe else nn.Linear))
        if prepare:
            prepare(self.model)
        self.optimizer = optimizer(list(self.model.parameters()))

    def tokens(self, index):
        generator = torch.Generator().manual_seed(index)
        steps = torch.randint(1, 9, (16, LENGTH + 1), generator=generator)
        tokens = torch.where(steps < 7, 1, steps).cumsum(1) % VOCABULARY
        return (tokens + torch.randint(VOCABULARY, (16, 1), generator=generator)) % VOCABULARY

    def loss(self, index=None):
        tokens = self.tokens(self.step if index is None else index)
        with autocast(self.recipe) if self.recipe else contextlib.nullcontext():
            return F.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def backward(self):
        loss = self.loss()
        loss.backward()
        return loss

    def train(self, guard, steps, before=None, after=None, replay=False):
        for _ in range(steps):
            if before:
                before(self.step)
            loss = self.backward()
            if guard:
                guard.step(loss, replay=self.backward if replay else None)
            else:
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
            if after:
                after(self.step)
            self.step += 1


class Mixture(nn.Module):
    """Sends its 128 tokens to four experts as `sizes` says, and the rest nowhere."""

    def __init__(self, sizes, grouped=True):
        super().__init__()
        self.sizes = sizes
        listed = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in sizes)
        self.experts = te.GroupedLinear(len(sizes), WIDTH, WIDTH) if grouped else listed

    def forward(self, x):
        routed = x.flatten(0, 1)[: sum(self.sizes)]
        if isinstance(self.experts, nn.ModuleList):
            out = torch.cat(
                [each(own) for each, own in zip(self.experts, routed.split(self.sizes), strict=True)]
            )
        else:
            out = self.experts(routed, self.sizes)
        return x + F.pad(out, (0, 0, 0, x.shape[:2].numel() - len(out))).view_as(x)


def said(guard):
    """Close the guard. Every journal line that is no bookkeeping."""
    guard.close()
    return [line for line in journal(guard.run_dir) if line["action"] or line.get("kind") == "warning"]


def measured(guard, signal):
    """Close the guard. The worst recorded value of each layer that has one."""
    guard.close()
    series = RunReader(guard.run_dir).tensor_series(signal)
    layers, values = series.by_layer()
    worst = np.fmax.reduce(values, axis=0, initial=np.nan)
    return {layer: float(value) for layer, value in zip(layers, worst, strict=True) if not np.isnan(value)}
