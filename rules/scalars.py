"""Compile a tree over run signals to closures on plain floats. They agree with numpy, and never raise."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace

from fp8guard.rules import tree
from fp8guard.rules.run_windows import RunWindow
from fp8guard.rules.verdict import Frame

NAN = math.nan
# A z-score's sigma is at least this share of the mean: after a constant series, rounding is no spike
# but a jump is.
SIGMA_FLOOR = 1e-6
TINY = 1e-300

Windows = Mapping[tuple[str, int], RunWindow]


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


FUNCTIONS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda a, b: a % b if b else NAN,
    "neg": operator.neg,
    "abs": abs,
    "log": lambda a: math.log(a) if a > 0 else -math.inf if a == 0 else NAN,
    "sqrt": lambda a: math.sqrt(a) if a >= 0 else NAN,
    "greater": lambda a, b: a if a >= b else b if b > a else NAN,
    "lesser": lambda a, b: a if a <= b else b if b < a else NAN,
    "fallback": lambda a, b: b if math.isnan(a) else a,
    "zscore": lambda value, mean, std: (value - mean) / max(std, SIGMA_FLOOR * abs(mean) + TINY),
}
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": lambda a, b: (a < b) | (a > b),  # false for NaN, like the others; also right for arrays
}


def compile_quantity(node: tree.Quantity, windows: Windows) -> Callable[[Frame], float]:
    match node:
        case tree.Number(value):
            return lambda frame: value
        case tree.SignalValue("step"):
            return lambda frame: float(frame.step)
        case tree.SignalValue(name):
            return lambda frame: frame.run.get(name, NAN)
        case tree.Statistic(_, signal, length, least):
            return windows[signal, length].reader(node.measure, least)
        case tree.Apply("*", (tree.Number(factor), other) | (other, tree.Number(factor))):
            scaled = compile_quantity(other, windows)
            return lambda frame: factor * scaled(frame)
        case tree.Apply("+", (other, tree.Number(offset))):
            shifted = compile_quantity(other, windows)
            return lambda frame: shifted(frame) + offset
    assert isinstance(node, tree.Apply)
    function = FUNCTIONS[node.function]
    parts = [compile_quantity(part, windows) for part in node.parts]
    if len(parts) == 1:
        (only,) = parts
        return lambda frame: function(only(frame))
    if len(parts) == 2:
        a, b = parts
        return lambda frame: function(a(frame), b(frame))
    return lambda frame: function(*[part(frame) for part in parts])


def compile_condition(node: tree.Condition, windows: Windows) -> Callable[[Frame], bool]:
    match node:
        case tree.Compare(">", _, threshold) if floor := _floor(threshold):
            near = compile_condition(replace(node, right=floor), windows)
            exact = _comparison(node, windows)
            return lambda frame: near(frame) and exact(frame)
        case tree.Compare():
            return _comparison(node, windows)
        case tree.IsNan(signal):
            return lambda frame: math.isnan(frame.run.get(signal, 0.0))
        case tree.CauseIn(causes):
            return lambda frame: frame.cause in causes
    if len(node.parts) == 1:
        return compile_condition(node.parts[0], windows)
    half = len(node.parts) // 2  # halves keep the calls shallow however many parts there are
    first = compile_condition(type(node)(node.parts[:half]), windows)
    rest = compile_condition(type(node)(node.parts[half:]), windows)
    if isinstance(node, tree.AllOf):
        return lambda frame: first(frame) and rest(frame)
    return lambda frame: first(frame) or rest(frame)


def _floor(threshold: tree.Quantity) -> tree.Quantity | None:
    """A quantity that is never above `threshold`, and spares a healthy step the cost of a spread."""
    match threshold:
        case tree.Apply("+", (base, tree.Apply("greater", (first, second)))):
            return tree.Apply("+", (base, second if isinstance(second, tree.Number) else first))
        case tree.Apply(
            "+", (base, tree.Apply("*", (tree.Number(k), tree.Statistic("std" | "mad" | "noise"))))
        ):
            return base if k >= 0 else None
    return None


def _comparison(node: tree.Compare, windows: Windows) -> Callable[[Frame], bool]:
    compare = COMPARISONS[node.operator]
    left, right = compile_quantity(node.left, windows), compile_quantity(node.right, windows)
    match node.left, node.right:  # the usual shapes, with fewer calls
        case tree.SignalValue(name), tree.Number(threshold) if name != "step":
            return lambda frame: compare(frame.run.get(name, NAN), threshold)
        case tree.SignalValue(name), _ if name != "step":
            return lambda frame: name in frame.run and compare(frame.run[name], right(frame))
    return lambda frame: compare(left(frame), right(frame))
