"""Find which rows of which parameters feed each head's queries and keys, by following gradients back."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch.overrides import TorchFunctionMode

from fp8guard.hooks.storage import local
from fp8guard.training.measure.checks.attention import repeated_scores
from fp8guard.training.measure.checks.calls import Call
from fp8guard.training.measure.checks.logits import Attention

Factors = npt.NDArray[np.float64]
Feeds = npt.NDArray[np.bool_]
# The axis of a weight's outputs in each function that a module may apply its own parameters with.
_OUTPUT_AXIS = {"linear": 0, "matmul": 1, "__matmul__": 1, "addmm": 1}


class CannotClip(Exception):
    """Its text is the reason, and follows "because"."""


@dataclass(frozen=True, eq=False)
class Rows:
    """The outputs of one weight or bias, as a pass on this rank sees them."""

    module: torch.nn.Module
    key: str
    axis: int
    queries: Feeds  # heads x rows
    keys: Feeds

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.key]


class _Projection(NamedTuple):
    module: torch.nn.Module
    weights: list[str]  # their outputs follow one another
    biases: list[str]
    axis: int
    output: torch.Tensor


def _matrices(module: torch.nn.Module) -> list[str]:
    return [key for key, parameter in module.named_parameters(recurse=False) if parameter.dim() > 1]


class _Projections(TorchFunctionMode):
    """Cuts autograd's graph at the output of each projection, and turns gradients on from there.

    So no gradient reaches a parameter, which libraries would add to `main_grad` or send to other ranks.
    """

    def __init__(self, attention: torch.nn.Module) -> None:
        super().__init__()
        self._attention = attention
        self._own = {id(each): key for key, each in attention.named_parameters(recurse=False)}
        self.found: list[_Projection] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in filter(_matrices, list(self._attention.modules())[1:]):
                hooks.enter_context(module.register_forward_pre_hook(self._before, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._after))
            if self._own:
                hooks.enter_context(self)
            yield

    def _before(self, *_: Any) -> None:
        torch.set_grad_enabled(False)

    def _after(self, module: torch.nn.Module, _: Any, output: Any) -> Any:
        weights, first = _matrices(module), output[0] if isinstance(output, tuple) else output
        biases = [key.replace("weight", "bias") for key in weights]
        axis = int(type(module).__name__ == "Conv1D")  # the GPT-2 family's linear stores its transpose
        cut = self._cut(module, weights, biases, axis, first)
        return (cut, *output[1:]) if isinstance(output, tuple) else cut

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if (axis := _OUTPUT_AXIS.get(getattr(func, "__name__", ""))) is not None:
            own = [each for each in (*args, *(kwargs or {}).values()) if id(each) in self._own]
            if weights := [self._own[id(each)] for each in own if each.dim() == 2]:
                biases = [self._own[id(each)] for each in own if each.dim() == 1]
                return self._cut(self._attention, weights, biases, axis, output)
        return output

    def _cut(self, module: Any, weights: list[str], biases: list[str], axis: int, output: Any) -> Any:
        torch.set_grad_enabled(True)
        leaf = output.detach().requires_grad_()
        self.found.append(_Projection(module, weights, biases, axis, leaf))
        return leaf.clone()  # the module may go on in place


def _feeds(heads: torch.Tensor, outputs: Sequence[torch.Tensor]) -> list[Feeds]:
    """For each of the outputs, heads x columns: whether the head depends on that column."""
    if not heads.requires_grad:
        raise CannotClip("its queries and keys come from no linear projection that it holds")
    found = [
        local(each).new_zeros((heads.shape[1], local(each).shape[-1]), dtype=torch.bool) for each in outputs
    ]
    for head in range(heads.shape[1]):
        seed = torch.zeros_like(heads)
        seed[:, head] = 1
        gradients = torch.autograd.grad(heads, outputs, seed, retain_graph=True, allow_unused=True)
        for table, gradient in zip(found, gradients, strict=True):
            if gradient is not None:
                table[head] = (local(gradient) != 0).reshape(-1, table.shape[1]).any(0)
    return [table.cpu().numpy() for table in found]


def _split(projection: _Projection, queries: Feeds, keys: Feeds) -> Iterator[Rows]:
    module, axis, width = projection.module, projection.axis, queries.shape[1]
    weights: list[Any] = [module._parameters[key] for key in projection.weights]
    # A tensor-parallel layer gives its own outputs, unless it gathers them.
    ways: tuple[Callable[[Any], Any], ...] = (local, lambda whole: whole)
    sizes = ([way(each).shape[axis] for each in weights] for way in ways)
    if not (fitting := next((each for each in sizes if sum(each) == width), None)):
        raise CannotClip(
            f"the outputs of its {type(module).__name__} are not the rows of that layer's weights"
        )
    ends = np.cumsum(fitting).tolist()
    for at, (size, end) in enumerate(zip(fitting, ends, strict=True)):
        own = queries[:, end - size : end], keys[:, end - size : end]
        for key in dict.fromkeys([projection.weights[at], *projection.biases[at : at + 1]]):
            held = module._parameters.get(key)
            if held is not None and held.numel() and (own[0].any() or own[1].any()):
                yield Rows(module, key, axis if held.dim() > 1 else 0, *own)


def find_rows(attention: Attention, call: Call) -> list[Rows]:
    """Collective if the module communicates."""
    projections = _Projections(attention.module)

    def function(*args: Any, **kwargs: Any) -> None:
        with projections.watching():
            call.function(*args, **kwargs)

    if (scores := repeated_scores(attention, dataclasses.replace(call, function=function))) is None:
        raise CannotClip("its queries and keys cannot be seen")
    outputs = [each.output for each in projections.found]
    queries, keys = _feeds(scores.query, outputs), _feeds(scores.key, outputs)
    sharing = scores.query.shape[1] // scores.key.shape[1]
    keys = [each.repeat(sharing, 0) for each in keys]
    used = (
        each for each in zip(projections.found, queries, keys, strict=True) if each[1].any() or each[2].any()
    )
    return [rows for each in used for rows in _split(*each)]


def _of_rows(feeds: Feeds, heads: Factors) -> Factors:
    """For each row, the greatest factor among the heads that it feeds, or else 1."""
    return np.where(feeds.any(0), np.where(feeds, heads[:, None], 0).max(0), 1)


def row_factors(found: Sequence[Rows], heads: Factors) -> list[Factors]:
    """Factors for the rows that multiply each head's logits by its own factor, and leave other heads alone.

    Queries and keys share a factor evenly. Keys that serve several heads take only what all of those need.
    """
    feeds = np.concatenate([rows.keys for rows in found], axis=1)
    wanted = _of_rows(feeds, np.sqrt(heads))
    of_keys = np.where(feeds, wanted, 0).max(1)
    if not np.array_equal(of_keys, np.where(feeds, wanted, np.inf).min(1)):  # only part of a key is shared
        return [_of_rows(rows.queries, heads) for rows in found]
    return [_of_rows(rows.keys, of_keys) * _of_rows(rows.queries, heads / of_keys) for rows in found]
