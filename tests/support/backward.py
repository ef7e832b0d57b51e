"""A regression through one layer of interest, and hand-written FP8 layers whose products can be spoilt."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.learners import measured, said
from tests.support.toys import WIDTH, autocast


def rounded(x, dtype=torch.float8_e4m3fn, scale=None):
    top = torch.finfo(dtype).max
    scale = scale or top / x.abs().max().clamp_min(1e-20)
    return (x * scale).clamp(-top, top).to(dtype).to(x.dtype) / scale


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, faults):
        x, weight, ctx.faults = rounded(x, scale=faults.get("input_scale")), rounded(weight), faults
        ctx.save_for_backward(x, weight)
        return faults.get("y", torch.clone)(x @ weight.T)

    @staticmethod
    def backward(ctx, dy):
        (x, weight), faults = ctx.saved_tensors, ctx.faults
        dy = rounded(dy, torch.float8_e5m2, faults.get("gradient_scale"))
        return faults.get("dx", torch.clone)(dy @ weight), faults.get("dw", torch.clone)(dy.T @ x), None


class Handwritten(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight, self.faults)


def handwritten(**faults):
    layer = Handwritten(WIDTH, WIDTH, bias=False)
    layer.faults = faults
    return layer


class Stack(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(WIDTH, WIDTH), layer()

    def forward(self, x):
        x = self.first(x)
        return x + self.layer(x)


class Job:
    """`between` runs after each micro-batch, and `after` after the last."""

    def __init__(self, layer=lambda: nn.Linear(WIDTH, WIDTH), recipe=None, micro_batches=1):
        torch.manual_seed(0)
        self.model, self.target = Stack(layer), torch.randn(WIDTH, WIDTH) / WIDTH**0.5
        self.recipe, self.micro_batches, self.scaler = recipe, micro_batches, None
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.between = self.after = lambda: None

    def loss(self):
        x = torch.randn(64, WIDTH)
        with autocast(self.recipe) if self.recipe else contextlib.nullcontext():
            return F.mse_loss(self.model(x).float(), x @ self.target)

    def train(self, guard, steps):
        for self.step in range(steps):
            for index in range(self.micro_batches):
                self.index = index
                loss = self.loss()
                (self.scaler.scale(loss) if self.scaler else loss).backward()
                self.between()
            self.after()
            fused = [each for each in self.model.parameters() if hasattr(each, "main_grad")]
            for weight in fused:
                weight.grad = weight.main_grad.clone()
            if guard:
                guard.step(loss)
            else:
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
            for weight in fused:
                weight.main_grad.zero_()


def values(guard, layer, *signals):
    return [measured(guard, signal)[layer] for signal in signals]


def finding(guard, rule, words):
    """The one thing that the guard said, which is about the layer of interest."""
    (line,) = said(guard)
    assert (line["rule"], line["action"], line["layers"]) == (rule, "alert", ["layer"])
    assert words in line["message"]
    return line
