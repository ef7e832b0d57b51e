"""The hooks on the few layers whose elements are looked at on this step."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.samples import Sample, SampleQueue, pick
from fp8guard.hooks.te import private
from fp8guard.hooks.te.layers import Layer
from fp8guard.hooks.te.operands import Operand, Pass


def is_training_pass(module: torch.nn.Module) -> bool:
    return torch.is_grad_enabled() or (module.training and private.in_checkpoint())


@dataclass
class Findings:
    """What the hooks saw on one step."""

    queue: SampleQueue
    called: bool = False
    fp8_layers: set[Layer] = field(default_factory=set)


class Sampler:
    def __init__(self, tensors: int, warn: Callable[[str], None]) -> None:
        self.findings = Findings(SampleQueue(tensors))
        self.layers: dict[Layer, RemovableHandle] = {}
        self._warn = warn

    def choose(self, layers: Iterable[Layer]) -> None:
        wanted = set(layers)
        for layer in self.layers.keys() - wanted:
            self.layers.pop(layer).remove()
        for layer in wanted - self.layers.keys():
            # First among the hooks: before FSDP frees the weights or a user's hook replaces the output.
            self.layers[layer] = layer.module.register_forward_hook(
                functools.partial(self._on_forward, layer), prepend=True, with_kwargs=True
            )

    def _on_forward(
        self, layer: Layer, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        findings = self.findings
        if module is not layer.module or not is_training_pass(module) or findings.queue.full:
            return
        fp8 = private.ran_in_fp8(module)
        findings.called = True
        if fp8:
            findings.fp8_layers.add(layer)
        call = Pass(layer, args, kwargs)
        # A recompute repeats a forward that was counted, but its output is the one that gets a gradient.
        self._take(layer, call.forward(), fp8=fp8, keep=not private.recomputing())
        result = output[0] if isinstance(output, tuple) else output
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.register_hook(lambda grad: self._take(layer, call.backward(grad), fp8=fp8))

    def _take(self, layer: Layer, operands: Iterator[Operand], *, fp8: bool, keep: bool = True) -> None:
        try:
            with torch.no_grad():
                for operand in operands:
                    if keep:
                        self._queue(layer, operand, fp8=fp8)
        except Exception as error:  # a sample is never worth the run
            self._warn(
                f"cannot sample {type(layer.module).__name__} layers ({type(error).__name__}: {error})"
            )

    def _queue(self, layer: Layer, operand: Operand, *, fp8: bool) -> None:
        queue = self.findings.queue
        direction, slot = layer.slot(operand.tensor)
        state = private.delayed(layer.module, direction)
        if state is None:
            return
        if not fp8:
            queue.add_idle(operand.tensor, operand.values)
            return
        format = private.cast_format(layer.module, direction)
        queue.add(Sample(operand.tensor, pick(operand.values), state.scale[slot].clone(), format))
        if len(state.history) > 1:
            queue.add_value("history_max", operand.tensor, state.history[1:, slot].max())
