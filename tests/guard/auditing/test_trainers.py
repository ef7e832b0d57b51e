"""A live audit through a trainer's own replay."""

import importlib

import pytest

from fp8guard.record.inbox import Command, Inbox
from tests.support.toys import differing, interventions, journal
from tests.support.trainers import torchtitan  # noqa: F401 (here once, rather than in a forked rank)
from tests.support.trainers.task import Job


@pytest.mark.parametrize(
    ("trainer", "loss_scaling"), [("huggingface", True), ("lightning", False), ("torchtitan", False)]
)
def test_an_audit_of_accumulated_micro_batches_leaves_the_run_as_it_was(
    trainer, loss_scaling, tmp_path, monkeypatch
):
    train = importlib.import_module(f"tests.support.trainers.{trainer}").train
    plain = train(Job(tmp_path / "plain", 5, accumulate=2, loss_scaling=loss_scaling))
    commands = iter([[], [], [Command("1", "audit")]])
    monkeypatch.setattr(Inbox, "take", lambda _: next(commands, []))
    guard = {"run_dir": tmp_path / "run"}
    audited = train(Job(tmp_path / "audited", 5, guard, accumulate=2, loss_scaling=loss_scaling))

    (plan,) = (event["plan"] for event in journal(tmp_path / "run") if event.get("kind") == "audit")
    assert (plan["verdict"], len(plan["layers"])) == ("no_gap", 3)
    assert plan["exact_loss"] == pytest.approx((plain.losses[4] + plain.losses[5]) / 2, abs=0.01)
    assert 1e-4 < plan["before"]["loss_error"] < 0.01
    assert not differing(plain.state, audited.state) and not interventions(tmp_path / "run")
