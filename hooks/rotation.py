"""Choose the layers whose elements are looked at on the next step."""

from collections.abc import Iterable, Sequence

IN_TURN = 2
SUSPECTS = 8


class Rotation:
    """A few layers in turn, and a bounded number that something points at."""

    def __init__(self, layers: Sequence[str]) -> None:
        self._layers = layers
        self.position = 0

    def next(self, suspects: Iterable[str] = ()) -> set[str]:
        chosen: set[str] = set()
        for layer in suspects:
            if len(chosen) == SUSPECTS:
                break
            chosen.add(layer)
        for _ in range(min(IN_TURN, len(self._layers))):
            self.position %= len(self._layers)
            chosen.add(self._layers[self.position])
            self.position += 1
        return chosen
