"""Choose the tensors whose elements are looked at on the next step."""

import itertools
from collections.abc import Collection, Iterable, Sequence

from fp8guard.hooks.protocol import KINDS, TensorId

# One is enough where every amax is read on every step, since a jump then points at its layer.
IN_TURN, IN_TURN_WITH_AMAX = 2, 1
SUSPECTS = 8
EXPERTS_IN_TURN = 4
SWEEP = 64 * len(KINDS)  # tensors a step


def _groups(tensors: Sequence[TensorId]) -> list[range]:
    """The tensors that are sampled together: those of a layer, or of a few of its experts."""
    groups, start, most = [], 0, EXPERTS_IN_TURN * len(KINDS)
    for _, own in itertools.groupby(tensors, lambda tensor: tensor[0]):
        end = start + len(list(own))
        groups += [range(first, min(first + most, end)) for first in range(start, end, most)]
        start = end
    return groups


class Rotation:
    """A few groups in turn, and a bounded number that something points at."""

    def __init__(self, tensors: Sequence[TensorId]) -> None:
        self._tensors = tensors
        self._groups = _groups(tensors)
        self._group_of = [group for group in self._groups for _ in group]
        self.position, self.in_turn = 0, IN_TURN
        self.start = 0.0
        """Where this rank begins, as a share of the way round."""
        self._unswept: list[range] = []

    def leave_out(self, layers: Collection[str]) -> None:
        """These layers get no turns, and all others do."""
        groups = _groups(self._tensors)
        self._groups = [group for group in groups if self._tensors[group.start][0] not in layers]

    def _ahead(self, distance: int) -> range:
        first = int(self.start * len(self._groups))
        return self._groups[(first + self.position + distance) % len(self._groups)]

    @property
    def upcoming(self) -> Sequence[int]:
        return self._ahead(0) if self._groups else ()

    def sweep(self) -> None:
        """Go round once in the next few steps."""
        self._unswept = [self._ahead(distance) for distance in reversed(range(len(self._groups)))]

    def next(self, suspects: Iterable[int] = (), *, turn: bool = True) -> set[int]:
        """Without `turn`, the rotation stands still."""
        groups: set[range] = set()
        for tensor in suspects:
            if len(groups) == SUSPECTS:
                break
            groups.add(self._group_of[tensor])
        room = SWEEP
        while self._unswept and (room := room - len(self._unswept[-1])) >= 0:
            groups.add(self._unswept.pop())
        if turn and self._groups:
            groups.update(map(self._ahead, range(self.in_turn)))
            self.position = (self.position + self.in_turn) % len(self._groups)
        return set(itertools.chain(*groups))
