"""Score every layer in one pass.

The model runs in high precision, where a layer saves its input anyway. When the gradient of a layer's
output arrives, that one call is repeated in both precisions, and the differences are the work of its
casts alone. Only sums are kept.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils import _pytree as pytree

from fp8guard.hooks.calls import Repeatable
from fp8guard.hooks.protocol import TensorId
from fp8guard.hooks.storage import local
from fp8guard.training.state import rng

Sums = npt.NDArray[np.float64]
# The squared error of the output, and of the input's and the weights' gradients, is followed by its square.
FLOPS, LOSS_SHIFT, LOSS, OUTPUT_ERROR, OUTPUT, INPUT_ERROR, INPUT, WEIGHT_ERROR, WEIGHT = range(9)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    own = local(tensor.detach())
    # TE returns a quantized tensor where it is asked to, and may store its weights so.
    return (own if type(own).dequantize is torch.Tensor.dequantize else own.dequantize()).float()


def _square(values: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(values)
    return norm.double().square()


def _mean_square(tensor: torch.Tensor) -> float:
    values = _values(tensor)
    return float(_square(values)) / max(1, values.numel())


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors, which autograd holds so that checkpointing can drop them."""

    layer: str
    leaves: list[Any]
    places: list[int]
    structure: Any
    needs_input_gradient: bool
    autocast: functools.partial[torch.autocast]


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, score: Any, output: torch.Tensor, _: torch.Tensor, *inputs: torch.Tensor) -> Any:
        ctx.score = score
        ctx.save_for_backward(*inputs)
        return output.clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        inputs = ctx.saved_tensors
        ctx.score(inputs, gradient)
        return None, gradient, None, *(None for _ in inputs)


class Scores:
    def __init__(self, layers: Mapping[str, Repeatable], tensors: Sequence[TensorId], scale: float) -> None:
        """`scale` is the factor by which a loss scaler has raised the gradients."""
        self._layers, self._scale = layers, scale
        self._experts = {name: int(part) + 1 for name, _, part in tensors if part.isdigit()}
        # With this among its inputs, even a frozen layer's output gets a gradient.
        self._anchor = torch.zeros((), requires_grad=True)
        # From this rank's shards, since FSDP may gather a weight only in quantized form.
        self._weight_sizes = {name: list(map(_mean_square, self._weights(name))) for name in layers}
        self._repeating = False
        self.sums: dict[str, Sums] = {}

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers.values():
                stack.enter_context(layer.intercept(self._on_call))
            yield

    def _on_call(self, layer: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        output = _first(result)
        if self._repeating or not torch.is_grad_enabled():  # one layer may call another
            return result
        leaves, structure = pytree.tree_flatten((args, kwargs))
        places = [at for at, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        places.sort(key=lambda at: not leaves[at].is_floating_point())  # the input comes first
        inputs, device = [leaves[at] for at in places], output.device.type
        autocast = functools.partial(
            torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False
        )
        others = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        call = _Call(layer, others, places, structure, inputs[0].requires_grad, autocast)
        score = functools.partial(self._score, call)
        output = _OnGradient.apply(score, output, self._anchor, *(each.detach() for each in inputs))  # type: ignore[no-untyped-call]
        return (output, *result[1:]) if isinstance(result, tuple) else output

    def _repeat(
        self, call: _Call, inputs: Sequence[torch.Tensor], gradient: torch.Tensor, *, low: bool
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """The output, and the gradients of the input and of each weight. None for what does not train."""
        layer, leaves = self._layers[call.layer], list(call.leaves)
        for at, tensor in zip(call.places, inputs, strict=True):
            leaves[at] = tensor.detach()
        x = leaves[call.places[0]].requires_grad_(call.needs_input_gradient)
        args, kwargs = pytree.tree_unflatten(leaves, call.structure)
        operands = [x, *self._weights(call.layer)]
        trained = [each for each in operands if each.requires_grad]
        with torch.enable_grad(), layer.precision(low=low):
            with call.autocast():
                output = _first(layer.forward(*args, **kwargs))
            values = _values(output)
            # TE may free the gradient that it is given.
            found = (
                torch.autograd.grad(output, trained, gradient.clone(), allow_unused=True) if trained else ()
            )
        gradients = iter(found)
        return values, [next(gradients) if each.requires_grad else None for each in operands]

    def _weights(self, layer: str) -> list[torch.Tensor]:
        return [weight for weight in self._layers[layer].module.parameters() if weight.dim() > 1]

    def _flops(self, layer: str, x: torch.Tensor, output: torch.Tensor) -> float:
        # Sequence parallelism gathers the tokens on one side of a layer. A token meets one expert's weight.
        tokens = max(local(x).shape[:-1].numel(), output.shape[:-1].numel())
        weights = [local(weight) for weight in self._weights(layer)]
        experts = len(weights[0]) if weights[0].dim() > 2 else self._experts.get(layer, 1)
        return tokens * sum(weight.numel() for weight in weights) / experts

    def _score(self, call: _Call, inputs: Sequence[torch.Tensor], gradient: torch.Tensor) -> None:
        generators, self._repeating = rng.torch_state(), True
        exact, exact_gradients = self._repeat(call, inputs, gradient, low=False)
        rounded, rounded_gradients = self._repeat(call, inputs, gradient, low=True)
        self._repeating = False
        rng.restore(generators)  # stochastic rounding has drawn from them
        if not exact.numel():
            return
        sums = exact.new_zeros(WEIGHT + 1, dtype=torch.float64)
        error, upstream = rounded - exact, _values(gradient)
        # To first order, each token's error moves the loss by this much. The sum of the squares is the
        # variance of the loss, and is in proportion to the expected rise.
        by_token = (error * upstream).sum(-1) / self._scale
        sums[LOSS_SHIFT], sums[LOSS] = by_token.sum(), _square(by_token)
        matters = _mean_square(upstream)
        sums[OUTPUT_ERROR], sums[OUTPUT] = matters * _square(error), matters * _square(exact)
        # Weighing by the operand's size puts all gradients in one unit: the change of the loss for a given
        # relative change of the operand.
        sizes = [_mean_square(inputs[0]), *self._weight_sizes[call.layer]]
        for at, (size, right, wrong) in enumerate(
            zip(sizes, exact_gradients, rounded_gradients, strict=True)
        ):
            if right is not None and wrong is not None:
                place, right = WEIGHT_ERROR if at else INPUT_ERROR, _values(right)
                sums[place] += size * _square(_values(wrong) - right)
                sums[place + 1] += size * _square(right)
        found = sums.cpu().numpy()
        if found[[INPUT_ERROR, WEIGHT_ERROR]].any() or error.any():  # or it is in high precision
            found[FLOPS] = self._flops(call.layer, inputs[0], exact)
            self.sums[call.layer] = self.sums.get(call.layer, 0) + found
