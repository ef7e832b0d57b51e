"""What the guard promises to the program around it: its names, its messages, and how a run ends."""

import dataclasses
import inspect
import logging
import pkgutil
import re
import time
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import fp8guard
from fp8guard.hooks.protocol import KINDS
from fp8guard.record import RunReader
from fp8guard.rules.catalog import ACTIONS, BLINDNESS_SIGNALS, SIGNALS, TENSOR_KINDS
from fp8guard.training.options import Options
from tests.support.toys import Toy, autocast, interventions, journal

pytestmark = pytest.mark.te
ROOT = Path(__file__).parents[3]


def test_attach_spells_out_every_option_with_its_default():
    parameters = inspect.signature(fp8guard.attach).parameters
    named = {n: p.default for n, p in parameters.items() if p.default is not inspect.Parameter.empty}
    assert list(named) == [option.name for option in dataclasses.fields(Options)]
    assert Options.parse(named) == Options()


def test_the_exported_types_are_those_that_calls_return(attach):
    toy = Toy()
    guard = attach(toy)
    assert isinstance(guard, fp8guard.Guard) and isinstance(toy.guarded(guard, 1)[0], fp8guard.Decision)


def test_the_api_page_lists_every_public_name_and_no_other():
    page = (ROOT / "docs" / "api.md").read_text()
    members = {name for name in vars(fp8guard.Guard) if not name.startswith("_")}
    fields = {field.name for field in dataclasses.fields(fp8guard.Decision)}
    assert set(re.findall(r"`(?:with )?guard\.(\w+)", page)) == members
    assert set(re.findall(r"`decision\.(\w+)", page)) == fields
    names = set(re.findall(r"`(fp8guard\.[\w.]+)", page))
    assert {f"fp8guard.{name}" for name in fp8guard.__all__ if name != "trainers"} <= names
    for name in (name for name in names if not name.startswith("fp8guard.trainers.")):
        assert pkgutil.resolve_name(name) is not None


def test_what_cannot_import_the_catalogue_agrees_with_it():
    alerts = (ROOT / "dashboards/deploy/prometheus/alerts.yml").read_text()
    assert KINDS == TENSOR_KINDS and f'signal=~"{"|".join(BLINDNESS_SIGNALS)}"' in alerts


@pytest.mark.parametrize("action", sorted(set(ACTIONS) - {"fp8", "restore-recipe", "clip-attention", "stop"}))
def test_every_action_in_the_catalogue_can_be_taken(attach, run_dir, action):
    toy = Toy()
    toy.guarded(attach(toy, f"rules: [{{name: r, when: step == 9, action: {action}}}]"), 11)
    assert interventions(run_dir) == [(9, "r", action)]


def test_every_run_signal_that_a_decision_shows_can_fire_a_rule(attach, run_dir):
    names = [name for name, signal in SIGNALS.items() if signal.scope == "run"]
    rules = "".join(f"  - {{name: {name}, when: {name} >= -1, action: alert}}\n" for name in names)
    rules += "  - {name: cut, when: step == 3, action: [lr, bf16], layers: [mlp]}\n"
    toy = Toy()
    guard = attach(toy, "rules:\n" + rules, probe_every=4, flops_per_token=1, peak_flops=1)
    shown = set()
    for _ in range(10):
        guard.log(tokens=64)
        shown |= toy.guarded(guard, 1, replay=True)[0].signals.keys()
    assert {"guard_seconds", "lr_factor", "mfu", "bf16_age"} <= shown
    assert shown <= {rule for _, rule, _ in interventions(run_dir)}


def test_changing_a_decisions_signals_does_not_reach_the_guard(attach):
    toy = Toy()
    guard = attach(toy)
    decision = guard.decide(toy.backward())
    decision.signals.clear()
    assert guard.finish(decision).signals["loss"] > 0


def test_a_logged_signal_is_used_or_refused_but_never_overwritten(attach):
    toy = Toy()
    guard = attach(toy)
    for name in ("step_seconds", "bf16_layers", "loss", "amax"):
        with pytest.raises(fp8guard.GuardError, match=f"measures '{name}' itself"):
            guard.log(**{name: 1})
    toy.guarded(guard, 2)
    allowed = {name: 7.0 for name, signal in SIGNALS.items() if signal.user_may_log}
    guard.log(**allowed)
    assert allowed.items() <= toy.guarded(guard, 1)[0].signals.items()


def test_a_rule_that_reads_a_blindness_signal_and_never_fires_does_not_silence_it(attach, run_dir):
    toy = Toy()
    guard = attach(toy, "rules: [{name: r, when: loss > 1e9 and not fp8_inactive, action: alert}]")
    forward = toy.model.forward
    toy.model.forward = lambda x: outside_fp8(forward, x)
    toy.guarded(guard, 8)
    assert [rule for _, rule, _ in interventions(run_dir)] == ["fp8-inactive"]


def outside_fp8(forward, x):
    with autocast(enabled=False):
        return forward(x)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("no room"), "dead"),
        (SystemExit(3), "dead"),
        (SystemExit(0), "finished"),
        (StopIteration(), "finished"),
    ],
)
def test_closing_in_a_finally_records_how_the_run_ended(attach, run_dir, error, status):
    toy = Toy()
    guard = attach(toy)
    with pytest.raises(type(error)):
        try:
            toy.guarded(guard, 2)
            raise error
        finally:
            guard.close()
    assert RunReader(run_dir).health().status == status


def test_a_rollback_needs_nothing_that_torch_2_6_lacks(attach, monkeypatch):
    class Counter:
        state = {"value": {"value": 3}, "seen": [1, "a"]}  # noqa: RUF012

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    monkeypatch.setattr("fp8guard.training.state.training_state.pytree", Without(pytree, "tree_is_leaf"))
    counter = Counter()
    guard = attach(Toy(), state={"counter": counter})
    guard.snapshot()
    counter.state = {}
    guard.rollback()
    assert counter.state == Counter.state


class Without:
    def __init__(self, module, hidden):
        vars(self).update({name: value for name, value in vars(module).items() if name != hidden})


def test_a_live_edit_applies_however_large_the_rules_are_when_written_out(attach, run_dir, tmp_path):
    layers = ", ".join(f'"model.layers.{index}.self_attention.linear_qkv*"' for index in range(80))
    rule = "  - {{name: r{0}, when: amax > {0}000, layers: *all, action: alert}}\n"
    text = f"x-all: &all [{layers}]\nrules:\n" + "".join(rule.format(index + 1) for index in range(80))
    toy = Toy(model=lambda: torch.nn.Linear(32, 8))
    guard = attach(toy, text, expect_fp8=False)
    (tmp_path / "rules.yaml").write_text(text + "  - {name: new, when: step > 0, action: alert}\n")
    deadline = time.monotonic() + 60
    while not toy.guarded(guard, 1)[0].actions:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(next(e for e in journal(run_dir) if e.get("kind") == "rules")["rules_text"]) > 256 * 1024


def test_messages_go_through_logging_and_show_once(attach, capsys, caplog):
    toy = Toy()
    guard = attach(toy, "rules: [{name: r, when: step >= 0, action: alert}]")
    capsys.readouterr()
    toy.guarded(guard, 1)
    assert capsys.readouterr().err.count("step 0 [r]") == 1
    assert (caplog.records[-1].name, caplog.records[-1].levelname) == ("fp8guard", "WARNING")
    logging.root.addHandler(own := logging.StreamHandler())
    try:
        toy.guarded(guard, 1)
    finally:
        logging.root.removeHandler(own)
    assert capsys.readouterr().err.count("step 1 [r]") == 1
    with caplog.at_level(logging.ERROR, "fp8guard"):
        toy.guarded(guard, 1)
    assert capsys.readouterr().err == ""


def test_a_swallowed_error_keeps_its_traceback_at_debug_level(attach, caplog):
    toy = Toy()
    guard = attach(toy)
    toy.guarded(guard, 3)
    with caplog.at_level(logging.DEBUG, "fp8guard"):
        guard.step(toy.backward() * float("nan"), replay=lambda: 1 / 0)
    assert ZeroDivisionError in [record.exc_info[0] for record in caplog.records if record.exc_info]
