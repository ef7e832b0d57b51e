"""Restarts through the checkpoints of Hugging Face, Lightning, Accelerate and torchtitan."""

import contextlib
import json
import os
import random
import shutil

import pytest
import torch
from accelerate import Accelerator

import fp8guard
from benchmarks import restart_jobs, restart_torchtitan
from benchmarks.restart_jobs import Job, damage
from fp8guard.cli.main import main
from fp8guard.record.checkpoints import CheckpointRecord
from fp8guard.training.checkpoint.choice import choose
from fp8guard.training.distributed import host_memory
from tests.support.processes import as_under_torchrun, run_ranks
from tests.support.toys import differing, journal
from tests.support.trainers.accelerate import fresh_state

TRAINERS = ["huggingface", "lightning", "accelerate", "torchtitan"]


class Killed(BaseException):
    pass


class Launches:
    """The same job, started again and again in one folder."""

    def __init__(self, trainer, folder):
        self.trainer, self.folder, self.run_dir = trainer, folder, folder / "_run"
        self.first_step = None

    def run(self, events=None, *, kill=None, steps=60, keep=1, resume=None, on_step=None, **options):
        """`events` are kinds of damage, by the step before whose save they are done."""
        self.first_step = None

        def passed(weight, step, *, saved):
            if not saved and self.first_step is None:
                self.first_step = step - 1
            if not saved and step in (events or {}):
                damage(weight, events[step])
            if on_step is not None:
                on_step(step)
            if saved and step == kill:
                raise Killed

        fresh_state()
        options = {"run_dir": self.run_dir, "expect_fp8": False, "sample_every": 1000, **options}
        self.job = Job(self.folder, steps, 10, keep, attach=options, on_step=passed, resume=resume)
        try:
            with contextlib.suppress(Killed):
                getattr(restart_torchtitan if self.trainer == "torchtitan" else restart_jobs, self.trainer)(
                    self.job
                )
        finally:
            for guard in list(
                fp8guard.trainers.trainer_guard._OPEN
            ):  # Accelerate's, which the exit would close
                guard.fail(Killed())
        return self.job.loss()

    def verdicts(self):
        return {each.step: each.verdict for each in CheckpointRecord.read(self.run_dir).listed()}

    def path(self, step):
        return next(each.path for each in CheckpointRecord.read(self.run_dir).listed() if each.step == step)

    def lines(self, **fields):
        return [line for line in journal(self.run_dir) if fields.items() <= line.items()]

    def rules(self, *rules):
        (path := self.folder.with_suffix(".yaml")).write_text(
            "rules:\n" + "".join(f"  - {r}\n" for r in rules)
        )
        return path


@pytest.fixture(params=TRAINERS)
def launches(request, tmp_path):
    return Launches(request.param, tmp_path / "out")


@pytest.fixture
def hf(tmp_path):
    return Launches("huggingface", tmp_path / "out")


def test_a_restart_passes_over_a_bad_checkpoint_and_rotation_has_spared_the_good_one(launches, capfd):
    launches.run({30: "nan"}, kill=30)
    assert launches.verdicts() == {20: "good", 30: "bad"}
    launches.run(steps=45)
    assert launches.first_step == 20 and "resuming from" in capfd.readouterr().err
    assert launches.verdicts()[45] == "good"  # the final weights, though no save was due


def test_a_suspect_checkpoint_is_tried_against_the_good_one_with_no_room_in_memory(launches, monkeypatch):
    launches.run({40: "finite"}, kill=40, snapshot_every=0)
    assert launches.verdicts() == {30: "good", 40: "suspect"}
    monkeypatch.setattr(host_memory, "available", lambda: 0)
    addresses = set()

    def note_addresses(step):
        addresses.update(state["exp_avg"].data_ptr() for state in launches.job.optimizer.state.values())

    loss = launches.run(on_step=note_addresses)
    (rollback,) = launches.lines(action="rollback")
    assert (launches.first_step, rollback["restored_step"], rollback["cause"]) == (40, 30, "weights")
    assert loss < 1.3 and len(addresses) == len(launches.job.optimizer.state)
    assert launches.job.scheduler.last_epoch == 60 and launches.verdicts().get(40, "bad") == "bad"


@pytest.mark.parametrize("launches", ["huggingface", "lightning", "accelerate"], indirect=True)
def test_two_ranks_try_a_suspect_checkpoint_and_go_back_together(launches):
    def run(rank, *args, **kwargs):
        as_under_torchrun(rank)
        os.environ["TORCHELASTIC_RUN_ID"] = "job"
        launches.run(*args, snapshot_every=0, **kwargs)
        return launches.job.net.state_dict()

    run_ranks(2, lambda rank: run(rank, {40: "finite"}, kill=40))
    assert differing(*run_ranks(2, run)) == [] and launches.lines(action="rollback")[0]["restored_step"] == 30


def test_a_script_that_saves_on_its_main_process_alone_is_rolled_back_and_stopped_on_all(tmp_path):
    launches = Launches("accelerate", tmp_path / "out")
    rules = launches.rules(
        "{name: a, when: nonfinite, action: rollback}", "{name: b, when: step == 17, action: stop}"
    )

    def train(rank):
        as_under_torchrun(rank)
        fresh_state()
        accelerator, job = Accelerator(cpu=True), Job(launches.folder)
        model, optimizer = accelerator.prepare(job.net, job.optimizer)
        options = {"rules": rules, "run_dir": launches.run_dir, "snapshot_every": 0, "expect_fp8": False}
        fp8guard.trainers.accelerate.attach(accelerator, **options)
        with pytest.raises(fp8guard.TrainingStopped):
            for step in range(1, 30):
                accelerator.backward(model(**restart_jobs.batch(step))["loss"])
                optimizer.step()
                optimizer.zero_grad()
                if step == 8 and accelerator.is_main_process:
                    accelerator.save_state(launches.folder / "checkpoint-8")
                if step == 14:
                    damage(job.net.head.weight, "nan")
        return job.net.state_dict()

    assert (
        differing(*run_ranks(2, train)) == [] and launches.lines(action="rollback")[0]["restored_step"] == 8
    )


def test_stop_saves_in_the_trainers_format_and_only_a_person_undoes_it(launches, monkeypatch):
    rules = launches.rules("{name: enough, when: step == 13, action: stop}")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    with pytest.raises(fp8guard.TrainingStopped) as stopped:
        launches.run(rules=rules, snapshot_every=0)
    assert stopped.value.code == fp8guard.STOP_EXIT_CODE == 93
    monkeypatch.setattr("fp8guard.training.launcher._process", lambda pid: f"another {pid}")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with pytest.raises(fp8guard.TrainingStopped, match="stays stopped"):
        launches.run()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    launches.run(steps=16)
    assert launches.first_step == 14


def test_a_stop_on_damage_saves_the_progress_that_only_a_snapshot_holds(hf):
    with pytest.raises(fp8guard.TrainingStopped):
        hf.run({19: "nan"}, rules=hf.rules("{name: nan, when: nonfinite, action: stop}"), snapshot_every=4)
    hf.run(steps=21)
    assert hf.first_step == 20 and hf.job.loss() < 2 and hf.lines(action="rollback")[0]["restored_step"] > 10


def test_a_named_checkpoint_is_used_with_a_warning_and_so_is_from_step(hf, capfd, monkeypatch):
    hf.run({30: "nan"}, kill=30, keep=5)
    hf.run(kill=30, keep=5, resume=str(hf.folder / "checkpoint-30"))
    assert "checkpoint-30 is bad" in (said := capfd.readouterr().err) and "loaded as asked" in said
    monkeypatch.setenv("FP8GUARD_FROM_STEP", "10")
    hf.run(kill=12, keep=5)
    assert hf.first_step == 10 and hf.verdicts() == {10: "good", 20: "bad", 30: "bad"}
    monkeypatch.setenv("FP8GUARD_FROM_STEP", "11")
    with pytest.raises(fp8guard.GuardError, match="no checkpoint of step 11"):
        hf.run()


def test_a_checkpoint_that_was_only_left_behind_is_trusted_again_once_it_is_named(hf):
    hf.run(kill=20, keep=5)
    for step in (10, 20):
        hf.run(kill=step + 1, keep=5, resume=str(hf.folder / f"checkpoint-{step}"))
    hf.run(kill=21, keep=5)
    assert hf.first_step == 20


def test_repeated_failure_goes_further_back_and_then_stops_for_good(hf):
    rules, began = hf.rules("{name: nan, when: nonfinite, action: skip}"), []
    for _ in range(4):
        hf.run({44: "nan"}, kill=46, keep=5, rules=rules)
        began.append(hf.first_step)
    assert began == [0, 40, 30, 20]
    with pytest.raises(fp8guard.TrainingStopped, match="for good"):
        hf.run(keep=5, rules=rules)


@pytest.mark.parametrize("state_is_lost", [False, True])
def test_a_restart_goes_past_the_data_that_a_rollback_blamed_if_it_can_tell_which(hf, state_is_lost):
    rules = hf.rules("{name: nan, when: nonfinite, action: rollback}")

    def die_in_the_save_after_it(step):
        if step == 26:
            hf.job.net.state_dict = lambda *_, **__: (_ for _ in ()).throw(Killed)

    hf.run({25: "nan"}, rules=rules, snapshot_every=0, on_step=die_in_the_save_after_it)
    if state_is_lost:  # the guard then counts from 0, and its step 24 has other data
        (hf.folder / "checkpoint-20/fp8guard.pt").unlink()
    hf.run(steps=47 if state_is_lost else 27, rules=rules)
    dropped = [line["step"] for line in hf.lines(rule="blamed-data")]
    assert hf.first_step == 20 and dropped == ([] if state_is_lost else [24, 25])


@pytest.mark.parametrize("loss", ["half-written", "foreign", "record", "good one"])
def test_what_the_record_cannot_vouch_for_is_said(hf, capfd, loss):
    hf.run({30: "nan"} if loss == "good one" else {}, kill=30, keep=2)
    weights = hf.folder / "checkpoint-30/model.safetensors"
    if loss == "half-written":
        os.truncate(weights, 100)
    elif loss == "foreign":
        shutil.copy(hf.folder / "checkpoint-20/model.safetensors", weights)
    else:
        shutil.rmtree(hf.run_dir if loss == "record" else hf.folder / "checkpoint-20")
    hf.run(kill=31, keep=2, rules=hf.rules("{name: nan, when: nonfinite, action: skip}"))
    expected = {"foreign": "another job", "record": "no record of it", "good one": "no other one is left"}
    assert expected.get(loss, "is half-written") in capfd.readouterr().err
    assert hf.first_step == (20 if loss == "half-written" else 30)


@pytest.mark.parametrize("during, resumes_from", [("rotation", 30), ("last file", 20)])
def test_a_kill_in_a_save_loses_it_only_if_a_file_is_missing(hf, monkeypatch, during, resumes_from):
    def die(*_, **__):
        raise Killed

    target = "shutil.rmtree" if during == "rotation" else "transformers.TrainerState.save_to_json"
    with monkeypatch.context() as patch:
        hf.run(on_step=lambda step: step == 30 and patch.setattr(target, die))
    assert hf.verdicts() == {10: "good", 20: "good", 30: "suspect"}
    hf.run(kill=31)
    assert hf.first_step == resumes_from


def test_observing_leaves_the_rotation_and_the_resume_alone(hf, capfd):
    hf.run({20: "nan"}, kill=20, mode="observe")
    hf.run(kill=21, mode="observe")
    assert hf.verdicts() == {20: "bad"} and hf.first_step == 20 and "is bad" in capfd.readouterr().err


def test_a_file_that_every_save_overwrites_is_copied_while_it_is_the_good_one(tmp_path, capsys):
    launches = Launches("lightning", tmp_path / "out")
    launches.run({30: "nan"}, kill=30, keep=0, run_dir=None)
    launches.run(kill=21, keep=0, run_dir=None)  # in the logger's next version
    capsys.readouterr()
    assert main(["checkpoints", str(tmp_path / "out/lightning_logs/version_1/fp8guard"), "--json"]) == 0
    listed = [(row["step"], row["verdict"]) for row in json.loads(capsys.readouterr().out)]
    assert launches.first_step == 20 and listed == [(20, "good"), (30, "bad")]


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_at_any_point_leaves_a_good_checkpoint_and_no_restart_from_a_bad_one(
    tmp_path, monkeypatch, seed
):
    """What a kill would leave is examined after each step, and around each change to a checkpoint's files."""
    draw = random.Random(seed)
    launches = Launches(TRAINERS[seed], tmp_path / "out")
    at, kind = draw.choice([30, 40]) + draw.randint(-2, 1), draw.choice(["nan", "finite"])
    options = {"snapshot_every": draw.choice([0, 8]), "keep": 1, "steps": 64}
    seen = {"good": 0, "points": 0}

    def examine(*_):
        record = CheckpointRecord.read(launches.run_dir)
        listed, good = record.listed(), record.newest_good()
        if not (seen["good"] or good):
            return
        seen["good"], seen["points"] = 1, seen["points"] + 1
        assert good is not None and good.condition() == "whole"
        rolled_back = min((line["step"] for line in launches.lines(action="rollback")), default=1000)
        assert not at <= good.step <= rolled_back
        chosen = choose(
            {"run_dir": launches.run_dir}, launches.trainer, max(listed, key=lambda c: c.step).path
        )
        assert chosen.checkpoint.verdict != "bad" and chosen.checkpoint.condition() == "whole"

    def examined(change):
        def call(*args, **kwargs):
            examine()
            change(*args, **kwargs)
            examine()

        return call

    monkeypatch.setattr(torch, "save", examined(torch.save))
    for name in ("remove", "rmdir"):
        monkeypatch.setattr(os, name, examined(getattr(os, name)))
    launches.run({at: kind}, kill=at + draw.randint(0, 12), on_step=examine, **options)
    loss = launches.run(on_step=examine, **options)
    assert loss < 1.3 and seen["points"] > 60
