"""What a sequence of losses proves, without a model."""

from types import SimpleNamespace

import pytest

from fp8guard.training.decide.comparison import Yardstick
from fp8guard.training.decide.trial import Result, Trial

LEVEL, RAISED = 2.0, 4.0
BORNE_RATE, NEW_RATE = 0.01, 0.015


def trial_at(rate):
    snapshot = SimpleNamespace(position=SimpleNamespace(peak_lr=BORNE_RATE))
    return Trial({}, snapshot, Yardstick(LEVEL, spread=0.3), RAISED - LEVEL, rate, wait=0)


def paired(rate, present):
    trial = trial_at(rate)
    results = (trial.add_pair(loss, LEVEL) for loss in present)
    return next(result for result in results if result is not Result.OPEN)


def blind(rate, present):
    trial = trial_at(rate)
    trial.add_present([RAISED] * 3)
    while trial.wants_snapshot:
        assert trial.add_snapshot(LEVEL) is Result.OPEN
    results = (trial.add_present([loss]) for loss in present)
    return next(result for result in results if result is not Result.OPEN)


@pytest.mark.parametrize("run", [paired, blind])
@pytest.mark.parametrize(("rate", "result"), [(BORNE_RATE, Result.LOST), (NEW_RATE, Result.WON)])
def test_a_few_easy_batches_end_a_trial_only_at_a_rate_that_the_run_has_borne(run, rate, result):
    assert run(rate, [LEVEL] * 3 + [RAISED] * 5) is result


@pytest.mark.parametrize("run", [paired, blind])
def test_a_rise_that_has_passed_is_not_rolled_back_under_a_new_rate(run):
    assert run(NEW_RATE, [RAISED] * 2 + [LEVEL] * 8) is Result.LOST


def test_a_rise_that_passes_late_in_a_trial_is_not_rolled_back():
    assert blind(NEW_RATE, [RAISED] * 4 + [LEVEL] * 4) is Result.LOST


@pytest.mark.parametrize(("erratic", "result"), [(False, Result.WON), (True, Result.OPEN)])
def test_one_batch_is_no_proof_where_single_examples_swing_the_loss(erratic, result):
    trial = trial_at(BORNE_RATE)
    trial.yardstick = Yardstick(LEVEL, spread=0.3, erratic=erratic)
    assert trial.add_pair(10 * LEVEL, LEVEL) is result


def test_weights_that_mend_fast_but_stay_far_off_are_rolled_back():
    trial = trial_at(BORNE_RATE)
    trial.rise = 200 * LEVEL
    assert trial.stays_raised(15 * LEVEL) and not trial.stays_raised(3 * LEVEL)
