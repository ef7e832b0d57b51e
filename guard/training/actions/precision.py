"""Move layers out of FP8 (`bf16`) or to a safer recipe (`recipe`), and back (`fp8`, `restore-recipe`)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.incidents.incident import name_layers
from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Verdict
from fp8guard.training.actions.action import Action, Intervention, NotApplicable
from fp8guard.training.actions.precision_fallback import Bf16Fallback, PrecisionFallback, RecipeFallback
from fp8guard.training.actions.rescale import Rescale
from fp8guard.training.decide.diagnosis import Diagnosis
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.progress import Progress
from fp8guard.training.rerun.runner import LossClosure
from fp8guard.training.state.fallbacks import LayerPrecisions


class Precision:
    """The two rungs above a layer's own recipe. Its state is that of `bf16`."""

    def __init__(
        self,
        fallbacks: LayerPrecisions,
        progress: Progress,
        topology: Topology,
        fp8: Fp8Layers,
        engine: Engine,
        rescale: Rescale,
        events: EventLog,
    ) -> None:
        self._fallbacks, self._progress = fallbacks, progress
        self.bf16 = Bf16Fallback(fallbacks, progress, topology, fp8, engine, rescale, events)
        self.recipes = RecipeFallback(fallbacks.recipes, progress, topology, fp8, engine, rescale, events)

    def without_repeats(self, verdict: Verdict, *, applied: bool) -> Verdict:
        return self.recipes.without_repeats(
            self.bf16.without_repeats(verdict, applied=applied), applied=applied
        )

    def note_switches(self, plan: Sequence[Intervention], *, healthy: bool) -> None:
        if layers := [n for each in plan if each.action == "bf16" and each.applied for n in each.layers]:
            calm = healthy and not self._progress.dropped_in_a_row
            self._fallbacks.note_switch(self._progress.step, layers, healthy=calm)

    def end_due_fallbacks(self, *, applied: bool) -> None:
        self.recipes.end_due(applied=applied)
        self.bf16.end_due(applied=applied)

    def state_dict(self) -> dict[str, Any]:
        return self.bf16.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.bf16.load_state_dict(state)


class ToBf16(Action):
    def __init__(
        self, precision: Precision, ranks: Ranks, topology: Topology, fp8: Fp8Layers, diagnosis: Diagnosis
    ) -> None:
        self._rung, self._ranks, self._topology = precision.bf16, ranks, topology
        self._fp8, self._diagnosis = fp8, diagnosis

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers, outside = self._rung.matching(wish.verdict, applied=wish.applied)
        if not layers and not outside:
            raise NotApplicable("no FP8 layer matches")
        if not layers:
            return None
        kinds = {self._topology.tensors[tensor][1] for tensor in wish.verdict.tensors}
        own = {layer: why for layer in layers if (why := self._fp8.cannot_switch(layer, kinds))}
        fixed = {layer: why for each in self._ranks.distinct(own) for layer, why in each.items()}
        if not (layers := [layer for layer in layers if layer not in fixed]):
            raise NotApplicable(next(iter(fixed.values())))
        if replay is not None and wish.applied and (why := self._diagnosis.objection(replay, layers)):
            raise NotApplicable(why)
        return dataclasses.replace(wish, layers=tuple(layers))

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            self._rung.enter(dict.fromkeys(each.layers, "bf16"), each.verdict, applied=each.applied)


class ToRecipe(Action):
    def __init__(self, precision: Precision, ranks: Ranks, fp8: Fp8Layers, diagnosis: Diagnosis) -> None:
        self._rung, self._ranks, self._fp8, self._diagnosis = precision.recipes, ranks, fp8, diagnosis

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers, moved = self._rung.matching(wish.verdict, applied=wish.applied)
        if not layers and not moved:
            raise NotApplicable("no FP8 layer matches")
        if not layers:
            return None
        chosen, refusals = self._choose(layers, wish.verdict.recipe.to)
        if not chosen:
            if moved:  # all that can move have done so
                return None
            raise NotApplicable(next(iter(refusals.values())))
        # What a model has come to rely on is clipping, which neither BF16 nor these recipes do.
        if replay is not None and wish.applied and (why := self._diagnosis.objection(replay, list(chosen))):
            raise NotApplicable(f"in high precision, {why}")
        names = list(dict.fromkeys(chosen.values()))
        summary = f"recipe {' or '.join(names)} for {name_layers(list(chosen), 3)}"
        if refusals:
            summary += f"; {name_layers(list(refusals), 1)} cannot move: {next(iter(refusals.values()))}"
        return dataclasses.replace(
            wish, layers=tuple(chosen), target=chosen, summary=summary, fields={"recipes": names}
        )

    def _choose(self, layers: Sequence[str], wanted: str) -> tuple[dict[str, str], dict[str, str]]:
        """The recipe of each layer that can move on all its ranks, and why each of the others cannot."""
        held = set(self._fp8.layers)
        offers = self._ranks.distinct({n: self._fp8.safer_recipes(n) for n in layers if n in held})
        chosen, refusals = {}, {}
        for layer in layers:
            # An expert that has had no tokens on some rank knows of no recipe there, and follows the others.
            its = [offer[layer] for offer in offers if offer.get(layer)]
            names = [name for name in (its[0] if its else ()) if wanted in ("safer", name)]
            whys = {name: next(filter(None, (offer.get(name) for offer in its)), None) for name in names}
            if free := [name for name in names if whys[name] is None]:
                chosen[layer] = free[0]
            else:
                which = "no recipe is" if wanted == "safer" else f"{wanted} is not"
                none = f"{which} safer than its own, or it has not run in one of Transformer Engine's recipes"
                refusals[layer] = next(filter(None, whys.values()), none)
        return chosen, refusals

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            self._rung.enter(each.target, each.verdict, applied=each.applied)


class ToFp8(Action):
    def __init__(self, precision: Precision) -> None:
        self._rung: PrecisionFallback = precision.bf16

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers = self._rung.holding(wish.verdict, applied=wish.applied)
        return dataclasses.replace(wish, layers=tuple(layers)) if layers else None

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            self._rung.leave(each.layers, applied=each.applied)


class RestoreRecipe(ToFp8):
    def __init__(self, precision: Precision) -> None:
        self._rung = precision.recipes
