"""One trial of a snapshot against the present weights: what has been seen, and what that proves."""

import enum
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from fp8guard.rules.verdict import Verdict
from fp8guard.training.decide.comparison import Yardstick, typical
from fp8guard.training.state.training_state import Snapshot

LATEST = 3  # losses, which stand for the present level
_PAIRS = 3  # with `replay`, the side that first wins this many batches wins the trial
_PAIRS_UNDER_NEW_RATE = 8  # that the present weights must win instead
# Without it, each batch on the snapshot costs an update. Those on the present weights cost nothing.
_FEWEST_BATCHES, _ON_SNAPSHOT, _ON_PRESENT = 2, 4, 8
# If easy and hard data take turns, the snapshot may just have drawn the easy batches. So the present weights
# must stay bad for longer than it was good. A leap of the rate is evidence of its own, and halves that.
_FEWEST_ON_PRESENT, _LEAP = 6, 2.0
# A gap of this many standard errors is proof. The smaller one earns a second round of batches.
_PROOF, _HINT = 3.0, 1.5
_MOST_SPOILT = 2
_LASTING = 1 / 3  # of the rise
_FAR_OFF, _SMALL_LOSS = 10, 0.3


class Result(enum.Enum):
    OPEN = enum.auto()
    WON = enum.auto()  # by the snapshot
    LOST = enum.auto()
    PASSED = enum.auto()  # the loss came down by itself
    SPOILT = enum.auto()


@dataclass
class Trial:
    verdicts: dict[str, Verdict]  # by rule: those that wait for the result
    snapshot: Snapshot
    yardstick: Yardstick
    rise: float  # of the loss above the level, when the trial was asked for
    rate: float  # the highest that led up to it
    wait: int  # steps that the rise must last before it is tried
    present: list[float] = field(default_factory=list)
    earlier: list[float] = field(default_factory=list)  # the snapshot's losses
    wants_snapshot: bool = False  # for the next step's passes
    blind: bool = False  # batches have gone to the snapshot alone
    _before: float = 0.0  # the raised loss when they began to
    _waited: int = 0
    _mark: float | None = None  # the loss when the wait last began
    _round: int = 1
    _wins: int = 0
    _spoilt: int = 0

    @property
    def losses(self) -> tuple[float, float]:
        """That of the present weights, and that of the snapshot."""
        present = typical(self.present) if self.present else self._before
        return present, statistics.fmean(self.earlier) if self.blind else typical(self.earlier)

    @property
    def _rate_is_new(self) -> bool:
        """Under a rate that the run has never borne, divergence is too likely to give up early."""
        return self.rate > self.snapshot.position.peak_lr

    def stays_raised(self, loss: float) -> bool:
        """After a burst of hard data the weights are a little worse for a while, and mend by themselves."""
        level = self.yardstick.level
        far_off = loss > _FAR_OFF * max(abs(level), _SMALL_LOSS)  # however far it has come down
        return self.yardstick.is_raised(loss) and (far_off or not loss - level < _LASTING * self.rise)

    def keep_waiting(self, recent: Sequence[float]) -> Result:
        """Weights that relearn a returning source mend by themselves. While they do, the wait goes on."""
        loss = typical(recent[-LATEST:])
        if not self.stays_raised(loss):
            return Result.PASSED
        self._mark = loss if self._mark is None else self._mark
        self._waited += 1
        if self._waited == self.wait:
            mending = loss < self._mark - _LASTING * (self._mark - self.yardstick.level)
            self.wait, self._waited, self._mark = self.wait * mending, 0, loss
        return Result.OPEN

    def add_pair(self, present: float, earlier: float) -> Result:
        self.present.append(present)
        self.earlier.append(earlier)
        self._wins += self.stays_raised(present) and self.yardstick.wins_pair(present, earlier)
        # An erratic loss has a tail that its spread does not show, so no finite gap on one batch is proof.
        may_be_chance = self.yardstick.erratic and math.isfinite(present)
        if self.yardstick.is_decisive(present, earlier) and not may_be_chance:
            self.present, self.earlier = [present], [earlier]
            return Result.WON
        if self._wins == _PAIRS:
            return Result.WON
        most_lost = _PAIRS_UNDER_NEW_RATE if self._rate_is_new else _PAIRS
        return Result.LOST if len(self.present) - self._wins == most_lost else Result.OPEN

    def add_present(self, recent: Sequence[float]) -> Result:
        """Without `replay`. `recent` are the present weights' latest losses, this step's last."""
        if not self.blind:
            self.present, self.earlier, self._before = [], [], typical(recent[-LATEST:])
            self.blind = self.wants_snapshot = True
            return Result.OPEN
        # A burst of hard data may just have ended, so the present weights get the later batches too.
        self.present.append(recent[-1])
        if len(self.present) > 1 and not any(map(self.stays_raised, self.present[-2:])):
            if self._rate_is_new and len(self.present) < self._round * _ON_PRESENT:
                return Result.OPEN
            self.present = self.present[-2:]
            return Result.LOST
        leapt = self.rate > _LEAP * self.snapshot.position.peak_lr > 0
        if len(self.present) < _FEWEST_ON_PRESENT / (2 if leapt else 1):
            return Result.OPEN
        present = typical(self.present)
        error = self.yardstick.standard_error(self.present, self.earlier)
        earlier, lasts = statistics.fmean(self.earlier), self.stays_raised(present)
        if lasts and self.yardstick.explains(present, earlier, _PROOF * error):
            return Result.WON
        if len(self.present) < self._round * _ON_PRESENT:
            return Result.OPEN
        # The gap is a hint if the snapshot may still prove to be near the level.
        hint = present - earlier > _HINT * error and self.yardstick.explains(present, earlier - _HINT * error)
        if lasts and hint and self._round == 1:
            self._round, self.wants_snapshot = 2, True
            return Result.OPEN
        return Result.LOST

    def add_snapshot(self, loss: float | None) -> Result:
        """None if some rank's passes did not run on the snapshot."""
        if loss is None:
            self._spoilt += 1
            return Result.SPOILT if self._spoilt == _MOST_SPOILT else Result.OPEN
        self.earlier.append(loss)
        if not math.isfinite(loss):
            self.earlier = [math.nan]
            return Result.LOST
        if len(self.earlier) < _FEWEST_BATCHES:
            return Result.OPEN
        # A few batches give a rough mean, so the snapshot has the benefit of the doubt for now.
        doubt = _HINT * self.yardstick.spread / math.sqrt(len(self.earlier))
        last = len(self.earlier) == self._round * _ON_SNAPSHOT
        hopeful = self.yardstick.explains(self._before, statistics.fmean(self.earlier) - doubt)
        if not hopeful and not self._rate_is_new:
            return Result.LOST
        if last or self.yardstick.is_decisive(self._before, max(self.earlier)):
            self.wants_snapshot = False
        return Result.OPEN
