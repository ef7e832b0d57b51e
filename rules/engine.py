"""Run a rule set over frames of signals."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fp8guard.rules.budgets import Budgets
from fp8guard.rules.catalog import (
    CHECK_SIGNALS,
    DROPPING,
    SAMPLED_SIGNALS,
    SIGNALS,
    TENSOR_SIGNALS,
    is_built_in,
)
from fp8guard.rules.evaluator import THE_RUN, Evaluator, SharedWindows
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.packing import Packer
from fp8guard.rules.resolver import Job, Resolver, by_verdict
from fp8guard.rules.ruleset import RuleSet
from fp8guard.rules.run_windows import RunWindow
from fp8guard.rules.spelling import did_you_mean
from fp8guard.rules.tensor_windows import Offer
from fp8guard.rules.vectors import NOTHING
from fp8guard.rules.verdict import Frame, Indices, TensorName, Verdict
from fp8guard.rules.window_pool import WindowPool

_SCOPES = ("tensor", "run", "cause")


class Engine:
    """Each step: `begin_step`, `match_tensors`, `match_run`, perhaps `match_cause`, `resolve`, `end_step`.

    Run rules and budgets depend only on their inputs, so ranks that feed the same ones agree.
    """

    def __init__(self, rules: RuleSet, tensors: Sequence[TensorName] = ()) -> None:
        self.rules = rules
        self.tensors = tuple(tensors)
        self._seen: set[str] = set()
        self.restart()

    def restart(self) -> None:
        """Forget everything, as for a fresh run."""
        rules = self.rules.rules
        self.budgets = Budgets(self.rules.budgets)
        usable = [rule for rule in rules if self.tensors or rule.scope != "tensor"]
        self._windows = WindowPool(usable)
        self._evaluators = [Evaluator(rule, self.tensors, self._windows.of_rules[rule]) for rule in usable]
        self._scoped = {scope: [e for e in self._evaluators if e.rule.scope == scope] for scope in _SCOPES}
        # Which tensor rules can hold, by the signals that a step has and by the kind of rule.
        self._possible: dict[tuple[frozenset[str], bool | None], dict[Evaluator, bool]] = {}
        self._open_tensor_windows({}, NOTHING, NOTHING)
        self._diagnoses = {rule.name for rule in rules if rule.scope == "cause"}
        self._awaited = {name for name in self.rules.signals if not is_built_in(name)} - self._seen
        self.begin_step()

    def _open_tensor_windows(self, of_rules: Mapping[str, Any], saved: Indices, tensors: Indices) -> None:
        shared: SharedWindows = {}
        for evaluator in self._evaluators:
            evaluator.open_tensor_windows(shared, of_rules.get(evaluator.rule.name, {}), saved, tensors)
        # Which of its rules stands for a shared window does not matter, since that leaves out no value.
        self._tensor_windows = {window: e for e in self._evaluators for window in e.tensor_windows.values()}
        self._fed = {window.plan.signal for window in self._tensor_windows}

    @property
    def evaluators(self) -> Sequence[Evaluator]:
        return self._evaluators

    def begin_step(self, unanswered: Collection[str] = ()) -> None:
        """Discard a step that was matched but never committed.

        The `unanswered` rules have asked for a remedy that is yet to be applied. Firing again would count
        towards their escalation, so they do that only to drop the update.
        """
        self._unanswered = unanswered
        self.troubled = False  # a rule that would drop the update held on this step, fired or not
        self._frames: list[Frame] = []
        self._tensor_frame: Frame | None = None
        self._held: dict[Evaluator, Indices] = {}

    def match_tensors(self, frame: Frame, *, mixed: bool | None = None) -> list[Verdict]:
        """The verdicts of the rules that read tensor signals, before budgets.

        `mixed` picks those that also read run signals, or those that do not. Ranks judge the first kind
        only once they have agreed on the run signals.
        """
        self._frames.append(frame)
        self._tensor_frame = frame
        verdicts: list[Verdict] = []
        if (key := (frozenset(frame.tensors), mixed)) not in self._possible:
            rules = (e for e in self._scoped["tensor"] if mixed in (None, e.rule.is_mixed))
            self._possible[key] = {e: e.can_hold(key[0]) for e in rules}
        with np.errstate(all="ignore"):
            for evaluator, possible in self._possible[key].items():
                held = evaluator.holding(frame, evaluator.selection) if possible else NOTHING
                if held.size or evaluator.trigger.running:
                    verdicts += self._judge(evaluator, frame, held)
        return verdicts

    def match_run(self, frame: Frame) -> list[Verdict]:
        """Those of the rules that read run signals alone."""
        return self._match_scalars(frame, self._scoped["run"])

    def match_cause(self, frame: Frame) -> list[Verdict]:
        """Those of the rules that read `cause`."""
        return self._match_scalars(frame, self._scoped["cause"])

    def _match_scalars(self, frame: Frame, evaluators: Sequence[Evaluator]) -> list[Verdict]:
        self._frames.append(frame)
        verdicts: list[Verdict] = []
        for evaluator in evaluators:
            if evaluator.holds(frame):
                verdicts += self._judge(evaluator, frame, THE_RUN)
            elif evaluator.trigger.running:
                evaluator.judge(frame, NOTHING)
        return verdicts

    def _judge(self, evaluator: Evaluator, frame: Frame, held: Indices) -> list[Verdict]:
        if held.size:
            self._held[evaluator] = held
            self.troubled |= evaluator.means_trouble
        rests = evaluator.rule.name in self._unanswered and DROPPING.isdisjoint(evaluator.rule.actions)
        return [] if rests else evaluator.judge(frame, held)

    def resolve(self, step: int, verdicts: Iterable[Verdict], job: Job) -> list[Intervention]:
        """The actions that these verdicts lead to. Their budgets are charged."""
        return Resolver(step, self.budgets, self._diagnoses, job).resolve(verdicts)

    def commit(self, dropped: bool) -> None:
        """End the step: offer its values to the windows. `dropped` says that its update did not land."""
        frames, tensor_frame, held = self._frames, self._tensor_frame, self._held
        self._frames, self._tensor_frame, self._held = [], None, {}
        if not frames:
            return
        run = frames[0].run
        for frame in frames[1:]:
            if frame.run is not run:
                run = {**run, **frame.run}
        if self._awaited:
            self._seen.update(run)
            self._awaited -= self._seen
        held_windows: list[RunWindow] = []
        for evaluator in held:
            held_windows += evaluator.run_windows.values()
            if evaluator.rebased.size:
                self._rebase(evaluator)
        last = frames[-1]
        self._windows.feed(last if last.run is run else Frame(last.step, run), held_windows, dropped)
        if tensor_frame is not None:
            signals = tensor_frame.tensors
            offers = {name: Offer.of(signals[name]) for name in self._fed & signals.keys()}
            for window, evaluator in self._tensor_windows.items():
                if (offer := offers.get(window.plan.signal)) is not None:
                    window.feed(offer, held.get(evaluator, NOTHING), dropped)

    def _rebase(self, source: Evaluator) -> None:
        rule, signals = source.rule, source.rule.windowed_signals
        if not source.per_tensor:  # a tensor rule fires on one rank only, and run windows must agree
            self._windows.clear(signals, rule if rule.observes else None)
        for window in source.tensor_windows.values() if rule.observes else self._tensor_windows:
            if window.plan.signal in signals:
                window.clear(source.rebased)

    def step(self, frame: Frame) -> list[Verdict]:
        """A whole step in one process, on the assumption that every action is taken and every trial lost."""
        self.begin_step()
        verdicts = (self.match_tensors(frame) if self.tensors else []) + self.match_run(frame)
        if frame.cause is not None:
            verdicts += self.match_cause(frame)
        plan = self.resolve(frame.step, verdicts, Job()) if verdicts else []
        self.end_step(plan)
        return by_verdict(plan)

    def step_while_quiet(self, frames: Sequence[Frame]) -> int:
        """The same as `step`, but faster, for some of the first frames: none gives a verdict or has a cause.

        Returns how many it took. That is none while a streak runs, and it stops at any tensor signal.
        """
        frames = list(itertools.takewhile(lambda frame: not (frame.tensors or frame.cause), frames))
        if not frames or self._awaited or any(e.trigger.running for e in self._evaluators):
            return 0
        with np.errstate(all="ignore"):
            # A tensor window outlasts its signal. A rule that reads nothing else holds on all steps or none.
            for e in (evaluator for evaluator in self._scoped["tensor"] if evaluator.can_hold(())):
                if e.rule.signals - TENSOR_SIGNALS.keys() or e.holding(frames[0], e.selection).size:
                    return 0
            return self._windows.feed_while_quiet(frames, (e.rule for e in self._scoped["run"]))

    def end_step(self, plan: Sequence[Intervention]) -> None:
        """Offer the step's values to the windows. A trial that is in the plan is only recorded."""
        dropping = {each.action for each in plan if each.would_drop}
        self.commit(bool(dropping))
        if "rollback" in dropping:
            self.rolled_back()
        for each in plan:
            if each.needs_trial:
                self._assume_trial_lost(each.verdict.rule)

    def _assume_trial_lost(self, name: str) -> None:
        """For a trial that is not run: accept the level, or the rule would hold for ever."""
        evaluator = next(e for e in self._evaluators if e.rule.name == name)
        rule = evaluator.rule
        if rule.baseline == "all":  # its windows follow the new level by themselves
            return
        if not rule.observes:
            self.accept_level(rule.windowed_signals, rule.streak)
        elif not evaluator.per_tensor:
            self._windows.accept_level(rule.windowed_signals, rule.streak, rule)
            _clear_run_streaks([evaluator], rule.windowed_signals)

    def watched(self) -> Indices:
        """Tensors with a running `for` streak. Those whose rule waits for a sampled signal come first."""
        running = [e for e in self._running() if e.rule.signals.isdisjoint(CHECK_SIGNALS)]
        if not running:
            return NOTHING
        running.sort(key=lambda evaluator: evaluator.rule.signals.isdisjoint(SAMPLED_SIGNALS))
        tensors = np.concatenate([evaluator.trigger.streaks.nonzero()[0] for evaluator in running])
        return tensors[np.sort(np.unique(tensors, return_index=True)[1])]

    def pending(self, signals: Collection[str]) -> list[int]:
        """Tensors on which a rule that reads one of these signals has held, but too few times to fire."""
        found: set[int] = set()
        for evaluator in self._running():
            if not evaluator.rule.signals.isdisjoint(signals):
                streaks = evaluator.trigger.streaks
                found.update(np.flatnonzero((streaks > 0) & (streaks < evaluator.rule.streak)).tolist())
        return sorted(found)

    def _running(self) -> list[Evaluator]:
        return [e for e in self._scoped["tensor"] if e.trigger.running and not e.rule.observes]

    def rolled_back(self) -> None:
        """Clear the `for` streaks. Budgets, cooldowns, escalation and windows stay."""
        for evaluator in self._evaluators:
            evaluator.trigger.clear_streaks()

    def restore_windows(self, state: Mapping[str, Any]) -> None:
        """Take every window from an earlier `state_dict`, and clear the streaks.

        Cooldowns, escalation and budgets stay. A window that `state` lacks starts empty.
        """
        windows = {name: rule["windows"] for name, rule in state["rules"].items()}
        self._windows.load(windows, state)
        self._open_tensor_windows(windows, *self._positions(state))
        self.rolled_back()

    def forget_actions(self) -> None:
        """Reset streaks, cooldowns, escalation and budgets. Every window stays."""
        self.budgets = Budgets(self.rules.budgets)
        for evaluator in self._evaluators:
            evaluator.forget_actions()

    def clear_windows(self, signals: Iterable[str]) -> None:
        """Empty the run windows over these signals or lets of them, and the streaks of their run rules."""
        signals = frozenset(signals)
        self._windows.clear(signals)
        _clear_run_streaks(self._evaluators, signals)

    def windows_emptied(self, signals: Collection[str]) -> AbstractContextManager[None]:
        return self._windows.emptied(signals)

    def accept_level(self, signals: Iterable[str], keep: int) -> None:
        """Take the latest `keep` values of these run signals as their level, and clear their rules' streaks.

        A window that `mean`, `median`, `min` or `max` reads keeps just those values, also ones that it had
        left out. Such a window over a let is emptied. The others measure a spread, and stay.
        """
        signals = frozenset(signals)
        self._windows.accept_level(signals, keep)
        _clear_run_streaks(self._evaluators, signals)

    def forget(self, tensor_indices: Iterable[int]) -> None:
        """Clear the streaks and windows of tensors whose precision has changed."""
        tensors = np.fromiter(tensor_indices, np.intp)
        for evaluator in self._scoped["tensor"]:
            evaluator.trigger.streaks[tensors] = 0
        for window in self._tensor_windows:
            window.clear(tensors)

    def reload(self, rules: RuleSet) -> None:
        """Switch rules between steps. A rule of the same name keeps its cooldown and unchanged windows."""
        state = self.state_dict()
        self.rules = rules
        self.load_state_dict(state)

    def unseen(self) -> list[str]:
        """One message for each user signal that a rule reads but no frame has carried yet."""
        known = sorted({*self._seen, *SIGNALS})
        return [
            f"rule `{rule.name}` reads `{name}`, which has not been given to guard.log."
            + did_you_mean(name, known)
            for rule in self.rules.rules
            for name in sorted(rule.signals & self._awaited)
        ]

    def state_dict(self) -> dict[str, Any]:
        pack = Packer()
        return {
            "tensors": [list(name) for name in self.tensors],
            "rules": {evaluator.rule.name: evaluator.state(pack) for evaluator in self._evaluators},
            "budgets": self.budgets.state(),
            **self._windows.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Rules and tensors are matched by name. Those that `state` lacks start afresh."""
        self.restart()
        self.restore_windows(state)
        saved, tensors = self._positions(state)
        for evaluator in self._evaluators:
            if evaluator.rule.name in state["rules"]:
                evaluator.load_trigger(state["rules"][evaluator.rule.name], saved, tensors)
        self.budgets.load(state["budgets"])

    def _positions(self, state: Mapping[str, Any]) -> tuple[Indices, Indices]:
        """Of the tensors that both have: their indices in `state`, and in this engine."""
        positions = {tuple(name): index for index, name in enumerate(state["tensors"])}
        tensors = np.flatnonzero([tuple(name) in positions for name in self.tensors])
        return np.array([positions[tuple(self.tensors[index])] for index in tensors], np.intp), tensors


def _clear_run_streaks(evaluators: Iterable[Evaluator], signals: Collection[str]) -> None:
    for evaluator in evaluators:
        if not evaluator.per_tensor and not evaluator.rule.signals.isdisjoint(signals):
            evaluator.trigger.clear_streaks()
