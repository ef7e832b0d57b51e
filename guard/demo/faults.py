"""Seven injected faults that survive gradient clipping and skipping non-finite steps.

Each takes the `step` at which it strikes, the `layers` it strikes and a `size`. None tells the guard.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from fp8guard.demo.model import IGNORED_CHANNEL, LAYERS

if TYPE_CHECKING:
    from fp8guard.demo.training import Run


@dataclass(frozen=True)
class Fault:
    step: int = 200
    layers: tuple[str, ...] = LAYERS
    size: float = 1.0

    name: ClassVar[str]
    cure: ClassVar[str]  # the cheapest action that works; for judging a run afterwards

    def before_step(self, run: Run) -> None:
        if run.step == self.step:
            self.strike(run, [run.model.get_submodule(name) for name in self.layers])

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        raise NotImplementedError


def _multiply_input(module: nn.Module, factor: float) -> torch.utils.hooks.RemovableHandle:
    # First in line, so that the fault looks like the work of the layer before.
    return module.register_forward_pre_hook(lambda _, args: (args[0] * factor,), prepend=True)


def _divide_output(module: nn.Module, factor: float) -> torch.utils.hooks.RemovableHandle:
    return module.register_forward_hook(lambda _, args, output: output / factor)


@dataclass(frozen=True)
class ActivationPoison(Fault):
    """One evaluation pass with inputs `size` times too large stays in the amax history."""

    size: float = 1e6
    name = "activation-poison"
    cure = "rescale"

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for module in modules:
                hooks.enter_context(_multiply_input(module, self.size))
                hooks.enter_context(_divide_output(module, self.size))
            run.loss(run.batch())


@dataclass(frozen=True)
class GradientPoison(Fault):
    """One backward pass of a loss `size` times too large stays in the amax histories. It ignores `layers`."""

    size: float = 1e12
    name = "gradient-poison"
    cure = "rescale"

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        def amplify(_: nn.Module, args: Any, loss: Tensor) -> None:
            loss.register_hook(lambda grad: grad * self.size)
            hook.remove()

        hook = run.model.register_forward_hook(amplify)


@dataclass(frozen=True)
class FrozenScale(Fault):
    """An Inf in the input's amax history freezes its scale; the input then grows `size` times for good."""

    size: float = 10.0
    name = "frozen-scale"
    cure = "rescale"

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        for module in modules:
            layer: Any = module
            layer.fp8_meta["scaling_fwd"].amax_history[-1, 0] = float("inf")
            _multiply_input(module, self.size)
            _divide_output(module, self.size)


@dataclass(frozen=True)
class OutlierChannel(Fault):
    """An input channel that the weight ignores holds `size` for good, so the others round to zero."""

    layers: tuple[str, ...] = tuple(name for name in LAYERS if name.endswith("mlp.up"))
    size: float = 1e6
    name = "outlier-channel"
    cure = "bf16"

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        def add_outlier(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            x = args[0].clone()
            x[..., IGNORED_CHANNEL] = self.size
            return (x,)

        for module in modules:
            module.register_forward_pre_hook(add_outlier, prepend=True)


@dataclass(frozen=True)
class WeightFlip(Fault):
    """Bit number `size` of one weight flips. Bit 30 is the top of the exponent."""

    layers: tuple[str, ...] = ("blocks.0.mlp.up",)
    size: float = 30
    name = "weight-flip"
    cure = "rollback"

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        for module in modules:
            module.get_parameter("weight").data.view(torch.int32)[0, 0] ^= 1 << int(self.size)


@dataclass(frozen=True)
class AdamSign(Fault):
    """`size` of a weight's Adam second moments change sign, so the next update writes NaN."""

    layers: tuple[str, ...] = ("blocks.0.mlp.up",)
    size: float = 64
    name = "adam-sign"
    cure = "rollback"

    def strike(self, run: Run, modules: list[nn.Module]) -> None:
        for module in modules:
            run.optimizer.state[module.get_parameter("weight")]["exp_avg_sq"].view(-1)[
                : int(self.size)
            ].neg_()


@dataclass(frozen=True)
class LrBurst(Fault):
    """The whole model's learning rate is `size` times too high for `steps` steps."""

    size: float = 30.0
    steps: int = 10
    name = "lr-burst"
    cure = "rollback"

    def before_step(self, run: Run) -> None:
        if self.step <= run.step < self.step + self.steps:
            for group in run.optimizer.param_groups:
                group["lr"] *= self.size


FAULTS: dict[str, type[Fault]] = {
    fault.name: fault
    for fault in (
        ActivationPoison,
        GradientPoison,
        FrozenScale,
        OutlierChannel,
        WeightFlip,
        AdamSign,
        LrBurst,
    )
}
