"""Are a layer's two backward products right, and does the optimizer get the sum of the weight's gradients?"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.backward import LinearCall, norms
from fp8guard.hooks.edges import call_graph, leaves_below, on_output_gradient
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks import weight_gradient
from fp8guard.training.measure.checks.linears import (
    Linears,
    is_stated_linear,
    main_tensors,
    may_bend_gradients,
)
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.product_check import ProductCheck
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.measure.checks.weight_gradient import WeightGradient
from fp8guard.training.optim.optimizers import Optimization

SIGNAL = "layer_input_gradient_error"
_MOST_CALLS = 256
_INPUTS = 2  # the second micro-batch may take another path than the first, such as a cached weight
_CLEARLY_RIGHT = 0.1  # an error of the input's gradient
_TYPICAL = 0.1  # of the mean norm of all tokens' gradients; far smaller ones may rightly round to zero


class _Turn:
    """One matrix on one step."""

    def __init__(self, weight: WeightGradient, call: LinearCall) -> None:
        self.weight, self.flip, self.slack = weight, call.flip, call.slack
        self.calls = 0
        self.handles: list[RemovableHandle] = []  # a loop that keeps its losses keeps the hooked nodes too
        self.inputs: list[torch.Tensor] = []  # for `_input_error`
        self.withheld: list[tuple[torch.Tensor, list[Any]]] = []  # likewise, with the leaves that got None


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

    def see_input(self, gradient: torch.Tensor | None, *, source: Any) -> None:
        """`source` is the input's node, if a custom backward pass lies between it and the output."""
        found, self._exact, call, turn = self._exact, None, self._call, self._turn
        leaves = leaves_below(source) if found and gradient is None and len(turn.withheld) < _INPUTS else []
        if found is not None and (leaves or is_plain(gradient)):
            exact, terms, sizes = found
            errors = norms(exact if gradient is None else call.tokens(call.own(gradient)) - exact)
            rows = torch.stack(
                [errors, norms(exact), terms, call.tokens(sizes), sizes.mean().expand_as(terms)]
            )
            if leaves:
                turn.withheld.append((rows, leaves))
            else:
                turn.inputs.append(rows)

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

    def _careful(self, matrix: Matrix, hook: Callable[..., None], **given: Any) -> Callable[[Any], None]:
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
        (to_input, to_weight), torch_multiplies, does_more, _ = call_graph(output, (x, weight))
        stated = is_stated_linear(matrix.module)
        if not stated and (does_more or (torch_multiplies and may_bend_gradients(matrix.module))):
            call.checks_input = turn.weight.checks_products = False
        # A ReLU inside the layer may rightly leave a channel or a token without a gradient.
        turn.weight.dense &= stated and not (does_more or torch_multiplies) and call.slack == 1
        to_input = to_input if call.checks_input else None
        backward = _Backward(turn, call, to_input=to_input is not None, to_weight=to_weight is not None)
        turn.handles += [
            on_output_gradient(output, each) for each in (backward.note_mode, careful(backward.begin))
        ]
        if to_input is not None:
            source = None if torch_multiplies else x.grad_fn
            turn.handles.append(to_input.on_gradient(careful(backward.see_input, source=source)))
        if to_weight is not None:
            custom = isinstance(to_weight.node, torch.autograd.function.BackwardCFunction)
            turn.handles.append(to_weight.on_gradient(careful(backward.see_weight, may_defer=custom)))

    def measure(self, *, accumulated: bool = True) -> None:
        """After the passes. Without `accumulated`, they were not those whose gradients the optimizer gets."""
        turns, self._waiting = self._turns, set()
        self.forget()
        for matrix, turn in turns.items():
            add = functools.partial(self._add, matrix, turn.flip)
            turn.inputs += [
                rows for rows, leaves in turn.withheld if self._is_owed(matrix, leaves, accumulated)
            ]
            if turn.inputs:
                calls = {f"call{at}": each for at, each in enumerate(turn.inputs)}
                add(_input_error, slack=turn.slack, dense=turn.weight.dense, **calls)
            turn.weight.finish(matrix.gradient if accumulated else None, add)

    def _is_owed(self, matrix: Matrix, leaves: list[Any], accumulated: bool) -> bool:
        """A layer may return None to stop a gradient, but not so that a trained parameter gets none."""
        optimized = {id(slot.parameter) for slot in self._optimization.slots()}
        trained = [each for each in leaves if id(each) in optimized]
        starved = accumulated and any(
            each.grad is None and not hasattr(each, "main_grad") for each in trained
        )
        return bool(trained) and (
            is_stated_linear(matrix.module) or (starved and not may_bend_gradients(matrix.module))
        )

    def forget(self) -> None:
        for turn in self._turns.values():
            for handle in (*turn.handles, *turn.weight.handles):
                handle.remove()
        self._turns = {}

    def _add(self, matrix: Matrix, flip: bool, formula: Callable[..., Any], **given: Any) -> None:
        def if_a_product(**arrays: Any) -> Any:
            # A layer that meant to do more than its product would also do more in its backward pass.
            if matrix in self.linears.unexplained and formula(**arrays).get(SIGNAL, 1) < _CLEARLY_RIGHT:
                self.linears.revise(matrix, flip)
            return formula(**arrays) if self.linears.is_a_product(matrix, flip) else {}

        self._readings.add(matrix.tensor, if_a_product, **given)


def _token_error(errors: Array, exact: Array, dense: bool) -> float:
    """The mean, unless a token of a usual size got only zeros, which rounding never gives."""
    zeroed = exact[np.abs(errors - exact) <= 1e-5 * exact].max(initial=0) if dense else 0
    return float(max(errors.mean(), min(zeroed, exact.mean()) if zeroed else 0))


def _input_error(slack: float, dense: bool, **calls: Array) -> dict[str, float]:
    """That of the worse call. Each gives five figures for each of its chosen tokens."""
    rows = (each.reshape(5, -1) for each in calls.values())
    errors, sizes, shares = np.array(
        [
            (_token_error(error, exact, dense), np.maximum(exact, terms).mean(), own.mean() / usual[0])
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
