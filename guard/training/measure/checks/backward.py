"""Are a layer's two backward products right, and does the optimizer get the sum of the weight's gradients?"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.backward import LinearCall, norms
from fp8guard.hooks.edges import call_graph, on_output_gradient
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks import weight_gradient
from fp8guard.training.measure.checks.linears import Linears, main_tensors, may_bend_gradients
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.product_check import ProductCheck
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.measure.checks.weight_gradient import WeightGradient
from fp8guard.training.optim.optimizers import Optimization

SIGNAL = "layer_input_gradient_error"
_MOST_CALLS = 256
_INPUTS = 2  # the second micro-batch may take another path than the first, such as a cached weight
_TYPICAL = 0.1  # of the mean norm of all tokens' gradients; far smaller ones may rightly round to zero


class _Turn:
    """One matrix on one step."""

    def __init__(self, weight: WeightGradient, call: LinearCall) -> None:
        self.weight, self.flip, self.slack = weight, call.flip, call.slack
        self.calls = 0
        self.handles: list[RemovableHandle] = []  # a loop that keeps its losses keeps the hooked nodes too
        self.inputs: list[torch.Tensor] = []  # for `_input_error`


class _Backward:
    """One call, from the gradient of its output to those of its input and its weight."""

    def __init__(self, turn: _Turn, call: LinearCall, *, to_input: bool, to_weight: bool) -> None:
        self._turn, self._call = turn, call
        self._to_input, self._to_weight = to_input, to_weight
        self._exact: tuple[torch.Tensor, ...] | None = None
        self._part: Any = None

    def note_mode(self, _: Any) -> None:
        """After `create_graph`, second derivatives reach the call's nodes by other ways than its output."""
        if torch.is_grad_enabled():
            self._to_input = self._to_weight = False

    def begin(self, gradient: torch.Tensor | None) -> None:
        if gradient is None or not is_plain(gradient):
            return
        turn, call, dy = self._turn, self._call, self._call.own(gradient)
        if self._to_input and len(turn.inputs) < _INPUTS and (found := call.input_gradient(dy)) is not None:
            self._exact = *found, norms(dy)
        if self._to_weight and (block := call.weight_gradient(dy)) is not None:
            self._part = turn.weight.expect(block)

    def see_input(self, gradient: torch.Tensor | None) -> None:
        found, self._exact, call = self._exact, None, self._call
        if found is not None and gradient is not None and is_plain(gradient):
            exact, terms, sizes = found
            errors = norms(call.tokens(call.own(gradient)) - exact)
            self._turn.inputs.append(
                torch.stack([errors, norms(exact), terms, call.tokens(sizes), sizes.mean().expand_as(terms)])
            )

    def see_weight(self, gradient: torch.Tensor | None, *, may_defer: bool) -> None:
        part, self._part = self._part, None
        self._turn.weight.produced(part, gradient, may_defer=may_defer)


class BackwardCheck(ProductCheck):
    def __init__(
        self,
        linears: Linears,
        hooks: StepHooks,
        readings: Readings,
        optimization: Optimization,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(linears, hooks, readings)
        self._optimization, self._warn = optimization, warn
        self._turns: dict[Matrix, _Turn] = {}

    def _careful(self, matrix: Matrix, hook: Callable[..., None], **given: bool) -> Callable[[Any], None]:
        def call(tensor: Any) -> None:
            with unnoticed(matrix.module, self._warn), torch._C._DisableAutocast():
                hook(tensor, **given)

        return call

    def _see(self, matrix: Matrix, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        x, splits, output = main_tensors(args, kwargs, output)
        if matrix not in self._waiting or x is None or output.grad_fn is None:
            return
        turn, weight = self._turns.get(matrix), matrix.parameter
        with torch._C._DisableAutocast():
            call = (
                self.linears.call(matrix, x, splits, output) if not turn or turn.calls < _MOST_CALLS else None
            )
        if call is None:
            if turn is not None:
                turn.weight.note_unseen()
            return
        careful = functools.partial(self._careful, matrix)
        if turn is None:
            gradient = WeightGradient(weight, call, self._optimization, careful)
            turn = self._turns[matrix] = _Turn(gradient, call)
        turn.calls += 1
        (to_input, to_weight), torch_multiplies = call_graph(output, (x, weight))
        if torch_multiplies and may_bend_gradients(matrix.module):
            call.checks_input = turn.weight.checks_products = False
        to_input = to_input if call.checks_input else None
        backward = _Backward(turn, call, to_input=to_input is not None, to_weight=to_weight is not None)
        turn.handles += [
            on_output_gradient(output, each) for each in (backward.note_mode, careful(backward.begin))
        ]
        if to_input is not None:
            turn.handles.append(to_input.on_gradient(careful(backward.see_input)))
        if to_weight is not None:
            custom = isinstance(to_weight.node, torch.autograd.function.BackwardCFunction)
            turn.handles.append(to_weight.on_gradient(careful(backward.see_weight, may_defer=custom)))

    def measure(self, *, accumulated: bool = True) -> None:
        """After the passes. Without `accumulated`, they were not those whose gradients the optimizer gets."""
        turns, self._waiting = self._turns, set()
        self.forget()
        for matrix, turn in turns.items():
            add = functools.partial(self._add, matrix, turn.flip)
            if turn.inputs:
                add(
                    _input_error,
                    slack=turn.slack,
                    **{f"call{at}": each for at, each in enumerate(turn.inputs)},
                )
            turn.weight.finish(matrix.gradient if accumulated else None, add)

    def forget(self) -> None:
        for turn in self._turns.values():
            for handle in (*turn.handles, *turn.weight.handles):
                handle.remove()
        self._turns = {}

    def _add(self, matrix: Matrix, flip: bool, formula: Callable[..., Any], **given: Any) -> None:
        def if_a_product(**arrays: Any) -> Any:
            return formula(**arrays) if self.linears.is_a_product(matrix, flip) else {}

        self._readings.add(matrix.tensor, if_a_product, **given)


def _input_error(slack: float, **calls: Array) -> dict[str, float]:
    """That of the worse call. Each gives five figures for each of its chosen tokens."""
    rows = (each.reshape(5, -1) for each in calls.values())
    errors, sizes, shares = np.array(
        [
            (error.mean(), np.maximum(exact, terms).mean(), own.mean() / usual[0])
            for error, exact, terms, own, usual in rows
        ]
    ).T
    usable = (shares > _TYPICAL) & (sizes > 0)
    sizes = slack * np.maximum(sizes, sizes.mean() / 2)  # calls share a delayed scale, which suits the larger
    return {SIGNAL: float((errors / sizes)[usable].max())} if usable.any() else {}


def add_worse(signals: dict[str, Array]) -> None:
    """A rule's streak ends only on a step that has all its signals, and a layer may have only one product."""
    if found := [signals[name] for name in (SIGNAL, weight_gradient.SIGNAL) if name in signals]:
        signals["layer_backward_error"] = np.fmax.reduce(found)
