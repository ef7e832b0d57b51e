"""Which layers are in BF16 or a safer recipe, and when each gets another chance. The same on every rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Stay:
    length: int | None  # None: until a rule or an operator ends it
    until: int | None
    rule: str
    ended: int | None = None
    precision: str = "bf16"  # or the name of a recipe


class Stays:
    def __init__(self) -> None:
        self.active: dict[str, Stay] = {}
        self._past: dict[str, Stay] = {}

    def begin(self, layers: Mapping[str, str], step: int, length: int | None, rule: str) -> None:
        """`layers` gives each one's new precision."""
        for layer, precision in layers.items():
            stay, past = length, self._past.pop(layer, None)
            # Failing again sooner than the last stay lasted doubles the next one.
            if stay and past and past.length and past.ended is not None and step - past.ended <= past.length:
                stay = max(stay, 2 * past.length)
            if layer in self.active and self.active[layer].until is None:  # a further move ends no sooner
                stay = None
            self.active[layer] = Stay(stay, None if stay is None else step + stay, rule, None, precision)

    def extend(self, layers: Iterable[str], step: int, length: int | None) -> None:
        """A rule still asks for these layers to stay."""
        for layer in layers:
            if (fallback := self.active.get(layer)) and fallback.until is not None:
                fallback.until = None if length is None else max(fallback.until, step + 1)

    def end(self, layers: Iterable[str], step: int) -> None:
        for layer in layers:
            self._past[layer] = self.active.pop(layer)
            self._past[layer].ended = step

    def due(self, step: int) -> list[str]:
        return [layer for layer, each in self.active.items() if each.until is not None and each.until <= step]

    def state_dict(self) -> dict[str, Any]:
        return {layer: asdict(each) for layer, each in (self._past | self.active).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        known = {layer: Stay(**each) for layer, each in state.items()}
        self.active = {layer: each for layer, each in known.items() if each.ended is None}
        self._past = {layer: each for layer, each in known.items() if each.ended is not None}


class Switches:
    """The switches that were made, and those that observing rules would have made."""

    def __init__(self) -> None:
        self.real, self.dry_run = Stays(), Stays()

    def of(self, *, applied: bool) -> Stays:
        return self.real if applied else self.dry_run

    def restart_dry_run(self) -> None:
        self.dry_run.load_state_dict(self.real.state_dict())


class LayerPrecisions(Switches):
    """A layer may be in `recipes` as well. It then returns from BF16 to that recipe."""

    def __init__(self) -> None:
        super().__init__()
        self.recipes = Switches()
        self._last: tuple[int, tuple[str, ...]] | None = None

    def restart_dry_run(self) -> None:
        super().restart_dry_run()
        self.recipes.restart_dry_run()

    def due(self, step: int) -> list[str]:
        """The layers that really return to their own scales after this step."""
        return self.real.due(step) + self.recipes.real.due(step)

    def note_switch(self, step: int, layers: Sequence[str], *, healthy: bool) -> None:
        self._last = (step, tuple(layers)) if healthy else None

    @property
    def last_switch(self) -> tuple[int, tuple[str, ...]] | None:
        """Its step and its layers, if it still stands and was made while the loss was healthy."""
        return self._last if self._last is not None and self._last[1][0] in self.real.active else None
