"""The `bf16` and `fp8` actions: move layers out of FP8, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.record.incidents import name_layers
from fp8guard.rules import Engine, Verdict
from fp8guard.training.actions.action import Action, Intervention, NotApplicable
from fp8guard.training.actions.rescale import Rescale
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.judgement.cause import Diagnosis
from fp8guard.training.judgement.rerun import LossClosure
from fp8guard.training.progress import Progress
from fp8guard.training.state.fallbacks import Bf16Fallbacks


class Precision:
    """Keeps the layers, the list of fallbacks, the rules' windows and the live state in step."""

    def __init__(
        self,
        fallbacks: Bf16Fallbacks,
        progress: Progress,
        topology: Topology,
        watch: Fp8Layers,
        engine: Engine,
        rescale: Rescale,
        events: EventLog,
    ) -> None:
        self._fallbacks, self._progress, self._topology, self._watch = fallbacks, progress, topology, watch
        self._engine, self._rescale, self._events = engine, rescale, events

    def matching(self, verdict: Verdict, *, applied: bool) -> tuple[list[str], list[str]]:
        """The layers that a verdict is about: those in FP8, and those outside it."""
        layers, switched = self._topology.layers_of(verdict), self._fallbacks.of(applied=applied).active
        return [n for n in layers if n not in switched], [n for n in layers if n in switched]

    def without_repeats(self, verdict: Verdict, *, applied: bool) -> Verdict:
        """A switch that has been made already spends no budget."""
        if not {"bf16", "fp8"} & set(verdict.actions):
            return verdict
        inside, outside = self.matching(verdict, applied=applied)
        if "bf16" in verdict.actions:
            self._fallbacks.of(applied=applied).extend(outside, self._progress.step, verdict.bf16.steps)
        done = {"bf16": outside and not inside, "fp8": inside and not outside}
        return dataclasses.replace(verdict, actions=tuple(a for a in verdict.actions if not done.get(a)))

    def note_switches(self, plan: Sequence[Intervention], *, healthy: bool) -> None:
        if layers := [n for each in plan if each.action == "bf16" and each.applied for n in each.layers]:
            calm = healthy and not self._progress.dropped_in_a_row
            self._fallbacks.note_switch(self._progress.step, layers, healthy=calm)

    def leave_fp8(self, each: Intervention) -> None:
        fallbacks, verdict = self._fallbacks.of(applied=each.applied), each.verdict
        layers = [layer for layer in each.layers if layer not in fallbacks.active]
        fallbacks.begin(layers, self._progress.step, verdict.bf16.steps, verdict.rule)
        if each.applied:
            self._switch(layers, fp8=False)

    def return_to_fp8(self, layers: Sequence[str], *, applied: bool) -> None:
        fallbacks = self._fallbacks.of(applied=applied)
        layers = [layer for layer in layers if layer in fallbacks.active]
        fallbacks.end(layers, self._progress.step)
        if applied:
            self._switch(layers, fp8=True)
            # Their scales stood still meanwhile, perhaps at the outlier that sent them away.
            self._rescale.refresh(layers)

    def end_due_fallbacks(self, *, applied: bool) -> None:
        fallbacks = self._fallbacks.of(applied=applied)
        by_rule: dict[str, list[str]] = {}
        for layer in fallbacks.due(self._progress.step):
            by_rule.setdefault(fallbacks.active[layer].rule, []).append(layer)
        for rule, layers in by_rule.items():
            reason = "the stay in BF16 is over"
            text = f"{reason} -> {'' if applied else 'would '}fp8 on probation for {name_layers(layers, 3)}"
            self._events.act(
                rule, "fp8", layers, text, reason=reason, targets=layers, applied=applied, source="guard"
            )
            self.return_to_fp8(layers, applied=applied)

    def _switch(self, layers: Sequence[str], *, fp8: bool) -> None:
        for layer in layers:
            self._watch.set_precision(layer, fp8=fp8)
        own = self._topology.own_index
        self._engine.forget([own[tensor] for tensor in self._topology.tensors_of(layers) if tensor in own])
        self._events.publish(bf16_layers=list(self._fallbacks.real.active))

    def state_dict(self) -> dict[str, Any]:
        return self._fallbacks.real.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        real, known = self._fallbacks.real, set(self._topology.layers)
        before = list(real.active)
        real.load_state_dict({layer: each for layer, each in state.items() if layer in known})
        self._fallbacks.restart_dry_run()
        self._switch(before, fp8=True)
        self._switch(list(real.active), fp8=False)


class ToBf16(Action):
    def __init__(
        self, precision: Precision, ranks: Ranks, topology: Topology, watch: Fp8Layers, diagnosis: Diagnosis
    ) -> None:
        self._precision, self._ranks, self._topology = precision, ranks, topology
        self._watch, self._diagnosis = watch, diagnosis

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers, outside = self._precision.matching(wish.verdict, applied=wish.applied)
        if not layers and not outside:
            raise NotApplicable("no FP8 layer matches")
        if not layers:
            return None
        kinds = {self._topology.tensors[tensor][1] for tensor in wish.verdict.tensors}
        own = {layer: why for layer in layers if (why := self._watch.cannot_switch(layer, kinds))}
        fixed = {layer: why for each in self._ranks.all_gather_object(own) for layer, why in each.items()}
        if not (layers := [layer for layer in layers if layer not in fixed]):
            raise NotApplicable(next(iter(fixed.values())))
        if replay is not None and wish.applied and (why := self._diagnosis.objection(replay, layers)):
            raise NotApplicable(why)
        return dataclasses.replace(wish, layers=tuple(layers))

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            self._precision.leave_fp8(each)


class ToFp8(Action):
    def __init__(self, precision: Precision) -> None:
        self._precision = precision

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        _, layers = self._precision.matching(wish.verdict, applied=wish.applied)
        return dataclasses.replace(wish, layers=tuple(layers)) if layers else None

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            self._precision.return_to_fp8(each.layers, applied=each.applied)
