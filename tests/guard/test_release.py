"""What release 0.1.0 wrote, and what its users wrote for it, must go on working.

The fixtures are never written again. They bring rules of their own, so the packs are free to change.
"""

import importlib
import importlib.util
import json
import math
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import fp8guard
from fp8guard.cli.main import main
from fp8guard.daemon.catalogue import METRICS
from fp8guard.record import RunReader
from fp8guard.record.precision import PrecisionSpan
from fp8guard.rules import load_rules
from fp8guard.rules.sources import pack_names

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.1"
RULES = RELEASE / "rules"
NAMES = yaml.safe_load((RELEASE / "names.yaml").read_text())
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
STORED_STEPS = 40
# Step, rule, action and cause.
ACTIONS = [
    (2, "reminder", "alert", None),
    (6, "not-finite", "skip", "transient"),
    (13, "poisoned-scale", "rescale", "precision"),
    (22, "outlier", "bf16", "precision"),
    (32, "weights-grew", "rollback", "weights"),
    (32, "weights-grew", "lr", "weights"),
]


@pytest.fixture
def run_dir(tmp_path):
    return shutil.copytree(RELEASE / "run", tmp_path / "run")


@pytest.fixture(scope="module")
def start_training():
    return runpy.run_path(str(RELEASE / "training.py"))["Training"]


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


def assert_goes_on_as_released(training):
    """The lowered rate ramps back, the layer returns to FP8, and a window and a cooldown carry over."""
    expected = EXPECTED["next"]
    steps = [training.step(one["step"]) for one in expected]
    for key in ("step", "actions", "bf16"):
        assert [one[key] for one in steps] == [one[key] for one in expected], key
    return steps


def assert_first_casts_used_the_stored_scales(run_dir):
    """TE makes its scales in the first pass, so only the record of that step can show them."""
    scales = RunReader(run_dir).tensor_series("scale", start=STORED_STEPS, stop=STORED_STEPS + 1).values[0]
    inputs, weight, _, grad_output, _ = EXPECTED["scales"]
    assert scales[-3:].tolist() == pytest.approx([inputs, weight, grad_output])


def test_the_stored_run_is_read(run_dir):
    reader = RunReader(run_dir)
    health = reader.health()
    assert (health.status, health.step, reader.problems()) == ("finished", STORED_STEPS - 1, [])
    assert [
        (line["step"], line["rule"], line["action"], line.get("cause"))
        for line in reader.events()
        if line["action"]
    ] == ACTIONS
    assert reader.precision() == [PrecisionSpan("up", 22, None)]
    losses = [float(loss) for loss in EXPECTED["losses"]]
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
    assert missing_from((run_dir / "page.html").read_text()) == []


def test_the_stored_run_is_replayed(run_dir, command):
    replayed = json.loads(command("replay", run_dir, "--rules", RULES / "run.yaml", "--json"))
    assert replayed["points"] == STORED_STEPS
    events = [(event["step"], event["rule"], event["action"]) for event in replayed["events"]]
    assert events == [action[:3] for action in ACTIONS]


def test_the_stored_checkpoint_is_exported(run_dir, command):
    command("export", run_dir, "-o", run_dir / "model.safetensors")
    assert sums(load_file(run_dir / "model.safetensors").items()) == pytest.approx(EXPECTED["weights"])


def test_the_stored_checkpoint_is_resumed(run_dir, start_training):
    training = start_training(run_dir, checkpoint_every=1000)
    with training.guard as guard:
        assert (guard.resume(), guard.steps, guard.bf16_layers) == (STORED_STEPS, STORED_STEPS, ["up"])
        assert sums(training.model.named_parameters()) == pytest.approx(EXPECTED["weights"])
        steps = assert_goes_on_as_released(training)
    assert [one["rate"] for one in steps] == pytest.approx([one["rate"] for one in EXPECTED["next"]])
    # Another CPU may round a product the other way, and FP8 magnifies that.
    assert [one["loss"] for one in steps] == pytest.approx(
        [one["loss"] for one in EXPECTED["next"]], rel=0.02
    )
    assert_first_casts_used_the_stored_scales(run_dir)
    reader = RunReader(run_dir)
    assert (reader.step_range(), reader.problems()) == (range(STORED_STEPS + len(steps)), [])


def test_the_stored_checkpoint_is_resumed_under_the_present_default_rules(run_dir, start_training):
    training = start_training(run_dir, rules="default", checkpoint_every=1000)
    with training.guard as guard:
        assert (guard.resume(), guard.bf16_layers) == (STORED_STEPS, ["up"])
        step, expected = training.step(STORED_STEPS), EXPECTED["next"][0]
    assert (step["loss"], step["rate"]) == pytest.approx((expected["loss"], expected["rate"]), rel=1e-3)


def test_the_stored_state_dict_is_loaded(run_dir, start_training, command):
    command("export", run_dir, "-o", run_dir / "model.pt")
    training = start_training(run_dir.with_name("new"))
    with training.guard as guard:
        training.model.load_state_dict(torch.load(run_dir / "model.pt"), strict=False)
        guard.load_state_dict(torch.load(RELEASE / "guard-state.pt", weights_only=True))
        assert (guard.steps, guard.bf16_layers) == (STORED_STEPS, ["up"])
        steps = assert_goes_on_as_released(training)
    assert_first_casts_used_the_stored_scales(guard.run_dir)
    # The state holds no scheduler, so the same cut applies to a schedule that starts afresh.
    rates = [one["rate"] * 0.99**STORED_STEPS for one in steps]
    assert rates == pytest.approx([one["rate"] for one in EXPECTED["next"]])


def test_the_rule_language_keeps_its_meaning(command):
    command("rules", "check", "--strict", RULES / "language.yaml")
    cases = yaml.safe_load((RULES / "language.test.yaml").read_text())["tests"]
    results = json.loads(command("rules", "test", RULES / "language.test.yaml", "--json"))["tests"]
    assert [(one["name"], one["ok"]) for one in results] == [(case["name"], True) for case in cases]


@pytest.mark.parametrize("pack", NAMES["packs"])
def test_every_released_rule_can_be_disabled(pack):
    assert pack in pack_names()
    left = {rule.name for rule in load_rules(RULES / f"disable-{pack}.yaml").rules}
    assert left == {rule.name for rule in load_rules(pack).rules} - set(NAMES["packs"][pack])


@pytest.mark.parametrize("pack", NAMES["packs"])
def test_every_released_rule_can_be_replaced(pack, command):
    shown = yaml.safe_load(command("rules", "show", RULES / f"override-{pack}.yaml"))["rules"]
    released = NAMES["packs"][pack]
    conditions = sorted((rule["name"], rule["when"]) for rule in shown if rule["name"] in released)
    assert conditions == sorted((name, f"step == {place}") for place, name in enumerate(released))


def test_a_program_for_the_release_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = runpy.run_path(str(RELEASE / "program.py"))["seen"]
    assert (seen["installed"], seen["active"], seen["kernels"]) == (True, True, "reference kernels")

    first, second = seen["first"], seen["second"]
    decisions = first["decisions"] + second["decisions"]
    assert (first["start"], second["start"][0]) == ((0, 0), 8)
    assert [(one.step, one.updated, one.actions) for one in decisions] == [
        (step, step != 2, ("skip",) if step == 2 else ()) for step in range(12)
    ]
    assert (decisions[0].cause, decisions[0].signals["tokens"], decisions[0].signals["lr"]) == (
        None,
        32,
        0.01,
    )
    assert decisions[-1].signals["lr"] == 0.0025
    assert {"mfu", "precision_gap", "val_loss"} <= {name for one in decisions for name in one.signals}
    assert torch.equal(load_file("model.safetensors")["0.weight"], second["weight"])
    assert len(list((second["run_dir"] / "checkpoints").glob("*-step-*"))) == 2

    assert seen["norms"][0] == pytest.approx(seen["norms"][1])
    assert torch.equal(seen["after rollback"], seen["at snapshot"])
    assert not torch.equal(seen["before rollback"], seen["at snapshot"])
    assert seen["outside fp8"][0] == seen["outside fp8"][1]
    observed = seen["observed"]
    assert (observed.step, observed.updated, observed.actions, observed.proposed) == (4, True, (), ("skip",))
    assert seen["errors"] == ["option", "rules", "stop"]
    assert math.isfinite(seen["demo"][0])
    assert seen["demo"][1] == ["blocks.1.mlp.down"]

    read = seen["read"]
    steps, values, low, high = read["losses"]
    assert steps.tolist() == list(range(12))
    assert values.tolist() == low.tolist() == high.tolist() == [one.signals["loss"] for one in decisions]
    assert (list(read["peaks"][0]), read["peaks"][1].shape) == (["0"], (4, 1))
    assert read["steps"] == [(step, -1 if step == 2 else 1, True) for step in range(12)]
    assert ["bad-reward" in summary for summary in read["summaries"]] == [True]
    assert "bad-reward" in Path("report.html").read_text()


@pytest.mark.parametrize("module", NAMES["exports"])
def test_exported_names_stay(module):
    found = importlib.import_module(module)
    assert [name for name in NAMES["exports"][module] if not hasattr(found, name)] == []
    assert set(NAMES["exports"][module]) <= set(found.__all__)


@pytest.mark.parametrize("constant", NAMES["constants"])
def test_signal_action_and_ctl_names_stay(constant):
    module, _, name = constant.rpartition(".")
    assert set(NAMES["constants"][constant]) <= set(getattr(importlib.import_module(module), name))


def test_options_and_members_stay(tmp_path):
    model = torch.nn.Linear(1, 1)
    required = {"run_dir": tmp_path, "mode": "observe", "state": {}, "expect_fp8": False}
    options = dict.fromkeys(NAMES["options"]) | required | {"keep_checkpoints": 3, "sigterm_grace": 25}
    with fp8guard.attach(model=model, optimizer=torch.optim.SGD(model.parameters()), **options) as guard:
        (loss := model(torch.ones(1)).sum()).backward()
        owners = {"guard": guard, "decision": guard.step(loss), "reader": RunReader(tmp_path)}
        assert [
            name for key, owner in owners.items() for name in NAMES[key] if not hasattr(owner, name)
        ] == []


def test_trainer_modules_stay():
    """Importing their libraries is slow, and tests/guard/trainers runs each of them."""
    for name in ("accelerate", "huggingface", "lightning", "megatron", "torchtitan"):
        assert importlib.util.find_spec(f"fp8guard.trainers.{name}"), name


@pytest.mark.parametrize("words", NAMES["commands"])
def test_commands_and_flags_stay(words, capsys):
    with pytest.raises(SystemExit) as ended:
        main([*words.split(), "--help"])
    offered = set(re.findall(r"[\w-]+", capsys.readouterr().out))
    wanted = NAMES["commands"][words] + (NAMES["constants"]["fp8guard.record.COMMANDS"] * (words == "ctl"))
    assert (ended.value.code, set(wanted) - offered) == (0, set())


def test_metrics_and_their_labels_stay():
    for name, labels in NAMES["metrics"].items():
        assert set(labels) <= set(METRICS[name].labels), name
