"""Follow a block of one weight's gradient through a step: from each call's product to the optimizer."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.backward import Block, LinearCall
from fp8guard.hooks.edges import WeightHook
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.training.measure.checks import accumulation
from fp8guard.training.measure.checks.linears import is_alone
from fp8guard.training.optim.optimizers import Optimization

SIGNAL = "layer_weight_gradient_error"
# Sharpness-aware and adversarial training throw a pass or two away on purpose.
_MOST_DISCARDS = 2
# Like tokens round alike, so some error grows with their number. A converged gradient grows with its root.
_ALIKE = (0.01, 0.1)  # along the exact gradient, and in any direction
_SHORTEST_LINE = 8  # fewer elements may all be zero by chance


@dataclass
class _Part:
    """One call's. Blocks are numbered in the order in which they were kept, and block 0 is all zeros."""

    exact: int
    tokens: int
    rows: int
    norms: int  # the first of its factors' four
    scales: list[float]  # turn those into the norm that the block would have if its terms were unrelated
    before: int  # the buffers, as the call's backward pass began
    arrival: int  # how many gradients autograd had accumulated by then
    given: int = 0  # the gradient that it returned, or else the buffers after it
    returned: bool = False


class WeightGradient:
    """A call returns its gradient, adds it to `main_grad` itself, or leaves it for later.

    What autograd adds is seen as it arrives, so other sources, such as a tied embedding, are known.
    """

    def __init__(
        self,
        weight: Any,
        call: LinearCall,
        optimization: Optimization,
        careful: Callable[..., Callable[[Any], None]],
    ) -> None:
        self._weight, self._block, self._optimization = weight, call.block, optimization
        self._slack = call.slack
        self.checks_products = True
        self.dense = True  # whether the layer is known to mask no gradient
        self._norms: list[torch.Tensor] = []
        self._blocks: list[torch.Tensor] = []
        self._parts: list[_Part] = []
        self._arrivals: list[int] = []
        self._arriving: int | None = None
        self._computed: list[int] = []  # the arrivals, and what `torch.autograd.grad` has returned
        # After so many arrivals the loop wrote to the gradient, and left this block in `_last_reached`'s.
        self._writes: dict[int, int] = {}
        self._version = 0  # of the gradient, after the last arrival
        self._latest = 0  # the buffers after the last addition, and so before any reduction
        # Megatron's FSDP lends a layer its `main_grad` only inside the backward pass.
        self._lent = hasattr(weight, "__fsdp_param__")
        self._complete = not self._lent
        self.handles = []
        if weight.requires_grad and weight.is_leaf:
            self.handles = [
                WeightHook(weight, careful(self._on_arrival)),
                weight.register_post_accumulate_grad_hook(careful(self._on_accumulated)),
            ]

    def _keep(self, block: torch.Tensor) -> int:
        self._blocks.append(block)
        return len(self._blocks)

    def _fits(self, gradient: Any) -> bool:
        return is_plain(gradient) and gradient.shape == self._weight.shape

    def _is_real(self, gradient: Any) -> bool:
        """A kernel that has added to `main_grad` hands autograd uninitialised memory."""
        fused = getattr(self._weight, "grad_added_to_main_grad", False)
        return self._fits(gradient) and (not fused or getattr(self._weight, "zero_out_wgrad", False))

    def _buffers(self) -> int:
        main, grad = None if self._lent else getattr(self._weight, "main_grad", None), self._weight.grad
        blocks = [self._block(main)] if main is not None and self._fits(main) else []
        blocks += [self._block(grad)] if self._is_real(grad) else []
        return self._keep(sum(blocks[1:], blocks[0])) if blocks else 0

    def note_unseen(self) -> None:
        """A call cannot be followed. Autograd's arrivals include it, unless it adds to `main_grad`."""
        self._complete &= all(part.returned for part in self._parts) and not hasattr(
            self._weight, "main_grad"
        )

    def expect(self, block: Block) -> _Part:
        weight = self._weight
        if self._arrivals and not hasattr(weight, "main_grad"):
            self._note_write(block.exact)
        needless = is_alone() and self._parts and not hasattr(weight, "main_grad")
        terms = (block.tokens * block.exact.numel()) ** 0.25
        scales = [terms / math.sqrt(each.elements) if each.elements else math.inf for each in block.factors]
        self._norms += [each.norm for each in block.factors]
        before = 0 if needless else self._buffers()
        return _Part(
            self._keep(block.exact),
            block.tokens,
            len(block.exact),
            len(self._norms) - 4,
            scales,
            before,
            len(self._arrivals),
        )

    def _note_write(self, like: torch.Tensor) -> None:
        """A loop that discards a pass clears all gradients, to None or to zeros."""
        own = self._weight.grad
        if own is None or own._version != self._version:
            other = self._last_reached().grad
            if other is None:
                self._writes[len(self._arrivals)] = 0
            elif own is not None and is_plain(other):
                self._writes[len(self._arrivals)] = self._keep(other.norm().float().expand_as(like))

    def _last_reached(self) -> Any:
        """The optimizer's first parameter, to which the pass under way has not added yet."""
        for optimizer in self._optimization.optimizers:
            trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
            if any(each is self._weight for each in trained):
                return trained[0]
        return self._weight

    def produced(self, part: _Part | None, gradient: torch.Tensor | None, *, may_defer: bool) -> None:
        """torch's own operations return None only if nobody has asked for the gradient."""
        if gradient is None and not may_defer:
            return
        if part is None:
            self.note_unseen()
            return
        part.returned = self._fits(gradient) and not getattr(self._weight, "grad_added_to_main_grad", False)
        if gradient is not None and part.returned:
            part.given = self._keep(self._block(gradient))
        else:
            part.given = self._latest = self._buffers() if hasattr(self._weight, "main_grad") else part.before
        self._parts.append(part)

    def _on_arrival(self, gradient: Any) -> None:
        self._arriving = self._keep(self._block(gradient)) if self._is_real(gradient) else None
        self._computed += [self._arriving] if self._arriving else []

    def _on_accumulated(self, _: Any) -> None:
        """`torch.autograd.grad` never gets here."""
        if self._arriving is not None:
            self._arrivals.append(self._arriving)
            self._version = getattr(self._weight.grad, "_version", 0)
            self._latest = 0 if is_alone() else self._buffers()
        self._arriving = None

    def finish(self, gradient: torch.Tensor | None, add: Callable[..., None]) -> None:
        """`gradient` is the optimizer's. Among ranks it has been reduced, so the last own sum stands in."""
        if not self._parts:
            return
        received = 0
        if self._complete and gradient is not None:
            fits = is_alone() and self._fits(gradient)
            received = self._keep(self._block(gradient)) if fits else 0 if is_alone() else self._latest
        parts, arrivals = self._parts, self._arrivals
        asides = sorted(set(self._computed) - set(arrivals))
        main = getattr(self._weight, "main_grad", None) if not self._lent else None
        rounding = torch.finfo(main.dtype).eps if main is not None and self._fits(main) else 0.0
        count, alone, slack = len(self._blocks), is_alone(), self._slack

        def formula(blocks: Array, norms: Array) -> dict[str, float]:
            table = np.concatenate([np.zeros(len(blocks) // count), blocks]).reshape(count + 1, -1)
            sizes = slack * np.array([_sizes(table, norms, part) for part in parts])
            error, values = _products(table, parts, sizes, rounding, self.dense)
            products = {SIGNAL: error} if self.checks_products else {}
            if not received or not (alone or _stayed_here(table, parts)):
                return products
            discards = [after for after, left in self._writes.items() if not table[left].any()]
            discarded = max(discards, default=0) if len(discards) <= _MOST_DISCARDS else 0
            summands, others = _summands(table, parts, values, arrivals, discarded)
            found = accumulation.compare(table[received], summands, [*others, *table[asides]])
            if not alone:  # a gradient that is reduced after each pass holds the other ranks' parts too
                found.pop(accumulation.REPLACED, None)
            return products | found

        add(formula, blocks=torch.stack(self._blocks), norms=torch.stack(self._norms))
        self._blocks, self._norms = [], []


def _sizes(table: Array, norms: Array, part: _Part) -> list[float]:
    """What to measure an error against: one along the exact gradient, and any other.

    Rounding errors grow with the terms of a sum, also where those cancel. And the chosen channels may all be
    so small beside the others that a healthy cast loses them.
    """
    left, right, whole_left, whole_right = norms[part.norms : part.norms + 4] * part.scales
    terms = np.maximum(left * right, whole_left * whole_right)
    size = max(np.linalg.norm(table[part.exact]), terms)
    return [math.hypot(size, share * part.tokens**0.5 * terms) for share in _ALIKE]


def _is_deferred(table: Array, part: _Part) -> bool:
    return not part.returned and bool((table[part.given] == table[part.before]).all())


def _stayed_here(table: Array, parts: list[_Part]) -> bool:
    """A sharding wrapper takes each pass's gradient away, and a deferred one may come after the last look."""
    taken = any(part.arrival and not table[part.before].any() for part in parts)
    fused = [part for part in parts if not part.returned]
    taken |= any(not table[part.before].any() for part in fused[1:])
    return not taken and not any(_is_deferred(table, part) for part in parts)


def _slope(error: Array, exact: Array, rows: int) -> float:
    """By what share the gradient is too long or too short, in sum and also in most of its rows.

    In a head, the rows of a few frequent tokens hold most of the rounding error.
    """
    products, squares = ((each * exact).reshape(rows, -1).sum(1) for each in (error, exact))
    if not (used := squares > 0).any():
        return 0.0
    typical = statistics.median((products[used] / squares[used]).tolist())
    return float(min(abs(products.sum() / squares.sum()), abs(typical)))


def _zeroed(value: Array, exact: Array, rows: int) -> float:
    """The error if the whole block were like the largest of its rows and columns that were left all zeros."""
    given, squares = value.reshape(rows, -1), np.square(exact).reshape(rows, -1)
    if given.all() or min(given.shape) < _SHORTEST_LINE:
        return 0.0
    worst = max(squares.mean(axis)[~given.any(axis)].max(initial=0) for axis in (0, 1))
    return math.sqrt(min(worst * exact.size, squares.sum()))


def _products(
    table: Array, parts: list[_Part], sizes: Array, rounding: float, dense: bool
) -> tuple[float, list[Array]]:
    """The worst call's error, and each call's gradient. For a deferred one, that is what it should be."""
    norm = np.linalg.norm
    # Calls share a delayed scale, which suits the largest.
    sizes = np.maximum(sizes, sum(sizes) / len(sizes) / 2)
    errors, values = [np.nan], []
    for part, size in zip(parts, sizes, strict=True):
        exact, value = table[part.exact], table[part.given]
        if _is_deferred(table, part):
            values.append(exact)
            continue
        if not part.returned:  # on the first micro-batch, TE may overwrite `main_grad`
            size += 10 * rounding * norm(value)
            if norm(value - table[part.before] - exact) < norm(value - exact):
                value = value - table[part.before]
        values.append(value)
        along = _slope(value - exact, exact, part.rows) * norm(exact)
        along = max(along, _zeroed(value, exact, part.rows)) if dense else along
        errors += [along / size[0], norm(value - exact) / size[1]]
    return float(np.fmax.reduce(errors)), values


def _summands(
    table: Array, parts: list[_Part], values: list[Array], arrivals: list[int], discarded: int
) -> tuple[list[Array], list[Array]]:
    """What must be in the weight's gradient, and what may be."""
    own = list(zip(parts, values, strict=True))
    summands, others = [value for part, value in own if not part.returned], [table[parts[0].before]]
    for number, at in enumerate(arrivals):
        returned = [value for part, value in own if part.returned and part.arrival == number]
        if not returned or number < discarded:
            others.append(table[at])
        else:  # a hook on the weight may scale or mask a gradient, but one that it zeroes is lost
            summands.append(table[at] if table[at].any() else np.sum(returned, 0))
    return summands, others
