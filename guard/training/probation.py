"""Which layers are in BF16, and when each gets another chance in FP8."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Stay:
    length: int | None  # None: until a rule or an operator ends it
    until: int | None
    rule: str
    ended: int | None = None


class Probation:
    """Bookkeeping only, and the same on every rank."""

    def __init__(self) -> None:
        self.stays: dict[str, Stay] = {}
        self._past: dict[str, Stay] = {}

    def begin(self, layers: Iterable[str], step: int, length: int | None, rule: str) -> None:
        for layer in layers:
            stay, past = length, self._past.pop(layer, None)
            # Failing again sooner than the last stay lasted doubles the next one.
            if stay and past and past.length and past.ended is not None and step - past.ended <= past.length:
                stay = max(stay, 2 * past.length)
            self.stays[layer] = Stay(stay, None if stay is None else step + stay, rule)

    def extend(self, layers: Iterable[str], step: int, length: int | None) -> None:
        """A rule still asks for these layers to stay."""
        for layer in layers:
            if (stay := self.stays.get(layer)) and stay.until is not None:
                stay.until = None if length is None else max(stay.until, step + 1)

    def end(self, layers: Iterable[str], step: int) -> None:
        for layer in layers:
            self._past[layer] = self.stays.pop(layer)
            self._past[layer].ended = step

    def due(self, step: int) -> list[str]:
        return [layer for layer, stay in self.stays.items() if stay.until is not None and stay.until <= step]

    def state_dict(self) -> dict[str, Any]:
        return {layer: asdict(stay) for layer, stay in (self._past | self.stays).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stays = {layer: Stay(**stay) for layer, stay in state.items()}
        self.stays = {layer: stay for layer, stay in stays.items() if stay.ended is None}
        self._past = {layer: stay for layer, stay in stays.items() if stay.ended is not None}
