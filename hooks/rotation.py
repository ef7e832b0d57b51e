"""Choose the layers whose elements are looked at on the next step."""

from collections.abc import Iterable, Sequence

# One is enough where every amax is read on every step, since a jump then points at its layer.
IN_TURN, IN_TURN_WITH_AMAX = 2, 1
SUSPECTS = 8


class Rotation:
    """A few layers in turn, and a bounded number that something points at."""

    def __init__(self, layers: Sequence[str]) -> None:
        self._layers = layers
        self.position, self.in_turn = 0, IN_TURN

    def next(self, suspects: Iterable[str] = ()) -> set[str]:
        chosen: set[str] = set()
        for layer in suspects:
            if len(chosen) == SUSPECTS:
                break
            chosen.add(layer)
        for _ in range(min(self.in_turn, len(self._layers))):
            self.position %= len(self._layers)
            chosen.add(self._layers[self.position])
            self.position += 1
        return chosen
