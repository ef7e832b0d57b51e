"""Whatever depends on a clock, a file or one rank alone happens at the same step on all."""

import datetime
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import fp8guard
from fp8guard.cli import control
from fp8guard.record import RunReader
from tests.support.parallel import Collectives, DataParallel, Trainer, alone, on_host
from tests.support.processes import Job, run_ranks
from tests.support.toys import differing, interventions, journal

SKIP_HIGH = "rules: [{name: high, when: val_loss > %d, action: skip}]"


def until(trainer, guard, action):
    """Ranks that disagreed about the step would leave this loop apart, and one would hang."""
    for _ in range(2000):
        (decision,) = trainer.guarded(guard, 1)
        if action in decision.actions:
            return decision.step
    raise AssertionError(f"no {action}")


def test_operator_commands_and_rule_edits_act_at_one_step(tmp_path):
    run_dir = tmp_path / "run"

    def train(rank):
        rules = tmp_path / f"rules-{rank}.yaml"  # as on nodes without a shared disk
        rules.write_text(SKIP_HIGH % 100)
        trainer = DataParallel(rank)
        with trainer.attach(run_dir, rules=rules) as guard:
            trainer.guarded(guard, 1)
            if rank == 0:
                command = (RunReader(run_dir), "bf16", ["*.up"])
                threading.Thread(target=control.send, args=command, daemon=True).start()
            switched = until(trainer, guard, "bf16")
            if rank == 0:
                rules.write_text("rules: [{name: always, when: step > 0, action: skip}]")
            return switched, guard.bf16_layers, until(trainer, guard, "skip"), trainer.replicas()

    (*seen, replicas), (*others, other_replicas) = run_ranks(2, train)
    assert seen == others and seen[1] == ["block.up"]
    assert differing(replicas, other_replicas) == []
    assert [e["step"] + 1 for e in journal(run_dir) if e.get("kind") == "rules"] == [seen[2]]


def test_a_signal_logged_on_one_rank_reaches_all(tmp_path):
    (tmp_path / "rules.yaml").write_text(SKIP_HIGH % 5)

    def train(rank):
        trainer, found = DataParallel(rank), []
        with trainer.attach(tmp_path / "run", rules=tmp_path / "rules.yaml") as guard:
            for val_loss in (1, 9, 2):
                if rank == 1:
                    guard.log(val_loss=val_loss, accuracy=val_loss / 10)  # no rule reads the second
                guard.log(own=rank)
                loss = trainer.backward()
                with Collectives() as collectives:
                    decision = guard.step(loss)
                found.append((decision.actions, decision.signals["accuracy"], decision.signals["own"]))
        return found, len(collectives.seen)

    assert run_ranks(2, train) == [([((), 0.1, 0.5), (("skip",), 0.9, 0.5), ((), 0.2, 0.5)], 1)] * 2
    assert next(e["rank"] for e in journal(tmp_path / "run") if e["action"]) == 1


def test_snapshots_fall_on_the_same_steps_although_clocks_differ(tmp_path, monkeypatch):
    def train(rank):
        trainer, real = DataParallel(rank), time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: real() + trainer.step * (1e4 if rank else 0))
        with trainer.attach(tmp_path) as guard:
            return [decision.signals.get("snapshot_age") for decision in trainer.guarded(guard, 16)]

    ages, other_ages = run_ranks(2, train)
    assert ages == other_ages and ages[-1] is not None


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (SKIP_HIGH % 6, "differs from rank 0 in its rules"),
        ("rules: [{name: x, action: skp}]", "rules-1.yaml"),
    ],
    ids=["different", "invalid"],
)
def test_rules_that_differ_fail_at_attach_on_every_rank(second, said, tmp_path):
    def train(rank):
        rules = tmp_path / f"rules-{rank}.yaml"
        rules.write_text(second if rank else SKIP_HIGH % 5)
        trainer = DataParallel(rank)
        with on_host(f"node-{rank}"), pytest.raises((fp8guard.GuardError, ValueError)) as error:
            trainer.attach(tmp_path / "run", rules=rules)
        with trainer.attach(tmp_path / "run") as guard:
            return str(error.value), trainer.guarded(guard, 1)[0].updated

    (message, updated), (other_message, _) = run_ranks(2, train)
    assert said in message and said in other_message and "Rank 1 on node-1" in message
    assert updated


def test_ranks_at_different_steps_are_refused(tmp_path):
    def train(rank):
        trainer = DataParallel(rank)
        with trainer.attach(tmp_path) as guard:
            state = guard.state_dict()
            trainer.guarded(guard, 2)
            guard.load_state_dict(state if rank else guard.state_dict())
            with pytest.raises(fp8guard.GuardError, match="at step 0 and rank 0 at step 2"):
                trainer.guarded(guard, 1)
            return True

    assert run_ranks(2, train) == [True, True]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_rank_gives_the_others_an_error(number, tmp_path):
    def train(rank):
        trainer = DataParallel(rank)
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        with trainer.attach(tmp_path, process_group=group) as guard:
            loss = trainer.backward()
            if rank == 1:
                os.kill(os.getpid(), number)
            guard.step(loss)

    with Job(2, train, group_timeout=600) as job:
        survivor = job.outcome(0, timeout=60)
    assert survivor.kind == "RankLost" and "has lost touch with another rank" in survivor.message
    assert "failed" in journal(tmp_path)[-1]["message"]


def test_guards_follow_one_another_on_a_subgroup(tmp_path):
    def train(rank):
        pair, trainer = dist.new_group([1, 2]), Trainer(rank)
        trainer.amax_group = alone()
        if rank == 0:
            with pytest.raises(fp8guard.GuardError, match="that rank 0 belongs to"):
                trainer.attach(tmp_path, process_group=pair)
            return None
        losses = []
        for _ in range(2):
            with trainer.attach(tmp_path, process_group=pair) as guard:
                trainer.backward()
                losses.append(guard.step(float(rank)).signals["loss"])
        return losses, sum(len(module._forward_hooks) for module in trainer.model.modules())

    assert run_ranks(3, train) == [None, ([1.5, 1.5], 0), ([1.5, 1.5], 0)]


def test_one_ranks_overflow_holds_back_every_loss_scaler(tmp_path):
    def train(rank):
        torch.manual_seed(rank)
        stage, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer, before = torch.optim.SGD(stage.parameters(), lr=1), stage.weight.clone()
        with fp8guard.attach(stage, optimizer, run_dir=tmp_path, scaler=scaler, expect_fp8=False) as guard:
            loss = stage(torch.ones(4)).sum()
            scaler.scale(loss).backward()
            stage.bias.grad[0] = torch.inf if rank else 1
            return guard.step(loss).updated, scaler.get_scale(), torch.equal(before, stage.weight)

    assert run_ranks(2, train) == [(False, 4, True)] * 2
    assert interventions(tmp_path) == []
