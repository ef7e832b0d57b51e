"""One rule at work: its compiled condition, its windows and its trigger."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8guard.rules import scalars, tree
from fp8guard.rules.catalog import CHECK_SIGNALS, DROPPING, TENSOR_SIGNALS
from fp8guard.rules.packing import COUNT, FLOAT, STEP, Packer, packed_bytes
from fp8guard.rules.reasons import Explainer
from fp8guard.rules.ruleset import Rule, matches_layer
from fp8guard.rules.tensor_windows import EVERY, TensorWindow, Where
from fp8guard.rules.trigger import Trigger
from fp8guard.rules.vectors import NOTHING, VectorCompiler
from fp8guard.rules.verdict import Frame, Indices, LrOptions, TensorName, Verdict
from fp8guard.rules.window_plans import WindowPlan, plan_rule

THE_RUN: Indices = np.zeros(1, np.intp)  # a run rule's one "tensor"
SharedWindows = dict[WindowPlan, list[tuple[Any, TensorWindow]]]  # each with the state that it began from


def _select(rule: Rule, tensors: Sequence[TensorName]) -> Where:
    if not (rule.layers or rule.tensors):
        return EVERY
    layers = {layer for layer in {name[0] for name in tensors} if matches_layer(rule.layers, layer)}
    return np.flatnonzero(
        [layer in layers and kind in (rule.tensors or (kind,)) for layer, kind, _ in tensors]
    )


def _is_shared(plan: WindowPlan, rule: Rule) -> bool:
    """Windows that leave out no value stay equal. But a rule that observes may empty its own."""
    return plan.takes_all and not rule.observes


def state_bytes(rules: Iterable[Rule], in_fp8: int, plain: int = 0) -> int:
    """What the saved state of these rules can grow to, for so many tensors. Run rules keep little."""
    per_tensor, tensors = [rule for rule in rules if rule.scope == "tensor"], in_fp8 + plain
    # Equal windows are stored once. Only the checks measure a plain tensor.
    values = {
        (plan.key, None if _is_shared(plan, rule) else rule.name): plan.length
        * (tensors if plan.signal in CHECK_SIGNALS else in_fp8)
        for rule in per_tensor
        for plan in plan_rule(rule)
        if plan.signal in TENSOR_SIGNALS
    }
    windows = (packed_bytes(count, FLOAT) + packed_bytes(tensors, COUNT, COUNT) for count in values.values())
    return sum(windows) + len(per_tensor) * packed_bytes(tensors, COUNT, STEP)


class Evaluator:
    def __init__(self, rule: Rule, tensors: Sequence[TensorName], run_windows: scalars.Windows) -> None:
        self.rule = rule
        self.per_tensor = rule.scope == "tensor"
        self._names = tensors
        size = len(tensors) if self.per_tensor else 1
        self.trigger = Trigger(rule, size)
        self.run_windows = run_windows
        self.tensor_windows: dict[tuple[str, int], TensorWindow] = {}  # filled by `open_tensor_windows`
        self.compiler = VectorCompiler(size, self.run_windows, self.tensor_windows)
        self._ceiling = scalars.compile_quantity(rule.ceiling, self.run_windows) if rule.ceiling else None
        if self.per_tensor:
            self.selection = _select(rule, tensors)
            self.holding = self.compiler.condition(rule.condition)
        else:
            self.holds = scalars.compile_condition(rule.condition, self.run_windows)
        measured = tree.all_signals(rule.condition) - {"step"}
        present = tree.present_signals(rule.condition) - tree.optional_signals(rule.condition)
        self._observed_signals = (present - {"step"}) or measured - tree.optional_signals(rule.condition)
        # A rule on `step` alone is a schedule: it says nothing about the run's health.
        is_schedule = not measured and rule.scope != "cause"
        self.means_trouble = not (is_schedule or rule.observes) and not DROPPING.isdisjoint(rule.actions)
        self.rebased = NOTHING  # the tensors for which a `rebase` stage fired on this step

    @cached_property
    def _explainer(self) -> Explainer:
        """Most rules never fire, and building this would take most of the time of building an engine."""
        return Explainer(self.rule.condition, self.compiler)

    def can_hold(self, measured: Collection[str]) -> bool:
        """On a step that has only these of the tensor signals. A window outlasts its signal."""
        signals = {*tree.all_signals(self.rule.condition), "cause"}
        return tree.can_hold(self.rule.condition, signals - (TENSOR_SIGNALS.keys() - measured), signals)

    def judge(self, frame: Frame, held: Indices) -> list[Verdict]:
        """Count a step on which the rule holds for `held`."""
        self.rebased = NOTHING
        firing = self.trigger.advance(frame.step, held, lambda tensors: self._observed(frame, tensors))
        if not firing.size:
            return []
        verdicts = []
        for level, tensors in self.trigger.escalate(frame.step, firing).items():
            verdicts.append(self._verdict(frame, level, tensors))
            if level and self.rule.escalate[level - 1].rebase:
                self.rebased = np.union1d(self.rebased, tensors)
        return verdicts

    def _observed(self, frame: Frame, tensors: Indices) -> NDArray[np.bool_]:
        observed = np.ones(len(tensors), bool)
        for signal in self._observed_signals:
            if signal in TENSOR_SIGNALS and signal in frame.tensors:
                observed &= ~np.isnan(frame.tensors[signal][tensors])
            elif signal in TENSOR_SIGNALS or math.isnan(frame.run.get(signal, math.nan)):
                observed[:] = False
        return observed

    def _verdict(self, frame: Frame, level: int, tensors: Indices) -> Verdict:
        rule = self.rule
        tensors = self._explainer.worst_first(frame, tensors)
        reason = self._explainer.explain(frame, tensors[:1])
        indices = tuple(tensors.tolist()) if self.per_tensor else ()
        return Verdict(
            rule=rule.name,
            actions=rule.ladder[level],
            tensors=indices,
            layers=tuple(dict.fromkeys(self._names[index][0] for index in indices)),
            reason=reason.text,
            signals=reason.signals,
            value=reason.value,
            threshold=reason.threshold,
            escalated=level > 0,
            layer_patterns=rule.layers,
            tensor_kinds=rule.tensors,
            lr=self._lr(frame),
            alert=rule.alert,
            bf16=rule.bf16,
            recipe=rule.recipe,
            rollback=rule.rollback,
            next_actions=rule.escalate[level].to if level < len(rule.escalate) else (),
            observes=rule.observes,
            subject=reason.subject,
            cooldown=rule.cooldown,
        )

    def _lr(self, frame: Frame) -> LrOptions:
        if self._ceiling is None:
            return self.rule.lr
        ceiling = self._ceiling(frame)
        return replace(self.rule.lr, ceiling=float(ceiling) if 0 < ceiling < math.inf else None)

    def forget_actions(self) -> None:
        self.trigger = Trigger(self.rule, len(self.trigger.streaks))

    def state(self, pack: Packer) -> dict[str, Any]:
        windows = {window.plan.key: window.state() for window in self.run_windows.values()}
        windows |= {window.plan.key: window.state(pack) for window in self.tensor_windows.values()}
        return {"per_tensor": self.per_tensor, "trigger": self.trigger.state(pack), "windows": windows}

    def load_trigger(self, state: Mapping[str, Any], saved: Indices, tensors: Indices) -> None:
        """`tensors` of this engine were at `saved` in the engine that wrote `state`."""
        if state["per_tensor"] == self.per_tensor:
            self.trigger.load(
                state["trigger"], *((saved, tensors) if self.per_tensor else (THE_RUN, THE_RUN))
            )

    def open_tensor_windows(
        self, shared: SharedWindows, windows: Mapping[str, Any], saved: Indices, tensors: Indices
    ) -> None:
        """Start from the saved `windows`. Rules share one only if they saved the same values for it."""
        for plan in (each for each in plan_rule(self.rule) if each.signal in TENSOR_SIGNALS):
            kept = windows.get(plan.key)
            alike = shared.setdefault(plan, []) if _is_shared(plan, self.rule) else []
            window = next((window for other, window in alike if other == kept), None)
            if window is None:
                window = TensorWindow(plan, len(self.trigger.streaks))
                if kept:
                    window.load(kept, saved, tensors)
                alike.append((kept, window))
            self.tensor_windows[plan.signal, plan.length] = window
