"""Whether the rules drop a step's update, worked out where the step's values are: on the device.

The host has judged every earlier step, so it knows the windows, streaks, cooldowns and budgets. Those parts
of a rule are computed by the engine's own closures. Only what reads this step's values runs on the device.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8guard.rules import scalars, tree
from fp8guard.rules.catalog import CHECK_SIGNALS, DROPPING
from fp8guard.rules.engine import Engine
from fp8guard.rules.evaluator import Evaluator
from fp8guard.rules.tensor_windows import EVERY
from fp8guard.rules.vectors import VectorCompiler, array_functions
from fp8guard.rules.verdict import Frame

Value = Any  # a float or a bool that the host knows, or an array on the device
_Closure = Callable[[Frame, Mapping[str, Value]], Value]


def weight_of(signal: str) -> str:
    """The name of a value that is 0 if the step lacks `signal`. A NaN in its place is then no reading."""
    return f"weight of {signal}"


@dataclass(frozen=True)
class Device:
    xp: Any
    constant: Callable[[float], Any]
    upload: Callable[[NDArray[Any]], Any]


@dataclass(eq=False)
class GateRule:
    """A rule that can drop an update."""

    evaluator: Evaluator
    holds: _Closure
    present: frozenset[str]  # the signals whose values of this step it reads
    always_drops: bool
    chosen: bytes = b""
    mask: Any = None

    def is_ready(self, step: int) -> bool:
        rule, trigger = self.evaluator.rule, self.evaluator.trigger
        if rule.streak > 1 and not trigger.running:
            return False
        return (rule.streak == 1 and not rule.cooldown) or bool(trigger.ready(step).any())


class Gate:
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device, self._functions = engine, device, array_functions(device.xp)
        self._basis: object = None
        self._rules: list[GateRule] = []

    def _dropping(self, step: int) -> list[GateRule]:
        """Rules that read `cause` are left out. They need `replay`, with which the guard waits anyway."""
        evaluators, replaced = self._engine.evaluators, self._engine.budgets.replacements(step)
        if self._basis == (evaluators, replaced):
            return self._rules
        self._basis, self._rules = (evaluators, replaced), []
        for evaluator in evaluators:
            rule, condition = evaluator.rule, evaluator.rule.condition
            stages = [{replaced.get(action, action) for action in stage} for stage in rule.ladder]
            # A rule whose budget is spent still drops an update that is not finite.
            if (
                rule.observes
                or rule.scope == "cause"
                or all(map(DROPPING.isdisjoint, (*rule.ladder, *stages)))
            ):
                continue
            certain = DROPPING - {"rollback"} if rule.rollback.trial else DROPPING
            tested = {part.signal for part in tree.walk(condition) if isinstance(part, tree.IsNan)}
            # The checks also measure layers outside FP8, for which the device has no place.
            checks = tree.windowed_signals(condition) & CHECK_SIGNALS
            present = frozenset(tree.present_signals(condition) | tested | checks) - {"step"}
            holds = self._condition(condition, evaluator.compiler)
            self._rules.append(GateRule(evaluator, holds, present, not any(map(certain.isdisjoint, stages))))
        return self._rules

    def objection(self, step: int, readable: Set[str]) -> tuple[str, bool] | None:
        """Why the device could not decide this step from these signals, and whether that will last.

        It is the same on every rank, since it never depends on one rank's tensors.
        """
        passing = None
        for each in self._dropping(step):
            if each.always_drops and each.present <= readable:
                continue
            lasts = each.evaluator.per_tensor or each.evaluator.rule.streak == 1
            if not (lasts or each.is_ready(step)):
                continue
            name = each.evaluator.rule.name
            why = f"only the host can tell whether rule {name} drops an update"
            if unknown := sorted(each.present - readable):
                why = f"rule {name} can drop an update by `{unknown[0]}`, which only the host knows"
            if lasts:
                return why, True
            passing = why, False
        return passing

    def armed(self, step: int) -> tuple[list[GateRule], list[GateRule]]:
        """The tensor rules and the run rules that drop this step's update if they hold.

        Only for a step without an objection.
        """
        ready = [each for each in self._dropping(step) if each.is_ready(step)]
        return [r for r in ready if r.evaluator.per_tensor], [r for r in ready if not r.evaluator.per_tensor]

    def holds(
        self, rules: Sequence[GateRule], step: int, values: Mapping[str, Value], emptied: Collection[str] = ()
    ) -> Value:
        """Whether any of these rules holds, which are all of one scope. Other signals are missing.

        The run windows over the `emptied` signals count as empty.
        """
        frame, found = Frame(step, {}), []
        windows = self._engine.windows_emptied(emptied) if emptied else contextlib.nullcontext()
        with windows, np.errstate(all="ignore"):
            for each in rules:
                held = each.holds(frame, values)
                found.append(self._masked(each, step, held) if each.evaluator.per_tensor else held)
        held = _joined(found, operator.or_, decisive=True)
        return held if isinstance(held, bool) or not held.ndim else held.any()

    def _masked(self, rule: GateRule, step: int, held: Value) -> Value:
        if held is False:
            return False
        evaluator = rule.evaluator
        if rule.mask is None or evaluator.rule.streak > 1 or evaluator.rule.cooldown:
            ready = evaluator.trigger.ready(step)
            chosen = np.zeros_like(ready)
            chosen[evaluator.selection] = ready[evaluator.selection]
            if (key := chosen.tobytes()) != rule.chosen:
                rule.chosen, rule.mask = key, self._device.upload(chosen)
        return rule.mask & held

    def _condition(self, node: tree.Condition, host: VectorCompiler) -> _Closure:
        match node:
            case tree.Compare():
                compare = scalars.COMPARISONS[node.operator]
                left, right = self._quantity(node.left, host), self._quantity(node.right, host)
                return lambda *given: _compared(compare, left(*given), right(*given))
            case tree.IsNan(name):
                return lambda _, values: _is_nan(values, name)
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


def _is_nan(values: Mapping[str, Value], name: str) -> Value:
    return name in values and (values[name] != values[name]) & (values.get(weight_of(name), 1.0) > 0)


def _compared(compare: Callable[[Any, Any], Any], left: Value, right: Value) -> Value:
    missing = any(isinstance(side, float) and math.isnan(side) for side in (left, right))
    return not missing and compare(left, right)


def _joined(values: Iterable[Value], join: Callable[[Any, Any], Any], *, decisive: bool) -> Value:
    """What the host knows decides at once, or drops out, and costs no kernel."""
    unknown = []
    for value in values:
        if value is decisive:
            return decisive
        if not isinstance(value, bool):
            unknown.append(value)
    return functools.reduce(join, unknown) if unknown else not decisive
