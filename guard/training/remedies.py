"""Announce interventions and carry them out."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8guard.hooks.watch import LayerWatch
from fp8guard.rules import Engine
from fp8guard.training.announcer import Announcer, some
from fp8guard.training.checkpoints.keeper import Checkpoints
from fp8guard.training.learning_rate import Cut, LearningRate
from fp8guard.training.planner import Intervention, Planner
from fp8guard.training.probation import Probation
from fp8guard.training.rollbacks import Rollbacks
from fp8guard.training.roster import Roster

_TENSORS_JOURNALLED = 64


class Remedies:
    def __init__(
        self,
        roster: Roster,
        watch: LayerWatch,
        engine: Engine,
        planner: Planner,
        rollbacks: Rollbacks,
        checkpoints: Checkpoints,
        rate: LearningRate,
        announcer: Announcer,
    ) -> None:
        self._roster, self._watch, self._engine, self._planner = roster, watch, engine, planner
        self._rollbacks, self._rate, self._announcer = rollbacks, rate, announcer
        self._checkpoints = checkpoints
        self.probation = Probation()
        self.imagined = Probation()  # what observe mode would have switched

    def announce(self, each: Intervention, **fields: Any) -> str:
        verdict = each.verdict
        named = (self._roster.tensors[index] for index in verdict.tensors[:_TENSORS_JOURNALLED])
        tensors = ["/".join(filter(None, (layer, part, kind))) for layer, kind, part in named]
        host = self._roster.members[verdict.rank].host
        text = verdict.reason + (f" in {some(tensors or verdict.layers)}" if verdict.layers else "")
        if len(self._roster.members) > 1 and each.source == "rule":
            text += f" on rank {verdict.rank} ({host})"
        for aside in (each.instead_of, fields.get("cause") and f"cause: {fields['cause']}"):
            text += f"; {aside}" if aside else ""
        if each.destination is not None:
            self._rollbacks.count_cost(each.destination, by_rule=each.source == "rule")
        text += f" -> {'' if each.applied else 'would '}{_describe(each)}"
        self._announcer.act(
            verdict.rule,
            each.action,
            verdict.layers,
            text,
            reason=verdict.reason,
            value=verdict.value,
            threshold=verdict.threshold,
            tensors=tensors or None,
            targets=list(each.layers) or None,
            applied=each.applied,
            escalated=verdict.escalated or each.instead_of is not None,
            rank=verdict.rank,
            host=host,
            source=each.source,
            **(each.destination.losses if each.destination else {}),
            **fields,
        )
        return text

    def before_update(self, plan: Sequence[Intervention], step: int) -> None:
        for each in plan:
            if each.action == "lr" and each.applied:
                lr = each.verdict.lr
                self._rate.cut(Cut(step, lr.factor, lr.ceiling, lr.steps, lr.ramp))

    def after_update(self, plan: Sequence[Intervention], step: int) -> None:
        """A rollback comes first, or it would undo the rest."""
        if going_back := [each for each in plan if each.action == "rollback"]:
            self._engine.rolled_back()
            places = [(each.destination, each.source) for each in going_back if each.destination]
            if places:
                destination, source = min(places, key=lambda place: place[0].depth)
                self._rollbacks.go(destination, by_rule=source == "rule")
        for each in plan:
            probation = self.probation if each.applied else self.imagined
            if each.action == "rescale" and each.applied:
                self._rescale(each.amax)
            elif each.action == "checkpoint" and each.applied:
                self._checkpoints.ask()
            elif each.action == "bf16":
                layers = [layer for layer in each.layers if layer not in probation.stays]
                probation.begin(layers, step, each.verdict.bf16.steps, each.verdict.rule)
                if each.applied:
                    self.switch(layers, fp8=False)
            elif each.action == "fp8":
                self._give_back([n for n in each.layers if n in probation.stays], step, applied=each.applied)

    def end_stays(self, step: int, *, applied: bool) -> None:
        probation = self.probation if applied else self.imagined
        by_rule: dict[str, list[str]] = {}
        for layer in probation.due(step):
            by_rule.setdefault(probation.stays[layer].rule, []).append(layer)
        for rule, layers in by_rule.items():
            reason = "the stay in BF16 is over"
            text = f"{reason} -> {'' if applied else 'would '}fp8 on probation for {some(layers)}"
            self._announcer.act(
                rule, "fp8", layers, text, reason=reason, targets=layers, applied=applied, source="guard"
            )
            self._give_back(layers, step, applied=applied)

    def _give_back(self, layers: Sequence[str], step: int, *, applied: bool) -> None:
        (self.probation if applied else self.imagined).end(layers, step)
        if applied:
            self.switch(layers, fp8=True)
            # Their scales stood still meanwhile, perhaps at the outlier that sent them away.
            self._rescale(self._planner.expected_amax(self._planner.tensors_of(layers)))

    def switch(self, layers: Sequence[str], *, fp8: bool) -> None:
        for layer in layers:
            self._watch.set_precision(layer, fp8=fp8)
        own = self._roster.own_index
        self._engine.forget([own[tensor] for tensor in self._planner.tensors_of(layers) if tensor in own])
        if self._announcer.recorder is not None:
            self._announcer.recorder.update(bf16_layers=list(self.probation.stays))

    def _rescale(self, amax: Mapping[int, float]) -> None:
        own = self._roster.own_index
        self._watch.rescale({own[tensor]: value for tensor, value in amax.items() if tensor in own})


def _describe(each: Intervention) -> str:
    if each.destination is not None:
        return str(each.destination)
    if each.action == "lr":
        lr = each.verdict.lr
        how = f"x{lr.factor:g}" if lr.ceiling is None else f"at most {lr.ceiling:.3g}"
        return f"lr {how} for {lr.steps} steps"
    if each.layers and set(each.layers) != set(each.verdict.layers):
        return f"{each.action} for {some(each.layers)}"
    return each.action
