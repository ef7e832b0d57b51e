"""A precision that layers are moved to for a while: BF16, or a recipe that is safer than their own."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.incidents.incident import name_layers
from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Verdict
from fp8guard.training.actions.rescale import Rescale
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.mode import Mode
from fp8guard.training.progress import Progress
from fp8guard.training.state.fallbacks import LayerPrecisions, Stay, Switches


class PrecisionFallback(Callback, abc.ABC):
    """Keeps the layers, the list of their stays, the rules' windows and the live state in step."""

    NAME: ClassVar[str]
    THERE: ClassVar[str]  # the action that moves layers here, and the one that returns them
    BACK: ClassVar[str]

    def __init__(
        self,
        switches: Switches,
        progress: Progress,
        mode: Mode,
        topology: Topology,
        fp8: Fp8Layers,
        engine: Engine,
        rescale: Rescale,
        events: EventLog,
    ) -> None:
        self._switches, self._progress, self._topology, self._fp8 = switches, progress, topology, fp8
        self._mode, self._engine, self._rescale, self._events = mode, engine, rescale, events

    @abc.abstractmethod
    def _length(self, verdict: Verdict) -> int | None: ...

    @abc.abstractmethod
    def _set(self, layer: str, stay: Stay | None) -> None: ...

    @abc.abstractmethod
    def _publish(self, stays: Mapping[str, Stay]) -> None: ...

    def _satisfies(self, stay: Stay, verdict: Verdict) -> bool:
        return True

    def holding(self, verdict: Verdict, *, applied: bool) -> list[str]:
        """Those of a verdict's layers that are in this precision."""
        stays = self._switches.of(applied=applied).active
        return [layer for layer in self._topology.layers_of(verdict) if layer in stays]

    def matching(self, verdict: Verdict, *, applied: bool) -> tuple[list[str], list[str]]:
        """The layers that a verdict is about: those that it would move, and those that have moved."""
        stays = self._switches.of(applied=applied).active
        there = {
            n: None for n in self.holding(verdict, applied=applied) if self._satisfies(stays[n], verdict)
        }
        return [layer for layer in self._topology.layers_of(verdict) if layer not in there], list(there)

    def post_update(self, step: Step) -> None:
        """A layer stays for as long as a rule keeps asking for that."""
        for verdict in step.verdicts:
            if self.THERE in verdict.actions:
                applied = self._mode.applies(verdict)
                _, there = self.matching(verdict, applied=applied)
                self._switches.of(applied=applied).extend(there, step.number, self._length(verdict))

    def enter(self, layers: Mapping[str, str], verdict: Verdict, *, applied: bool) -> None:
        """`layers` gives each one's new precision."""
        stays = self._switches.of(applied=applied)
        new = {n: to for n, to in layers.items() if n not in stays.active or stays.active[n].precision != to}
        stays.begin(new, self._progress.step, self._length(verdict), verdict.rule)
        if applied:
            self._switch(list(new))

    def leave(self, layers: Sequence[str], *, applied: bool) -> None:
        stays = self._switches.of(applied=applied)
        layers = [layer for layer in layers if layer in stays.active]
        stays.end(layers, self._progress.step)
        if applied:
            self._switch(layers)
            # Their scales stood still meanwhile, perhaps at the outlier that sent them away.
            self._rescale.refresh(layers)

    def needs_wait(self) -> bool:
        return self._mode.enforcing and bool(self._switches.real.due(self._progress.step))

    def on_step_end(self, step: Step) -> None:
        applied = self._mode.enforcing
        stays = self._switches.of(applied=applied)
        by_rule: dict[str, list[str]] = {}
        for layer in stays.due(self._progress.step):
            by_rule.setdefault(stays.active[layer].rule, []).append(layer)
        for rule, layers in by_rule.items():
            reason, would = f"the stay in {self.NAME} is over", "" if applied else "would "
            text = f"{reason} -> {would}{self.BACK} on probation for {name_layers(layers, 3)}"
            self._events.act(
                rule, self.BACK, layers, text, reason=reason, targets=layers, applied=applied, source="guard"
            )
            self.leave(layers, applied=applied)

    def _switch(self, layers: Sequence[str]) -> None:
        stays = self._switches.real.active
        for layer in layers:
            self._set(layer, stays.get(layer))
        own = self._topology.own_index
        self._engine.forget([own[tensor] for tensor in self._topology.tensors_of(layers) if tensor in own])
        self._publish(stays)

    def state_dict(self) -> dict[str, Any]:
        return self._switches.real.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        real, known = self._switches.real, set(self._topology.possible_layers)
        before = list(real.active)
        real.load_state_dict({layer: each for layer, each in (state or {}).items() if layer in known})
        self._switches.restart_dry_run()
        self._switch([*before, *real.active])


class Bf16Fallback(PrecisionFallback):
    NAME, THERE, BACK = "BF16", "bf16", "fp8"
    _switches: LayerPrecisions

    def post_exchange(self, run: Mapping[str, float]) -> None:
        topology = self._topology
        if run.get("fp8_attention") == 1 and topology.layers is not topology.possible_layers:
            topology.layers = topology.possible_layers
            self._events.publish(layers=topology.layers)

    def post_decision(self, step: Step) -> None:
        if layers := [
            name for each in step.plan if each.action == "bf16" and each.applied for name in each.layers
        ]:
            healthy = not (step.troubled or self._progress.dropped_in_a_row)
            self._switches.note_switch(step.number, layers, healthy=healthy)

    def _length(self, verdict: Verdict) -> int | None:
        return verdict.bf16.steps

    def _set(self, layer: str, stay: Stay | None) -> None:
        self._fp8.set_precision(layer, fp8=stay is None)

    def _publish(self, stays: Mapping[str, Stay]) -> None:
        self._events.publish(bf16_layers=list(stays))


class RecipeFallback(PrecisionFallback):
    NAME, THERE, BACK = "the safer recipe", "recipe", "restore-recipe"

    def _length(self, verdict: Verdict) -> int | None:
        return verdict.recipe.steps

    def _set(self, layer: str, stay: Stay | None) -> None:
        self._fp8.set_recipe(layer, stay.precision if stay else None)

    def _publish(self, stays: Mapping[str, Stay]) -> None:
        self._events.publish(recipes={layer: stay.precision for layer, stay in stays.items()})

    def _satisfies(self, stay: Stay, verdict: Verdict) -> bool:
        """Block scaling and MXFP8 are as safe as each other, so only current scaling has a step up."""
        return stay.precision != "current" or verdict.recipe.to in ("safer", "current")
