"""With `replay`: each batch also runs on the snapshot, so the trial costs no update."""

from fp8guard.training.decide.trial.comparison import LATEST, MOST_BATCHES, Comparison, Result, typical


class PairedTrial:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._present: list[float] = []
        self._earlier: list[float] = []

    @property
    def losses(self) -> tuple[float, float]:
        """That of the present weights, and that of the snapshot."""
        return typical(self._present[-LATEST:]), typical(self._earlier[-LATEST:])

    def add(self, present: float, earlier: float) -> Result:
        comparison = self._comparison
        if comparison.is_decisive(present, earlier):
            self._present, self._earlier = [present], [earlier]
            return Result.WON
        self._present.append(present)
        self._earlier.append(earlier)
        if len(self._present) < LATEST:
            return Result.OPEN
        overall = typical(self._present), typical(self._earlier)
        if comparison.lasts(self.losses[0]) and comparison.snapshot_wins(*overall, len(self._present)):
            return Result.WON
        lost = len(self._present) == MOST_BATCHES or comparison.is_hopeless(self._earlier)
        return Result.LOST if lost else Result.OPEN
