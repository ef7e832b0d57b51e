"""Keep a few sequences of one call of a module, and repeat that call eagerly once the passes are over."""

import contextlib
import functools
import importlib
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.utils import _pytree as pytree

from fp8guard.hooks.capture import is_graphed
from fp8guard.hooks.compilation import REPEATING, without_recompiles
from fp8guard.hooks.names import unwrapped
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks.flex_attention import flex_attention_in_parts
from fp8guard.training.measure.checks.module_state import evaluating, gradients_aside
from fp8guard.training.state import rng
from fp8guard.training.state.training_state import buffers_kept

_TOKENS = 1024
_TITAN_MESH = "torchtitan.distributed.spmd_types"


class EndOfRepeat(Exception):
    """A hook raises it once it has seen all that the repeated call was for."""


class BackwardFailed(Exception):
    """The forward pass of a repeat has run. The `__cause__` says why its backward pass has not."""


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(value) if torch.is_tensor(each)]


@dataclass(frozen=True)
class Cut:
    """Some sequences of a batch."""

    shape: tuple[int, ...]  # the first two axes of the main argument
    axis: int
    kept: int
    which: torch.Tensor | None  # if not the first ones

    @classmethod
    def of(cls, main: torch.Tensor | None, *, largest: bool) -> "Cut | None":
        """The shorter of the first two axes is taken for the batch. A wrong guess only shortens sequences."""
        if main is None or (main.is_floating_point() and main.dim() < 3):
            return None
        axis = int(main.is_floating_point() and main.shape[1] < main.shape[0])
        if (kept := math.ceil(_TOKENS / max(main.shape[1 - axis], 1))) >= main.shape[axis]:
            return None
        which = None
        if largest and main.is_floating_point() and is_plain(main):
            others = [each for each in range(main.dim()) if each != axis]
            which = torch.linalg.vector_norm(main.detach(), math.inf, others).topk(kept).indices
        return cls(tuple(main.shape[:2]), axis, kept, which)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        batch, length = self.shape[self.axis], self.shape[1 - self.axis]
        if tensor.shape[:2] == self.shape:
            return self._along(tensor, self.axis)
        return self._along(tensor, 0) if tensor.shape[:1] == (batch,) and batch != length else tensor

    def _along(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        if self.which is None or not is_plain(tensor) or tensor.device != self.which.device:
            return tensor.narrow(axis, 0, self.kept)
        return tensor.index_select(axis, self.which)

    def gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        """A loss is taken for a mean, so that each token's gradient keeps its size."""
        return self(tensor) if tensor.dim() else tensor * (self.kept / self.shape[self.axis])


def _copy(tensor: torch.Tensor, cut: Callable[[torch.Tensor], torch.Tensor] | None) -> torch.Tensor:
    """Never a view, since a CUDA graph reuses the memory of its outputs."""
    return (cut(tensor) if cut else tensor).detach().clone()


@dataclass(frozen=True)
class Call:
    module: torch.nn.Module
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    cut: Cut | None
    autocast: tuple[str, torch.dtype, bool]
    mesh: Any  # torchtitan's layers take their collectives from the mesh that is current
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    """Those that reached the call's result, by their place among its tensors."""

    @classmethod
    def of(
        cls,
        module: torch.nn.Module,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        whole: bool,
        largest: bool = False,
    ) -> "Call":
        """With `largest`, a cut keeps the sequences with the largest values, since those set the scales."""
        main = next((each for each in tensors_in((args, kwargs)) if each.dim() > 1), None)
        cut = None if whole else Cut.of(main, largest=largest)

        def keep(value: Any) -> Any:
            if torch.is_tensor(value):
                return _copy(value, cut)
            return None if hasattr(value, "get_seq_length") else value  # Hugging Face's cache of keys

        device = "cpu" if main is None else main.device.type
        autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        titan = sys.modules.get(_TITAN_MESH)
        mesh = titan.current_spmd_mesh() if titan is not None else None
        return cls(module, function, pytree.tree_map(keep, (args, kwargs)), cut, autocast, mesh)

    def keep_gradients(self, result: Any, warn: Callable[[str], None]) -> None:
        """Of the real call's result, once the backward pass comes to it."""

        def keep(place: int, gradient: torch.Tensor | None) -> None:
            if gradient is not None and place not in self.gradients:
                with unnoticed(self.module, warn):
                    self.gradients[place] = _copy(gradient, self.cut and self.cut.gradient)

        for place, tensor in enumerate(tensors_in(result)):
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(keep, place))

    def repeat(
        self, targets: Sequence[GradientEdge | torch.Tensor] | None = None, *, sampled: bool = False
    ) -> None:
        """As an evaluation that leaves no trace. It is collective if the module communicates.

        With `targets`, to which hooks may add meanwhile, a backward pass follows as far as those.
        Only if it is `sampled` do the FP8 layers look at their operands.
        """
        args, kwargs = self.arguments
        with contextlib.ExitStack() as stack:
            stack.callback(rng.restore, rng.full_state())
            stack.enter_context(torch.no_grad())
            stack.enter_context(buffers_kept(dict(self.module.named_modules())))
            stack.enter_context(evaluating(self.module))
            if targets is not None:
                stack.enter_context(gradients_aside(self.module))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(without_recompiles(eager=True))
            stack.enter_context(flex_attention_in_parts())
            stack.enter_context(REPEATING(sampled=sampled))
            if self.mesh is not None:
                stack.enter_context(sys.modules[_TITAN_MESH].set_current_spmd_mesh(self.mesh))
            if "transformer_engine.pytorch" in sys.modules:
                te = importlib.import_module("fp8guard.hooks.te.suspension")
                stack.enter_context(te.fp8_suspended(self.module))
            with contextlib.suppress(EndOfRepeat), torch.set_grad_enabled(targets is not None):
                with torch.autocast(*self.autocast, cache_enabled=False):
                    result = self.function(*args, **kwargs)
                if targets:
                    self._backward(tensors_in(result), targets)

    def _backward(self, results: list[torch.Tensor], targets: Sequence[Any]) -> None:
        """A loss needs no gradient to start from."""
        given = self.gradients or {at: torch.ones_like(t) for at, t in enumerate(results[:1]) if not t.dim()}
        starts = [
            (result, given[at])
            for at, result in enumerate(results)
            if at in given and result.requires_grad and result.shape == given[at].shape
        ]
        if starts:
            outputs, gradients = zip(*starts, strict=True)
            try:
                torch.autograd.grad(outputs, targets, gradients, allow_unused=True)
            except Exception as error:
                raise BackwardFailed from error


def eager_forward(module: torch.nn.Module) -> Callable[..., Any]:
    """For arguments that have passed the module's own hooks. It goes around a CUDA graph."""
    if (inner := unwrapped(module)) is not module:
        return inner._call_impl
    return type(module).forward.__get__(module) if is_graphed(module) else module.forward
