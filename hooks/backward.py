"""What the backward pass of one call of a linear layer should give, for a few tokens and a few weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

_SIDE, _TOKENS = 32, 32
Weight = Callable[[], torch.Tensor | None]
"""Gives the values when they are needed, since FSDP frees them between the passes."""


def some(size: int, most: int = _SIDE) -> slice:
    """The stride is odd, so that it meets every position within a block or a sequence."""
    stride = -(-size // most) | 1
    return slice(stride // 2, None, stride)


def fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, copy=True)


def norms(rows: torch.Tensor, dim: int | None = -1) -> torch.Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    found: torch.Tensor = torch.linalg.vector_norm(rows, dim=dim, dtype=wide)
    return found.float()


def back_through(gradient: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The product, and for each token the norm that it would have if its terms were unrelated."""
    return gradient.to(weight.dtype) @ weight, norms(gradient * norms(weight))


class Rms(NamedTuple):
    """The division is left to the host, since each kernel costs a launch."""

    norm: torch.Tensor
    elements: int

    @classmethod
    def of(cls, values: torch.Tensor) -> "Rms":
        return cls(norms(values, None), values.numel())


class Block(NamedTuple):
    """Some elements of the weight's gradient, and what tells how large a healthy error can be."""

    exact: torch.Tensor
    tokens: int
    factors: tuple[Rms, Rms, Rms, Rms]  # in the chosen channels, and then in all

    @classmethod
    def of(cls, left: torch.Tensor, right: torch.Tensor, whole_left: Rms, whole_right: Rms) -> "Block":
        return cls(left.T @ right, len(left), (Rms.of(left), Rms.of(right), whole_left, whole_right))


class LinearCall:
    """It keeps a few channels of the input, and never the input."""

    slack = 1.0
    """How much larger a healthy error is than that of a bare product."""

    def __init__(
        self, x: torch.Tensor, weight: Weight, outputs: int, *, span: slice = slice(None), flip: bool = False
    ) -> None:
        """`x` has a row for each token in `span`. With `flip`, the weight is stored with its inputs first."""
        self._weight, self._span, self.flip = weight, span, flip
        self._tokens, self._columns = some(len(x), _TOKENS), some(x.shape[1])
        self._rows = slice(some(outputs).start, outputs, some(outputs).step)
        self._inputs, self._usual = fp32(x[:, self._columns]), Rms.of(self.tokens(x))
        self.checks_input = True
        """False where the input's gradient has a part from another rank or another output."""

    def own(self, gradient: torch.Tensor) -> torch.Tensor:
        """This call's rows of the gradient of its input or its output."""
        return gradient.reshape(-1, gradient.shape[-1])[self._span]

    def block(self, matrix: torch.Tensor) -> torch.Tensor:
        """The elements of the weight's gradient that `weight_gradient` predicts."""
        return fp32((matrix.T if self.flip else matrix)[self._rows, self._columns])

    def weight_gradient(self, dy: torch.Tensor) -> Block | None:
        return Block.of(dy[:, self._rows].float(), self._inputs, Rms.of(self.tokens(dy)), self._usual)

    def input_gradient(self, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """For the chosen tokens, as `back_through` gives it."""
        if (weight := self._weight()) is None:
            return None
        return back_through(self.tokens(dy), weight.T if self.flip else weight)

    def tokens(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[self._tokens]
