"""The default pack on noisy healthy curves, and on young runs whose weights are ruined."""

import numpy as np
import pytest

from fp8guard.rules import load_rules
from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Frame

STEPS = np.arange(150)
CURVES = {
    "flat": np.full(len(STEPS), 2.0),
    "to zero": 3 * np.exp(-STEPS / 12),
    "to a floor": 0.5 + 2 * np.exp(-STEPS / 15),
    "through zero": 1 - STEPS / 40,
}


@pytest.fixture(scope="module", params=["default", "strict"])
def rules(request):
    return load_rules(request.param)


def actions(rules, losses):
    engine = Engine(rules)
    verdicts = [engine.step(Frame(step, {"loss": loss})) for step, loss in enumerate(losses.tolist())]
    return [(step, action) for step, found in enumerate(verdicts) for one in found for action in one.actions]


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("noise", [0.1, 0.2])
def test_noisy_healthy_runs_are_left_alone(rules, name, noise):
    for seed in range(8):
        draws = np.random.default_rng(seed).normal(0, noise, len(STEPS))
        losses = CURVES[name] + draws if name == "through zero" else CURVES[name] * np.exp(draws)
        found = [action for _, action in actions(rules, losses)]
        assert found == [] or (rules.name == "default" and found == ["alert"]), seed


@pytest.mark.parametrize("age", [10, 20, 30])
@pytest.mark.parametrize("ruined", [5.6, 8, 30])
def test_a_young_run_with_ruined_weights_is_rolled_back(rules, age, ruined):
    losses = np.where(age > STEPS, 2.5 + 3 * np.exp(-STEPS / 10), ruined)[: age + 6]
    found = actions(rules, losses + np.random.default_rng(age).normal(0, 0.04, len(losses)))
    assert found[0] == (age, "skip") or (rules.name == "default" and "skip" not in dict(found).values())
    assert [action for _, action in found].count("rollback") == 1
