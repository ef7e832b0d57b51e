"""One rule at work: its compiled condition, its windows and its trigger."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8guard.rules import scalars, tree
from fp8guard.rules.catalog import DROPPING, TENSOR_SIGNALS
from fp8guard.rules.reasons import Explainer
from fp8guard.rules.ruleset import Rule, matches_layer
from fp8guard.rules.run_windows import RunWindow, RunWindows, WindowPlan
from fp8guard.rules.tensor_windows import EVERY, TensorWindow, Where
from fp8guard.rules.trigger import Trigger
from fp8guard.rules.vectors import NOTHING, VectorCompiler
from fp8guard.rules.verdict import Frame, Indices, LrOptions, TensorName, Verdict

THE_RUN: Indices = np.zeros(1, np.intp)  # a run rule's one "tensor"


def plan_windows(rule: Rule) -> list[WindowPlan]:
    """One window for each signal and length that the rule asks for."""
    tested = tree.statistics(rule.condition)
    present = tree.present_signals(rule.condition)
    groups: dict[tuple[str, int], list[tree.Statistic]] = {}
    for statistic in tested + (tree.statistics(rule.ceiling) if rule.ceiling else []):
        groups.setdefault((statistic.signal, statistic.length), []).append(statistic)
    plans = []
    for (signal, length), group in groups.items():
        # In `mean(loss, 8) > 5` the window stands for the present value. If it left out the steps on which
        # the rule holds, the rule could not stop holding.
        shortest = min((s.length for s in tested if s.signal == signal), default=0)
        takes_all = rule.baseline == "all" or (signal not in present and length == shortest)
        least, functions = max(s.least for s in group), frozenset(s.function for s in group)
        plans.append(WindowPlan(signal, length, least, takes_all, functions))
    return plans


def _select(rule: Rule, tensors: Sequence[TensorName]) -> Where:
    if not (rule.layers or rule.tensors):
        return EVERY
    layers = {layer for layer in {name[0] for name in tensors} if matches_layer(rule.layers, layer)}
    return np.flatnonzero(
        [layer in layers and kind in (rule.tensors or (kind,)) for layer, kind, _ in tensors]
    )


class Evaluator:
    def __init__(self, rule: Rule, tensors: Sequence[TensorName], pool: RunWindows) -> None:
        self.rule = rule
        self.per_tensor = rule.scope == "tensor"
        self._names = tensors
        self._pool = pool
        size = len(tensors) if self.per_tensor else 1
        self.trigger = Trigger(rule, size)
        self.run_windows: dict[tuple[str, int], RunWindow] = {}
        self.tensor_windows: dict[tuple[str, int], TensorWindow] = {}
        for plan in plan_windows(rule):
            if plan.signal in TENSOR_SIGNALS:
                self.tensor_windows[plan.signal, plan.length] = TensorWindow(plan, size)
            else:
                self.run_windows[plan.signal, plan.length] = pool.add(plan)
        compiler = VectorCompiler(size, self.run_windows, self.tensor_windows)
        self._explainer = Explainer(rule.condition, compiler)
        self._ceiling = scalars.compile_quantity(rule.ceiling, self.run_windows) if rule.ceiling else None
        if self.per_tensor:
            self.selection = _select(rule, tensors)
            self.holding = compiler.condition(rule.condition)
        else:
            self.holds = scalars.compile_condition(rule.condition, self.run_windows)
        measured = tree.all_signals(rule.condition) - {"step"}
        self._observed_signals = (tree.present_signals(rule.condition) - {"step"}) or measured
        # A rule on `step` alone is a schedule: it says nothing about the run's health.
        is_schedule = not measured and rule.scope != "cause"
        self.means_trouble = not is_schedule and not DROPPING.isdisjoint(rule.actions)
        self.rebased = NOTHING  # the tensors for which a `rebase` stage fired on this step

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
            bf16=rule.bf16,
            rollback=rule.rollback,
            next_actions=rule.escalate[level].to if level < len(rule.escalate) else (),
        )

    def _lr(self, frame: Frame) -> LrOptions:
        if self._ceiling is None:
            return self.rule.lr
        ceiling = self._ceiling(frame)
        return replace(self.rule.lr, ceiling=float(ceiling) if 0 < ceiling < math.inf else None)

    def state(self) -> dict[str, Any]:
        windows: dict[tuple[str, int], RunWindow | TensorWindow] = {**self.run_windows, **self.tensor_windows}
        return {
            "per_tensor": self.per_tensor,
            "trigger": self.trigger.state(),
            "windows": {f"{signal}/{length}": w.state() for (signal, length), w in windows.items()},
        }

    def load(self, state: dict[str, Any], saved: Indices, tensors: Indices) -> None:
        """`tensors` of this engine were at `saved` in the engine that wrote `state`."""
        if state["per_tensor"] == self.per_tensor:
            self.trigger.load(
                state["trigger"], *((saved, tensors) if self.per_tensor else (THE_RUN, THE_RUN))
            )
        for (signal, length), run_window in self.run_windows.items():
            if kept := state["windows"].get(f"{signal}/{length}"):
                self._pool.assign(run_window, kept["values"], kept["debt"])
        for (signal, length), window in self.tensor_windows.items():
            if kept := state["windows"].get(f"{signal}/{length}"):
                window.load(kept, saved, tensors)
