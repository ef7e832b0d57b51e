"""The run directories and checkpoints that each release wrote must go on opening.

The fixtures are never written again. `release-0.1/training.py` wrote them with rules of its own.
"""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fp8guard.cli.main import main
from fp8guard.record import RunReader
from fp8guard.record.precision import PrecisionSpan

FIXTURES = Path(__file__).parents[1] / "fixtures"
RULES = FIXTURES / "release-0.1" / "rules"
STORED_STEPS = 40
ACTIONS = [
    (2, "reminder", "alert"),
    (6, "not-finite", "skip"),
    (13, "poisoned-scale", "rescale"),
    (22, "outlier", "bf16"),
    (32, "weights-grew", "rollback"),
    (32, "weights-grew", "lr"),
]


@pytest.fixture(params=["release-0.1", "release-3f2f677"])
def release(request):
    return FIXTURES / request.param


@pytest.fixture
def stored(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def run_dir(release, tmp_path):
    return shutil.copytree(release / "run", tmp_path / "run")


@pytest.fixture(scope="module")
def start_training():
    return runpy.run_path(str(FIXTURES / "release-0.1" / "training.py"))["Training"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert code == 0, printed.out + printed.err
        return printed.out

    return run


def missing_from(text):
    """The figures that began the stored incidents, and the step that the rollback restored."""
    return [fact for fact in ("0.998", "26.8", "step 28") if fact not in text]


def sums(weights):
    return {name: weight.double().sum().item() for name, weight in weights}


def assert_goes_on_as_released(training, stored):
    """The lowered rate ramps back, the layer returns to FP8, and a window and a cooldown carry over."""
    expected = stored["next"]
    steps = [training.step(one["step"]) for one in expected]
    for key in ("step", "actions", "bf16"):
        assert [one[key] for one in steps] == [one[key] for one in expected], key
    return steps


def assert_first_casts_used_the_stored_scales(run_dir, stored):
    """TE makes its scales in the first pass, so only the record of that step can show them."""
    scales = RunReader(run_dir).tensor_series("scale", start=STORED_STEPS, stop=STORED_STEPS + 1).values[0]
    inputs, weight, _, grad_output, _ = stored["scales"]
    assert scales[-3:].tolist() == pytest.approx([inputs, weight, grad_output])


def test_the_stored_run_is_read(run_dir, stored):
    reader = RunReader(run_dir)
    health = reader.health()
    assert (health.status, health.step, reader.problems()) == ("finished", STORED_STEPS - 1, [])
    assert [
        (line["step"], line["rule"], line["action"]) for line in reader.events() if line["action"]
    ] == ACTIONS
    assert reader.precision() == [PrecisionSpan("up", 22, None)]
    losses = [float(loss) for loss in stored["losses"]]
    assert reader.run_series("loss").values.tolist() == pytest.approx(losses, nan_ok=True)
    layers, peaks = reader.tensor_series("amax", start=20, stop=21).by_layer()
    assert (layers[0], peaks[0, 0]) == ("up", 1e7)


def test_the_stored_run_is_explained(run_dir, command):
    told = json.loads(command("explain", run_dir, "--json"))
    assert (told["status"], told["problems"]) == ("finished", [])
    assert len(told["incidents"]) == len(RunReader(run_dir).incidents()) == 3
    assert missing_from(command("explain", run_dir)) == []
    assert json.loads(command("status", run_dir, "--json"))["step"] == STORED_STEPS - 1


def test_the_stored_run_is_reported(run_dir, command):
    command("report", run_dir, "-o", run_dir / "page.html")
    # The plotting library in the page holds every short number.
    data = re.search(r'<script id="data".*?</script>', (run_dir / "page.html").read_text(), re.DOTALL)
    assert missing_from(data[0]) == []


def test_the_stored_run_is_replayed(run_dir, command):
    replayed = json.loads(command("replay", run_dir, "--rules", RULES / "run.yaml", "--json"))
    assert replayed["points"] == STORED_STEPS
    events = [(event["step"], event["rule"], event["action"]) for event in replayed["events"]]
    assert events == ACTIONS


def test_the_stored_checkpoint_is_exported(run_dir, command, stored):
    command("export", run_dir, "-o", run_dir / "model.safetensors")
    assert sums(load_file(run_dir / "model.safetensors").items()) == pytest.approx(stored["weights"])


def test_the_stored_checkpoint_is_resumed(run_dir, start_training, stored):
    training = start_training(run_dir, checkpoint_every=1000)
    with training.guard as guard:
        assert (guard.resume(), guard.steps, guard.bf16_layers) == (STORED_STEPS, STORED_STEPS, ["up"])
        assert sums(training.model.named_parameters()) == pytest.approx(stored["weights"])
        steps = assert_goes_on_as_released(training, stored)
    assert [one["rate"] for one in steps] == pytest.approx([one["rate"] for one in stored["next"]])
    # Another CPU may round a product the other way, and FP8 magnifies that.
    assert [one["loss"] for one in steps] == pytest.approx([one["loss"] for one in stored["next"]], rel=0.02)
    assert_first_casts_used_the_stored_scales(run_dir, stored)
    reader = RunReader(run_dir)
    assert (reader.step_range(), reader.problems()) == (range(STORED_STEPS + len(steps)), [])


def test_the_stored_checkpoint_is_resumed_under_the_present_default_rules(run_dir, start_training, stored):
    training = start_training(run_dir, rules="default", checkpoint_every=1000)
    with training.guard as guard:
        assert (guard.resume(), guard.bf16_layers) == (STORED_STEPS, ["up"])
        step, expected = training.step(STORED_STEPS), stored["next"][0]
    assert (step["loss"], step["rate"]) == pytest.approx((expected["loss"], expected["rate"]), rel=1e-3)


def test_the_stored_state_dict_is_loaded(run_dir, start_training, command, stored, release):
    command("export", run_dir, "-o", run_dir / "model.pt")
    training = start_training(run_dir.with_name("new"))
    with training.guard as guard:
        training.model.load_state_dict(torch.load(run_dir / "model.pt"), strict=False)
        guard.load_state_dict(torch.load(release / "guard-state.pt", weights_only=True))
        assert (guard.steps, guard.bf16_layers) == (STORED_STEPS, ["up"])
        steps = assert_goes_on_as_released(training, stored)
    assert_first_casts_used_the_stored_scales(guard.run_dir, stored)
    # The state holds no scheduler, so the same cut applies to a schedule that starts afresh.
    rates = [one["rate"] * 0.99**STORED_STEPS for one in steps]
    assert rates == pytest.approx([one["rate"] for one in stored["next"]])


def test_a_run_that_diverged_under_the_default_rules_keeps_its_story_and_its_cut(tmp_path, command):
    folder = FIXTURES / "release-3f2f677"
    run_dir = shutil.copytree(folder / "diverged", tmp_path / "run")
    (incident,) = RunReader(run_dir).incidents()
    assert (incident.outcome, incident.steps_lost) == ("recovered", 18)
    assert "step 50" in command("explain", run_dir)
    training = runpy.run_path(str(folder / "diverging.py"))["Training"](run_dir)
    with training.guard as guard:
        assert guard.resume() == 100
        decisions = [training.step(step) for step in range(100, 120)]
    assert not any(each.actions for each in decisions) and decisions[0].signals["loss"] < 0.5
    assert decisions[-1].signals["lr"] * decisions[-1].signals["lr_factor"] == pytest.approx(0.021)
