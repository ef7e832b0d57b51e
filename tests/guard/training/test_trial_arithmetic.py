"""What a trial concludes from given losses, whatever its constants are."""

import itertools
import math
import random

import pytest

from fp8guard.rules.loss_threshold import LossThreshold
from fp8guard.training.decide.trial.alternating import AlternatingTrial
from fp8guard.training.decide.trial.comparison import Comparison, Result
from fp8guard.training.decide.trial.paired import PairedTrial

LEVEL = 2.0


def paired(comparison, present, earlier):
    """`present` and `earlier` give the loss of a batch. Returns the result, and the batches that it took."""
    trial = PairedTrial(comparison)
    for batch in range(100):
        if (result := trial.add(present(batch), earlier(batch))) is not Result.OPEN:
            return result, batch + 1
    raise AssertionError("the trial does not end")


def alternating(comparison, present, earlier):
    trial = AlternatingTrial(comparison)
    for batch in range(100):
        result = (
            trial.add_snapshot(earlier(batch)) if trial.wants_snapshot else trial.add_present(present(batch))
        )
        if result is not Result.OPEN:
            return result, batch + 1
    raise AssertionError("the trial does not end")


either_kind = pytest.mark.parametrize("hold", [paired, alternating])


def after_a_rise_to(raised, spread=0.05):
    return Comparison(LossThreshold(), LEVEL, spread, raised)


@either_kind
@pytest.mark.parametrize(
    ("present", "earlier", "result"),
    [
        (6, LEVEL, Result.WON),
        (math.nan, LEVEL, Result.WON),
        (6, 6, Result.LOST),  # harder data
        (6, 5, Result.LOST),  # on which older weights are less sure
        (LEVEL, LEVEL, Result.LOST),  # the rise has passed
        (6, math.nan, Result.LOST),
        (math.nan, math.nan, Result.LOST),
    ],
)
def test_the_snapshot_wins_only_if_it_is_better_and_near_the_level(hold, present, earlier, result):
    comparison = after_a_rise_to(math.inf if math.isnan(present) else 6)
    assert hold(comparison, lambda _: present, lambda _: earlier)[0] is result


@either_kind
@pytest.mark.parametrize(("spread", "result"), [(0.02, Result.WON), (2, Result.LOST)])
def test_a_gap_must_stand_out_from_the_noise(hold, spread, result):
    assert hold(after_a_rise_to(3, spread), lambda _: 3, lambda _: LEVEL)[0] is result


@either_kind
def test_a_wider_gap_is_proved_sooner(hold):
    wide, narrow = (hold(after_a_rise_to(x), lambda _, x=x: x, lambda _: LEVEL) for x in (100, 3))
    assert wide[0] is narrow[0] is Result.WON and wide[1] < narrow[1]


@either_kind
def test_equal_weights_hardly_ever_win_by_chance(hold):
    draw, comparison = random.Random(0), after_a_rise_to(3, spread=0.5)

    def loss(batch):
        return batches[batch] + draw.gauss(0, 0.1)

    wins = 0
    for _ in range(1000):
        batches = [draw.gauss(2.5, 0.5) for _ in range(100)]
        wins += hold(comparison, loss, loss)[0] is Result.WON
    assert wins <= 20


@pytest.mark.parametrize(("raised", "longest"), [(6, 3), (3, 6)])
def test_a_snapshot_that_only_drew_the_easy_batches_loses(raised, longest):
    """The default rules ask for a trial after 3 steps of a doubled loss, and after 6 of a smaller rise."""
    for hard, easy in itertools.product(range(1, longest + 1), range(2, 9)):

        def loss(batch, hard=hard, easy=easy):
            return LEVEL if batch % (easy + hard) < easy else raised

        assert alternating(after_a_rise_to(raised), loss, loss)[0] is Result.LOST


def test_a_gap_that_just_misses_proof_earns_a_second_round():
    close, wide = (alternating(after_a_rise_to(x, 0.75), lambda _, x=x: x, lambda _: LEVEL) for x in (3.2, 4))
    assert close[0] is wide[0] is Result.WON and close[1] > wide[1]
