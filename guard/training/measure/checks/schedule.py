"""Choose the matrices that a step checks: one in turn, and any that a rule is waiting for."""

from collections.abc import Iterable, Sequence

from fp8guard.training.measure.checks.matrices import Matrix

_SWEEP = 64
_STEPS_BETWEEN_SWEEPS = 200
_AFTER_LOAD = 16


def _evenly(matrices: Sequence[Matrix], most: int) -> list[Matrix]:
    return list(matrices[:: max(1, -(-len(matrices) // most))])


class Schedule:
    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._by_tensor = {matrix.tensor: matrix for matrix in matrices}
        layers: dict[str, list[Matrix]] = {}
        for matrix in matrices:
            layers.setdefault(matrix.layer, []).append(matrix)
        self._layers = list(layers.values())
        self._swept = -_STEPS_BETWEEN_SWEEPS
        self._last: list[Matrix] = []  # in turn on the last step
        self.after_load = _evenly(matrices, _AFTER_LOAD)

    def _in_turn(self, turn: int, start: float) -> Matrix:
        """A layer of many experts takes no more turns than any other."""
        visit, layer = divmod(turn + int(start * len(self._layers)), len(self._layers))
        return self._layers[layer][visit % len(self._layers[layer])]

    def choose(self, step: int, pending: Iterable[int], turn: int | None, start: float) -> list[Matrix]:
        """`pending` are the tensors on which a rule has held, but not yet often enough to fire.

        `turn` counts the steps on which the rotation moves, and is None on the others.
        """
        suspects = [self._by_tensor[tensor] for tensor in pending if tensor in self._by_tensor]
        last, self._last = self._last, []
        # One fault often touches many layers. The first suspects wait while the others are looked at, so
        # that all reach the rule's count on one step, and one alert names them.
        if suspects and not 0 <= step - self._swept < _STEPS_BETWEEN_SWEEPS:
            self._swept = step
            seen = {*suspects, *last}
            return _evenly([matrix for matrix in self._by_tensor.values() if matrix not in seen], _SWEEP)
        if step == self._swept + 1:  # an update is read one step late
            return []
        if turn is not None and self._layers:
            self._last = [self._in_turn(turn, start)]
        return list(dict.fromkeys([*suspects[: _SWEEP + 2], *self._last]))
