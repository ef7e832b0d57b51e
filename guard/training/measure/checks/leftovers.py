"""Is a gradient's buffer empty when the step's first backward pass reaches it?"""

import collections
import functools
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.edges import WeightHook
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.samples import unnoticed
from fp8guard.hooks.storage import local
from fp8guard.hooks.wrapping import has_library_forward
from fp8guard.training.measure.checks.matrices import Matrix, positions
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.optim.optimizers import Optimization

SIGNAL = "layer_gradient_leftover"
_ELEMENTS = 512


def _adds_to_main_grad(matrix: Matrix, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """TE overwrites it on a call that is marked as the first micro-batch, and so may a loop's own code."""
    weight, module = matrix.parameter, matrix.module
    if hasattr(weight, "__fsdp_param__") or getattr(weight, "overwrite_main_grad", False):
        return False
    if hasattr(weight, "grad_added_to_main_grad"):  # Megatron's
        return "Embedding" not in type(module).__name__  # a tied head adds its part earlier
    first = kwargs.get("is_first_microbatch") or any(each is True for each in args)
    return getattr(module, "fuse_wgrad_accumulation", False) and has_library_forward(module) and not first


class LeftoverCheck:
    """Many loops clear their gradients after the forward pass, so the buffer is read no sooner than this."""

    def __init__(
        self,
        matrices: Sequence[Matrix],
        left_out: Collection[Matrix],
        optimization: Optimization,
        hooks: StepHooks,
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._left_out, self._hooks, self._readings, self._warn = left_out, hooks, readings, warn
        owners = collections.Counter(id(matrix.parameter) for matrix in matrices)
        self._shared = {matrix for matrix in matrices if owners[id(matrix.parameter)] > 1}
        self._unread: dict[Matrix, Any] = {}  # with the weight as it is between passes, when FSDP shards it
        self._found: dict[Matrix, tuple[torch.Tensor, torch.Tensor] | None] = {}  # the buffer, and a sample
        self._tracing, self._stepped = Tracing(), set[int]()
        note = untraced(lambda optimizer, *_: self._stepped.add(id(optimizer)), self._tracing)
        self._handles = [optimizer.register_step_post_hook(note) for optimizer in optimization.hookable]

    def watch(self, matrices: Sequence[Matrix], hidden: Container[torch.nn.Module]) -> None:
        """`hidden` modules are inside a graph, which a weight's own hook is not."""
        if self._tracing.happened:  # under compiled autograd, each new hook would cost a compile
            return
        for matrix in matrices:
            weight = matrix.parameter
            if matrix in self._left_out or not (weight.requires_grad and weight.is_leaf):
                continue
            self._unread[matrix] = weight
            if not hasattr(weight, "main_grad"):
                self._hooks.keep(WeightHook(weight, self._reader(matrix, "grad")))
            # Neither FSDP nor a fused accumulation waits for the weight's own hook.
            early = hasattr(weight, "main_grad") or local(weight) is not weight
            if early and not (
                matrix in self._shared or matrix.module in hidden or self._hooks.tracing.happened
            ):
                self._hooks.after(matrix.module, functools.partial(self._see, matrix))

    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if matrix in self._unread and torch.is_tensor(output) and output.requires_grad:
            if not hasattr(self._unread[matrix], "main_grad"):
                output.register_hook(self._reader(matrix, "grad"))
            elif _adds_to_main_grad(matrix, args, kwargs):
                output.register_hook(self._reader(matrix, "main_grad"))
            else:
                del self._unread[matrix]

    def _reader(self, matrix: Matrix, name: str) -> Callable[..., None]:
        def read(_: Any) -> None:
            if (weight := self._unread.pop(matrix, None)) is None or capturing():
                return
            with unnoticed(matrix.module, self._warn):
                if (buffer := getattr(weight, name)) is None:
                    self._found[matrix] = None
                elif is_plain(buffer := local(buffer)) and buffer.numel():
                    self._found[matrix] = buffer, torch.take(buffer, positions(buffer, _ELEMENTS))

        return untraced(read, self._tracing)

    def measure(self, optimized: Container[int]) -> None:
        """`optimized` has the ids of the optimizers' own parameters."""
        found, self._found, self._unread = self._found, {}, {}
        stepped, self._stepped = self._stepped, set()
        if len(stepped) < len(self._handles):  # a loop may accumulate for an optimizer that steps less often
            return
        for matrix, held in found.items():
            weight, gradient = matrix.parameter, matrix.gradient
            may_have_master = hasattr(weight, "main_grad") or weight.dtype is not torch.float32
            # A buffer that has been replaced since has not harmed the gradient.
            if held is None or held[0] is not gradient:
                self._readings.add(matrix.tensor, lambda: {SIGNAL: 0.0})
            elif may_have_master or id(weight) in optimized:
                final = torch.take(gradient, positions(gradient, _ELEMENTS))
                self._readings.add(matrix.tensor, _share, leftover=held[1], final=final)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _share(leftover: Array, final: Array) -> dict[str, float]:
    return {SIGNAL: float(np.linalg.norm(leftover) / np.linalg.norm(final)) if leftover.any() else 0.0}
