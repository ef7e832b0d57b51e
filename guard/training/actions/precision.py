"""Move layers out of FP8 (`bf16`) or to a safer recipe (`recipe`), and back (`fp8`, `restore-recipe`)."""

import dataclasses
from collections.abc import Sequence

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.incidents.incident import name_layers
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.actions.precision_fallback import PrecisionFallback
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.decide.diagnosis import Diagnosis
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology


class _Leave(Action):
    """Moves layers to a fallback."""

    _fallback: PrecisionFallback

    def is_done(self, wish: Intervention) -> bool:
        to_move, moved = self._fallback.matching(wish.verdict, applied=wish.applied)
        return bool(moved) and not to_move

    def _to_move(self, wish: Intervention) -> tuple[list[str], list[str]]:
        to_move, moved = self._fallback.matching(wish.verdict, applied=wish.applied)
        if not to_move and not moved:
            raise NotApplicable("no FP8 layer matches")
        return to_move, moved


class ToBf16(_Leave):
    def __init__(
        self,
        fallback: PrecisionFallback,
        ranks: Ranks,
        topology: Topology,
        fp8: Fp8Layers,
        diagnosis: Diagnosis,
    ) -> None:
        self._fallback, self._ranks, self._topology = fallback, ranks, topology
        self._fp8, self._diagnosis = fp8, diagnosis

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers, _ = self._to_move(wish)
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
            self._fallback.enter(dict.fromkeys(each.layers, "bf16"), each.verdict, applied=each.applied)


class ToRecipe(_Leave):
    def __init__(
        self, fallback: PrecisionFallback, ranks: Ranks, fp8: Fp8Layers, diagnosis: Diagnosis
    ) -> None:
        self._fallback, self._ranks, self._fp8, self._diagnosis = fallback, ranks, fp8, diagnosis

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers, moved = self._to_move(wish)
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
            self._fallback.enter(each.target, each.verdict, applied=each.applied)


class Return(Action):
    """Returns layers from a fallback: `fp8` and `restore-recipe`."""

    def __init__(self, fallback: PrecisionFallback) -> None:
        self._fallback = fallback

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        layers = self._fallback.holding(wish.verdict, applied=wish.applied)
        return dataclasses.replace(wish, layers=tuple(layers)) if layers else None

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            self._fallback.leave(each.layers, applied=each.applied)
