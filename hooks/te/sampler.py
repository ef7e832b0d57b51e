"""The hooks on the few layers whose elements are looked at on this step."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import REPEATING, Tracing, untraced
from fp8guard.hooks.samples import DynamicSample, Sample, SampleQueue, pick, pick_gains, unnoticed
from fp8guard.hooks.te import private
from fp8guard.hooks.te.layers import GRAD_OUTPUT, WEIGHT, Layer
from fp8guard.hooks.te.op_operands import OpPass
from fp8guard.hooks.te.operands import AttentionPass, Operand, Pass, weights
from fp8guard.hooks.te.private.ops import Op
from fp8guard.hooks.te.recompute import values_of


def is_training_pass(module: torch.nn.Module) -> bool:
    return torch.is_grad_enabled() or (module.training and private.in_checkpoint())


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@dataclass
class StepObservations:
    """What the hooks saw on one step."""

    queue: SampleQueue
    called: bool = False
    fp8_layers: set[Layer] = field(default_factory=set)
    other_layers: set[Layer] = field(default_factory=set)
    heard: set[Layer] = field(default_factory=set)  # in any kind of pass
    cast_without_grad: set[Layer] = field(default_factory=set)
    recomputed_outside_fp8: set[Layer] = field(default_factory=set)


class Sampler:
    def __init__(
        self,
        layers: Sequence[Layer],
        tensors: int,
        casts_of: Callable[[Layer], Any],
        tracing: Tracing,
        warn: Callable[[str], None],
    ) -> None:
        """`casts_of` gives the module that holds a layer's quantizers, or the `Casts` in its place."""
        self._casts_of = casts_of
        self.findings = StepObservations(SampleQueue(tensors))
        self.captured: set[Any] = set()
        self._callers = {layer.caller for layer in layers}
        self._tracing, self._warn = tracing, warn
        self._wanted: dict[Any, list[Layer]] = {}
        self._tensors: Collection[int] = ()
        self._weighed: Collection[int] = ()
        self._handles: dict[Any, RemovableHandle] = {}
        self._heard: set[Any] | None = None  # in a compiled model, the modules that still run in Python
        self._hook = untraced(self._on_forward, tracing)

    def choose(self, layers: Iterable[Layer], tensors: Collection[int], weighed: Collection[int]) -> None:
        self._wanted, self._tensors, self._weighed = {}, tensors, weighed
        for layer in layers:
            self._wanted.setdefault(layer.caller, []).append(layer)
        if self._heard is not None:
            return
        if self._tracing.happened:  # hooks that came and went would be missed, or cost a compile each
            self._heard = set()
        hooked = self._wanted.keys() if self._heard is None else self._callers
        for caller in self._handles.keys() - hooked:
            self._handles.pop(caller).remove()
        for caller in hooked - self._handles.keys():
            # First among the hooks: before FSDP frees the weights or a user's hook replaces the output.
            self._handles[caller] = caller.register_forward_hook(self._hook, prepend=True, with_kwargs=True)

    def inside_graph(self, layer: Layer) -> bool:
        return bool(self._heard) and layer.caller not in (self._heard or ())

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles, self._wanted = {}, {}

    def _on_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if REPEATING.active:
            return
        if self._heard is not None:
            self._heard.add(module)
        if module not in self._wanted:
            return
        self.findings.heard.update(self._wanted[module])
        if not is_training_pass(module):
            if module.training and private.fp8_enabled():
                cast = (layer for layer in self._wanted[module] if private.ran_in_fp8(self._casts_of(layer)))
                self.findings.cast_without_grad.update(cast)
            return
        if capturing():
            self.captured.add(module)
            return
        for layer in self._wanted[module]:
            self._sample(layer, args, kwargs, output[0] if isinstance(output, tuple) else output)

    def _sample(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        findings, is_op = self.findings, isinstance(layer.module, Op)
        casts = self._casts_of(layer)
        fp8 = private.ran_in_fp8(casts) and (not is_op or private.fp8_enabled())
        findings.called = True
        (findings.fp8_layers if fp8 else findings.other_layers).add(layer)
        if not fp8 and layer in findings.cast_without_grad and _in_backward():
            findings.recomputed_outside_fp8.add(layer)
        stored = private.delayed(casts, private.FORWARD) is not None
        if not self._tensors or not (fp8 or stored):
            return
        call = OpPass(layer) if is_op else AttentionPass(layer) if layer.is_attention else Pass(layer)
        forward = itertools.chain(weights(layer), call.forward(args, kwargs, None if stored else output))
        # A recompute repeats a forward that was counted, but its output is the one that gets a gradient.
        self._take(layer, forward, fp8=fp8, keep=not private.recomputing())
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda grad: self._take(layer, call.backward(grad), fp8=fp8))

    def _take(self, layer: Layer, operands: Iterable[Operand], *, fp8: bool, keep: bool = True) -> None:
        with unnoticed(layer.caller, self._warn):
            for operand in operands:
                if not keep or not self._wants(layer, operand.tensor):
                    continue
                direction, slot = layer.slot(operand.tensor)
                casts = self._casts_of(layer)
                if state := private.delayed(casts, direction):
                    self._queue_stored(layer, operand, state, fp8=fp8)
                elif fp8:
                    self._queue_dynamic(layer, operand, private.quantizer(casts, direction, slot))

    def _wants(self, layer: Layer, tensor: int) -> bool:
        """Every micro-batch casts a weight alike."""
        again = (tensor - layer.first) % 3 == WEIGHT and tensor in self.findings.queue.seen
        return tensor in self._tensors and (not again or private.splits(layer.module))

    def _weight_for(self, layer: Layer, tensor: int) -> torch.Tensor | None:
        """The weight that an input meets, if the input is to be weighed."""
        if tensor not in self._weighed:
            return None
        pieces = (values_of(each.values) for each in weights(layer) if each.tensor == tensor + WEIGHT)
        whole = [piece for piece in pieces if piece is not None]
        return torch.cat(whole) if len(whole) > 1 else next(iter(whole), None)

    def _queue_stored(self, layer: Layer, operand: Operand, state: private.Delayed, *, fp8: bool) -> None:
        queue, (direction, slot) = self.findings.queue, layer.slot(operand.tensor)
        if private.is_quantized(operand.values):
            return
        if not fp8:
            queue.add_amax(operand.tensor, operand.values, idle=True)
            return
        format = private.cast_format(layer.module, direction)
        if len(state.history) > 1 and operand.tensor not in queue.seen:
            queue.add_value("history_max", operand.tensor, state.history[1:, slot].amax())
        gains = pick_gains(operand.values, self._weight_for(layer, operand.tensor))
        queue.add(Sample(operand.tensor, pick(operand.values), state.scale[slot].clone(), format, gains))

    def _queue_dynamic(self, layer: Layer, operand: Operand, quantizer: Any) -> None:
        queue, tensor = self.findings.queue, operand.tensor
        if private.is_quantized(operand.values):
            queue.add_amax(tensor, operand.values.dequantize())
        elif scaling := private.scaling(quantizer):
            weight, is_gradient = self._weight_for(layer, tensor), (tensor - layer.first) % 3 == GRAD_OUTPUT
            queue.add(DynamicSample.of(tensor, operand.values, scaling, weight, is_gradient=is_gradient))
        elif quantizer is not None:
            queue.add_amax(tensor, operand.values)
            self._warn(f"only amax is measured for casts by this {type(quantizer).__name__}")
