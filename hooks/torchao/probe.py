"""One forward for all of torchao's layers, which samples them and runs them outside FP8.

Hooks will not do: a compiled graph ignores those added after it was traced, and one that differs from
layer to layer gives each compiled block a graph of its own. This code is the same everywhere and at all
times, and the compiler sees only one flag a layer.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import Tracing, forget_graphs
from fp8guard.hooks.scaling import Scaling
from fp8guard.hooks.torchao import private, slots

_ATTRIBUTE = "_fp8guard"
Look = Callable[[Any, torch.Tensor, torch.Tensor], None]


class Calls:
    """Whether any of one model's layers has run a training pass eagerly."""

    seen = False


class Probe:
    """What the shared forward knows about one layer."""

    def __init__(self, scalings: tuple[Scaling | None, ...], calls: Calls, device: torch.device) -> None:
        self.scalings, self.calls = scalings, calls
        self.switched = self.captured = False
        self.look: Look | None = None  # set while the layer is sampled
        self.move(device)

    def move(self, device: torch.device) -> None:
        self.slots = tuple(slots.empty(scaling, device) for scaling in self.scalings)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model, such as an EMA, is neither watched nor switched


def _outside_fp8(module: Any, input: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return F.linear(input, module.weight, module.bias)
    # In FP8 the layer accepts BF16 inputs with FP32 weights, and returns the input's type.
    bias = None if module.bias is None else module.bias.to(input.dtype)
    return F.linear(input, module.weight.to(input.dtype), bias)


def _in_graph(probe: Probe, module: Any, input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    slots.write(probe.slots[0], input, None if probe.switched else probe.scalings[0])
    if probe.switched:
        return output
    slots.write(probe.slots[1], module.weight, probe.scalings[1])
    return slots.write_gradient(probe.slots[2], output, probe.scalings[2])


class Patch:
    """Shared by all guards in the process, and in place until the last one closes."""

    def __init__(self) -> None:
        self.tracing = Tracing()
        self._users = 0
        self._undo: Callable[[], None] | None = None

    def attach(self, probes: dict[Any, Probe]) -> None:
        self._users += 1
        if self._undo is None:
            self._undo = private.replace_forward(self._wrap, _ATTRIBUTE)
            forget_graphs()
        for module, probe in probes.items():
            vars(module)[_ATTRIBUTE] = probe

    def detach(self, probes: dict[Any, Probe]) -> None:
        for module, probe in probes.items():
            if vars(module).get(_ATTRIBUTE) is probe:
                del vars(module)[_ATTRIBUTE]
        self._users -= 1
        if not self._users and self._undo is not None:
            self._undo()
            if self.tracing.happened:
                forget_graphs()
            self._undo, self.tracing.happened = None, False

    def _wrap(self, in_fp8: Any) -> Any:
        note = self.tracing.note

        def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
            probe: Probe | None = self._fp8guard
            output: torch.Tensor
            output = (
                _outside_fp8(self, input) if probe is not None and probe.switched else in_fp8(self, input)
            )
            if torch.compiler.is_compiling():
                note()
                if probe is not None and torch.is_grad_enabled():
                    return _in_graph(probe, self, input, output)
            elif probe is not None and torch.is_grad_enabled():
                probe.calls.seen = True
                if capturing():
                    probe.captured = True
                elif probe.look is not None:
                    probe.look(self, input, output)
            return output

        return functools.update_wrapper(forward, in_fp8)


PATCH = Patch()
