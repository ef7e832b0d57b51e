"""A byte-level SwiGLU transformer of 117k parameters, whose eight projections are `te.Linear`."""

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor, nn

from fp8guard.demo.text import CONTEXT

WIDTH, HIDDEN, HEADS, DEPTH, VOCABULARY = 64, 128, 4, 2, 256
LAYERS = tuple(
    f"blocks.{block}.{name}"
    for block in range(DEPTH)
    for name in ("attention.qkv", "attention.out", "mlp.up", "mlp.down")
)
# Every projection ignores this input channel. An outlier put there harms FP8 and nothing else.
IGNORED_CHANNEL = -1


def _without_ignored_channel(matrix: Tensor) -> Tensor:
    matrix = matrix.clone()
    matrix[:, IGNORED_CHANNEL] = 0
    return matrix


def _projection(inputs: int, outputs: int) -> nn.Module:
    layer: nn.Module = te.Linear(inputs, outputs, bias=False)
    weight = layer.get_parameter("weight")
    weight.data.copy_(_without_ignored_channel(torch.randn(outputs, inputs) * inputs**-0.5 / 2))
    weight.register_hook(_without_ignored_channel)
    return layer


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = _projection(WIDTH, 3 * WIDTH), _projection(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = _projection(WIDTH, 2 * HIDDEN), _projection(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, -1)
        output: Tensor = self.down(F.silu(gate) * value)
        return output


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), SwiGLU()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class ByteTransformer(nn.Module):
    """Called on a batch from `fp8guard.demo.text`, it returns the mean loss in nats."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if torch.cuda.is_available():
            self.cuda()

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.head.weight.device)
        x = self.blocks(self.tokens(batch[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), batch[:, 1:].flatten())
