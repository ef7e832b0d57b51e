"""Whether the rules drop a step's update, worked out where the step's values are: on the device.

The host has judged every earlier step, so it knows the windows, streaks, cooldowns and budgets. Those parts
of a rule are computed by the engine's own closures. Only what reads this step's values runs on the device.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8guard.rules import scalars, tree
from fp8guard.rules.catalog import DROPPING
from fp8guard.rules.engine import Engine
from fp8guard.rules.evaluator import Evaluator
from fp8guard.rules.ruleset import Rule
from fp8guard.rules.tensor_windows import EVERY
from fp8guard.rules.vectors import VectorCompiler, array_functions
from fp8guard.rules.verdict import Frame

Value = Any  # a float or a bool that the host knows, or an array on the device
_Closure = Callable[[Frame, Mapping[str, Value]], Value]


@dataclass(frozen=True)
class Device:
    xp: Any
    constant: Callable[[float], Any]
    upload: Callable[[NDArray[Any]], Any]


@dataclass
class _Compiled:
    holds: _Closure
    present: frozenset[str]
    chosen: bytes = b""
    mask: Any = None


class Gate:
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device, self._functions = engine, device, array_functions(device.xp)
        self._compiled = weakref.WeakKeyDictionary[Evaluator, _Compiled]()

    def objection(self, step: int, readable: Collection[str]) -> tuple[str, bool] | None:
        """Why the device could not decide this step from these signals, and whether that will last.

        It is the same on every rank, since it never depends on one rank's tensors.
        """
        passing = None
        for evaluator in self._dropping(step):
            rule = evaluator.rule
            if unknown := sorted(self._of(evaluator).present.difference(readable)):
                why = f"rule {rule.name} can drop an update by `{unknown[0]}`, which only the host knows"
            elif not self._always_drops(rule, step):
                why = f"only the host can tell whether rule {rule.name} drops an update"
            else:
                continue
            if evaluator.per_tensor or rule.streak == 1:
                return why, True
            if evaluator.trigger.ready(step)[0]:
                passing = why, False
        return passing

    def _dropping(self, step: int) -> Iterator[Evaluator]:
        """Rules that read `cause` are left out. They need `replay`, with which the guard waits anyway."""
        for evaluator in self._engine.evaluators:
            rule = evaluator.rule
            if not rule.observes and rule.scope != "cause":
                actions = (self._within_budget(action, step) for stage in rule.ladder for action in stage)
                if not DROPPING.isdisjoint(actions):
                    yield evaluator

    def _within_budget(self, action: str, step: int) -> str:
        replaced = set()
        while action not in replaced and (spent := self._engine.budgets.spent(step, action)):
            replaced.add(action)
            action = spent.then
        return action

    def _always_drops(self, rule: Rule, step: int) -> bool:
        certain = DROPPING - {"rollback"} if rule.rollback.trial else DROPPING
        stages = ((self._within_budget(action, step) for action in stage) for stage in rule.ladder)
        return not any(certain.isdisjoint(stage) for stage in stages)

    def armed(self, step: int) -> list[Evaluator]:
        """The rules that drop this step's update if they hold. Only for a step without an objection."""
        return [each for each in self._dropping(step) if each.trigger.ready(step).any()]

    def signals(self, rules: Sequence[Evaluator]) -> set[str]:
        return {name for each in rules for name in self._of(each).present}

    def holds(self, rules: Sequence[Evaluator], step: int, values: Mapping[str, Value]) -> Value:
        """Whether any of these rules holds. A signal that is not among the `values` is missing."""
        frame, found = Frame(step, {}), []
        with np.errstate(all="ignore"):
            for evaluator in rules:
                held = self._of(evaluator).holds(frame, values)
                if evaluator.per_tensor and held is not False:
                    held = (self._mask(evaluator, step) & held).any()
                found.append(held)
        return _joined(found, operator.or_, decisive=True)

    def _mask(self, evaluator: Evaluator, step: int) -> Any:
        ready, compiled = evaluator.trigger.ready(step), self._of(evaluator)
        chosen = np.zeros_like(ready)
        chosen[evaluator.selection] = ready[evaluator.selection]
        if (key := chosen.tobytes()) != compiled.chosen:
            compiled.chosen, compiled.mask = key, self._device.upload(chosen)
        return compiled.mask

    def _of(self, evaluator: Evaluator) -> _Compiled:
        if (compiled := self._compiled.get(evaluator)) is None:
            condition = evaluator.rule.condition
            tested = {part.signal for part in tree.walk(condition) if isinstance(part, tree.IsNan)}
            present = frozenset(tree.present_signals(condition) | tested) - {"step"}
            holds = self._condition(condition, evaluator.compiler)
            compiled = self._compiled[evaluator] = _Compiled(holds, present)
        return compiled

    def _condition(self, node: tree.Condition, host: VectorCompiler) -> _Closure:
        match node:
            case tree.Compare():
                compare = scalars.COMPARISONS[node.operator]
                sides = self._quantity(node.left, host), self._quantity(node.right, host)
                return lambda *given: _compared(compare, *(side(*given) for side in sides))
            case tree.IsNan(name):
                return lambda _, values: name in values and values[name] != values[name]
        assert isinstance(node, tree.AllOf | tree.AnyOf)
        parts, either = [self._condition(part, host) for part in node.parts], isinstance(node, tree.AnyOf)
        join = operator.or_ if either else operator.and_
        return lambda *given: _joined((part(*given) for part in parts), join, decisive=either)

    def _quantity(self, node: tree.Quantity, host: VectorCompiler) -> _Closure:
        device = self._device
        if tree.present_signals(node) <= {"step"}:
            known = host.quantity(node)
            if tree.reads_tensors(node):
                return lambda frame, _: device.upload(known(frame, EVERY))
            return lambda frame, _: float(known(frame, EVERY))
        if isinstance(node, tree.SignalValue):
            return lambda _, values: values.get(node.name, math.nan)
        assert isinstance(node, tree.Apply)
        parts = [self._quantity(part, host) for part in node.parts]
        on_host, on_device = scalars.FUNCTIONS[node.function], self._functions[node.function]

        def apply(frame: Frame, values: Mapping[str, Value]) -> Value:
            arguments = [part(frame, values) for part in parts]
            if all(isinstance(each, float) for each in arguments):
                return on_host(*arguments)
            return on_device(*(device.constant(a) if isinstance(a, float) else a for a in arguments))

        return apply


def _compared(compare: Callable[[Any, Any], Any], left: Value, right: Value) -> Value:
    missing = any(isinstance(side, float) and math.isnan(side) for side in (left, right))
    return not missing and compare(left, right)


def _joined(values: Any, join: Callable[[Any, Any], Any], *, decisive: bool) -> Value:
    """What the host knows decides at once, or drops out, and costs no kernel."""
    unknown = []
    for value in values:
        if value is decisive:
            return decisive
        if not isinstance(value, bool):
            unknown.append(value)
    return functools.reduce(join, unknown) if unknown else not decisive
