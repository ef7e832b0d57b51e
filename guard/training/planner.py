"""Turn verdicts into interventions that will really have an effect. The same on every rank."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fp8guard.hooks.watch import LayerWatch
from fp8guard.rules import Engine, Verdict, matches_layer
from fp8guard.training.checkpoints.keeper import Checkpoints
from fp8guard.training.probation import Probation
from fp8guard.training.ranks import Ranks
from fp8guard.training.rollbacks import Destination, Rollbacks
from fp8guard.training.roster import Roster

DROPPING = frozenset({"skip", "rollback", "stop"})


@dataclass(frozen=True)
class Intervention:
    verdict: Verdict
    action: str
    source: str  # `rule` or `operator`
    applied: bool
    layers: tuple[str, ...] = ()  # those acted on
    amax: dict[int, float] = field(default_factory=dict)  # a rescale's targets, by shared index
    destination: Destination | None = None
    instead_of: str | None = None  # why an earlier action could not be taken


class Unworkable(Exception):
    """This action would have no effect."""


class Planner:
    def __init__(
        self,
        ranks: Ranks,
        roster: Roster,
        watch: LayerWatch,
        rollbacks: Rollbacks,
        checkpoints: Checkpoints,
        warn: Callable[[str], None],
    ) -> None:
        self._ranks, self._roster, self._watch, self._rollbacks = ranks, roster, watch, rollbacks
        self._checkpoints, self._warn = checkpoints, warn
        self.veto: Callable[[Sequence[str]], str | None] | None = None  # vets a switch to BF16

    def from_rules(
        self, step: int, verdicts: Sequence[Verdict], engine: Engine, probation: Probation, *, applied: bool
    ) -> list[Intervention]:
        wanted = [kept for v in verdicts if (kept := self._without_repeats(v, step, probation)).actions]
        plan = [
            intervention
            for verdict in engine.charge(step, wanted)
            for intervention in self._resolve(verdict, verdict.actions, probation, applied)
        ]
        rolled_back_by = {each.verdict.rule for each in plan if each.action == "rollback"}
        if not rolled_back_by:
            return plan
        # Tensor signals that other rules saw describe the state that is about to be thrown away.
        return [
            each
            for each in plan
            if each.verdict.rule in rolled_back_by
            or not each.verdict.tensors
            or each.action not in ("rescale", "bf16")
        ]

    def from_operator(self, verdict: Verdict, probation: Probation) -> Intervention:
        """Raises Unworkable: a command that cannot be obeyed is refused, never escalated."""
        (action,) = verdict.actions
        found = self._work_out(Intervention(verdict, action, "operator", applied=True), probation)
        if found is None:
            raise Unworkable("no layer that matches is in the other precision")
        return found

    def _without_repeats(self, verdict: Verdict, step: int, probation: Probation) -> Verdict:
        """A switch that has been made already spends no budget."""
        if not {"bf16", "fp8"} & set(verdict.actions) or not (layers := self._layers(verdict)):
            return verdict
        if "bf16" in verdict.actions:
            probation.extend(layers, step, verdict.bf16.steps)
        switched = [layer in probation.stays for layer in layers]
        done = {"bf16": all(switched), "fp8": not any(switched)}
        return dataclasses.replace(verdict, actions=tuple(a for a in verdict.actions if not done.get(a)))

    def _resolve(
        self, verdict: Verdict, actions: Sequence[str], probation: Probation, applied: bool
    ) -> Iterator[Intervention]:
        queue: list[tuple[str, str | None]] = [(action, None) for action in actions]
        tried: set[str] = set()
        while queue:
            action, instead_of = queue.pop(0)
            if action in tried:
                continue
            tried.add(action)
            try:
                wish = Intervention(verdict, action, "rule", applied, instead_of=instead_of)
                if found := self._work_out(wish, probation):
                    yield found
            except Unworkable as why:
                after = [each for each in verdict.next_actions if each not in tried]
                if not after and action != "rollback":
                    self._warn(f"rule {verdict.rule} alerts in place of {action}: {why}")
                last_resort = "stop" if action == "rollback" else "alert"
                queue += [(each, f"cannot {action}: {why}") for each in after or [last_resort]]

    def _work_out(self, wish: Intervention, probation: Probation) -> Intervention | None:
        verdict = wish.verdict
        if wish.action == "rescale":
            tensors = [t for t in self._tensors(verdict) if self._roster.tensors[t][0] not in probation.stays]
            if not (amax := self.expected_amax(tensors)):
                raise Unworkable("no tensor that matches is cast with a stored scale")
            layers = tuple(dict.fromkeys(self._roster.tensors[tensor][0] for tensor in amax))
            return dataclasses.replace(wish, layers=layers, amax=amax)
        if wish.action == "bf16":
            return self._work_out_switch(wish, probation)
        if wish.action == "fp8":
            layers = tuple(layer for layer in self._layers(verdict) if layer in probation.stays)
            return dataclasses.replace(wish, layers=layers) if layers else None
        if wish.action == "rollback" and wish.applied:
            destination = self._rollbacks.find(verdict.rollback, by_rule=wish.source == "rule")
            if destination is None:
                raise Unworkable("there is no trusted snapshot or checkpoint")
            return dataclasses.replace(wish, destination=destination)
        if wish.action == "checkpoint" and wish.applied and (why := self._checkpoints.objection()):
            raise Unworkable(why)
        return wish

    def _work_out_switch(self, wish: Intervention, probation: Probation) -> Intervention | None:
        if not (matching := self._layers(wish.verdict)):
            raise Unworkable("no FP8 layer matches")
        if not (layers := [layer for layer in matching if layer not in probation.stays]):
            return None
        kinds = {self._roster.tensors[tensor][1] for tensor in wish.verdict.tensors}
        own = {layer: why for layer in layers if (why := self._watch.cannot_switch(layer, kinds))}
        fixed = {layer: why for each in self._ranks.gather(own) for layer, why in each.items()}
        if not (layers := [layer for layer in layers if layer not in fixed]):
            raise Unworkable(next(iter(fixed.values())))
        if self.veto is not None and wish.source == "rule" and (why := self.veto(layers)):
            raise Unworkable(why)
        return dataclasses.replace(wish, layers=tuple(layers))

    def _layers(self, verdict: Verdict) -> Sequence[str]:
        patterns = verdict.layer_patterns
        return verdict.layers or [
            n for n in self._roster.layers if not patterns or matches_layer(patterns, n)
        ]

    def _tensors(self, verdict: Verdict) -> Sequence[int]:
        return verdict.tensors or self.tensors_of(self._layers(verdict), verdict.tensor_kinds)

    def tensors_of(self, layers: Sequence[str], kinds: Sequence[str] = ()) -> list[int]:
        chosen = set(layers)
        named = enumerate(self._roster.tensors)
        return [
            index for index, (layer, kind, _) in named if layer in chosen and (not kinds or kind in kinds)
        ]

    def expected_amax(self, tensors: Sequence[int]) -> dict[int, float]:
        """The greatest recent amax over the ranks, so that scales which they share stay equal."""
        own = {
            tensor: float(self._watch.last_amax[index])
            for tensor in tensors
            if (index := self._roster.own_index.get(tensor)) is not None and self._watch.can_rescale(index)
        }
        expected: dict[int, float] = {}
        for each in self._ranks.gather(own):
            for tensor, amax in each.items():
                if not math.isnan(amax):
                    expected[tensor] = max(amax, expected.get(tensor, 0.0))
        return expected
