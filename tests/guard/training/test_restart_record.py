"""What one job leaves on record must not cost a later, healthy one anything."""

import os
import signal

import pytest
import torch

import fp8guard
from fp8guard.record.checkpoints import CheckpointRecord
from fp8guard.trainers.trainer_guard import attach_guard
from fp8guard.training import launcher
from fp8guard.training.checkpoint.choice import choose
from tests.support.processes import run_ranks

SKIP = "{name: nan, when: nonfinite, action: skip}"


class Loop:
    def __init__(self, folder, rule=SKIP, **options):
        self.model, self.run_dir = torch.nn.Linear(4, 4), folder / "run"
        (rules := folder / f"rules-{os.getpid()}.yaml").write_text(f"rules:\n  - {rule}\n")
        options = {"rules": rules, "run_dir": self.run_dir, "expect_fp8": False, **options}
        self.guard = attach_guard(self.model, torch.optim.SGD(self.model.parameters(), 0.0), options)

    def train(self, *losses):
        for loss in losses:
            self.model.zero_grad()
            self.model(torch.ones(4)).sum().backward()
            self.guard.step(torch.tensor(loss))

    def save(self, path):
        self.guard.checkpoints.follow("trainer")
        with self.guard.checkpoints.saving(path, self.guard.steps):
            torch.save(self.model.state_dict(), path)

    def crash(self):
        self.guard.fail(RuntimeError())


def test_a_stop_at_a_target_loss_keeps_all_progress(tmp_path):
    loop = Loop(tmp_path, "{name: done, when: loss < 1, action: stop}", checkpoint_every=100)
    with pytest.raises(fp8guard.TrainingStopped), loop.guard:
        loop.train(*[2.0] * 6, 0.9)
    with Loop(tmp_path).guard as guard:
        assert guard.resume() == 7


def test_every_node_knows_that_from_step_has_been_obeyed(tmp_path, monkeypatch):
    def launch(rank, steps):
        # The agents stay the same over a restart that torchrun does not count.
        launcher.identity = lambda: {"process": os.getpid(), "agent": f"node {rank}"}
        loop = Loop(tmp_path, checkpoint_every=4)
        with loop.guard:
            began = loop.guard.resume()
            loop.train(*[1.0] * steps)
        return began, launcher.FROM_STEP in os.environ

    run_ranks(2, lambda rank: launch(rank, 8))
    monkeypatch.setenv(launcher.FROM_STEP, "4")
    assert run_ranks(2, lambda rank: launch(rank, 2)) == [(4, False)] * 2
    assert run_ranks(2, lambda rank: launch(rank, 1)) == [(6, False)] * 2


@pytest.mark.parametrize("end", ["observing", "preempted"])
def test_only_a_failure_under_enforcement_counts(tmp_path, end):
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        loop = Loop(tmp_path, checkpoint_every=2, mode="observe" if end == "observing" else "enforce")
        loop.train(1.0)
        loop.save(tmp_path / "1.pt")
        if end == "preempted":
            os.kill(os.getpid(), signal.SIGTERM)
        loop.train(float("nan"))
        loop.crash()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert CheckpointRecord.read(loop.run_dir).trouble is None


def test_a_run_that_was_resumed_never_starts_afresh(tmp_path):
    (old := tmp_path / "100.pt").write_text("from before there was a record")
    loop = Loop(tmp_path)
    loop.guard.checkpoints.follow("trainer")
    loop.guard.checkpoints.resumed(choose({"run_dir": loop.run_dir}, "trainer", old), 100)
    loop.train(1.0)
    loop.model.weight.data.fill_(torch.nan)
    loop.save(latest := tmp_path / "101.pt")
    loop.crash()
    old.unlink()
    assert choose({"run_dir": loop.run_dir}, "trainer", latest).path == str(latest)


def test_the_copy_of_a_good_checkpoint_outlasts_an_observing_job_and_so_do_other_files(tmp_path):
    loop, last = Loop(tmp_path), tmp_path / "last.pt"
    (loop.run_dir / "kept").mkdir()
    (loop.run_dir / "kept/mine").touch()
    for _ in range(2):
        loop.train(*[1.0] * 4)
        loop.save(last)
    loop.crash()
    loop = Loop(tmp_path, mode="observe")
    loop.save(last)
    loop.crash()
    assert sorted(os.listdir(loop.run_dir / "kept")) == ["mine", "step-4-last.pt"]
