"""Whatever cuts a restore or a save short, the run ends up with a whole state or a refusal."""

import collections
import contextlib
import functools
import gc
import math
import os
import random
import re
import shutil
import signal
import sys
import threading

import pytest
import torch

import fp8guard
from fp8guard.training.checkpoint import async_save, folder, writer
from tests.support.classifier import Classifier, lines
from tests.support.processes import run_ranks

FOLDER = fp8guard.Guard.step.__code__.co_filename.removesuffix("guard.py")
# Each line needs a fresh run, and all of them take four minutes. Try them all after changing a restore.
STRIDE = 1 if os.environ.get("FP8GUARD_EVERY_LINE") else 3


@contextlib.contextmanager
def traced(on_line):
    """Call `on_line(place)` before each line that the step loop's own code runs on this thread."""

    def in_frame(frame, event, _):
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return in_frame

    # An exception in a finalizer that the collector runs frees the trace function while Python calls it.
    gc.disable()
    before = sys.gettrace()
    sys.settrace(lambda frame, *_: in_frame if frame.f_code.co_filename.startswith(FOLDER) else None)
    try:
        yield
    finally:
        sys.settrace(before)
        gc.enable()


def fingerprint(job):
    moments = [tensor for state in job.optimizer.state.values() for tensor in state.values()]
    return tuple(tensor.detach().numpy().tobytes() for tensor in (*job.model.parameters(), *moments))


class Run:
    """Remembers every whole state that it has been in."""

    def __init__(self, run_dir, **options):
        self.job, self.run_dir = Classifier(), run_dir
        self.whole = {fingerprint(self.job)}
        self.job.optimizer.register_step_post_hook(lambda *_: self.whole.add(fingerprint(self.job)) and None)
        options = {"rules": "megatron", "expect_fp8": False, "snapshot_every": 4, **options}  # quick to load
        self.guard = fp8guard.attach(self.job.model, self.job.optimizer, run_dir=run_dir, **options)

    def train(self, steps, replay=False):
        self.job.train(self.guard, steps, replay)

    def check(self):
        """Returns whether the guard refused to go on."""
        try:
            self.guard.closed or self.guard.state_dict()
        except fp8guard.GuardError as error:
            assert "cut short" in str(error)
            with pytest.raises(fp8guard.GuardError, match="cut short"):
                self.guard.step(1.0)
            refused = True
        else:
            assert fingerprint(self.job) in self.whole
            self.job.optimizer.zero_grad()
            self.train(0 if self.guard.closed else 2)
            refused = False
        self.guard.close()
        saved = self.run_dir / "checkpoints"
        for _, name in [] if saved.is_symlink() else folder.published(saved):
            other = Run(self.run_dir)
            assert other.guard.resume() >= 0 and fingerprint(other.job) in self.whole
            other.guard.close()
            shutil.rmtree(saved / name)
        return refused


def rollback(run_dir):
    run = Run(run_dir)
    run.train(7)
    return run, run.guard.rollback


@functools.cache
def earlier_job(parent):
    first = Run(parent / "earlier", checkpoint_every=100)
    first.train(3)
    first.guard.close()
    return first


def resume(run_dir):
    first = earlier_job(run_dir.parent)
    run = Run(run_dir)
    (run_dir / "checkpoints").symlink_to(first.run_dir / "checkpoints")
    run.whole |= first.whole
    return run, run.guard.resume


def save(run_dir):
    run = Run(run_dir, checkpoint_every=100)
    run.train(3)
    return run, run.guard.close


def snapshot_then_rollback(run_dir):
    run = Run(run_dir)
    run.guard.snapshot()
    run.train(3)

    def act():
        try:
            run.guard.snapshot()
        finally:
            sys.settrace(None)
            run.guard.rollback()

    return run, act


def rerun_on_a_snapshot(run_dir):
    (rules := run_dir.with_name("rules.yaml")).write_text("rules: [{name: r, when: nonfinite, action: skip}]")
    run = Run(run_dir, rules=rules)
    run.train(5)
    run.whole = {fingerprint(run.job)}
    return run, lambda: run.guard.step(math.inf, replay=lambda: math.inf * run.job.loss())


@pytest.mark.parametrize("prepare", [rollback, resume, save, snapshot_then_rollback, rerun_on_a_snapshot])
def test_an_exception_at_any_line_ends_in_a_whole_state_or_a_refusal(tmp_path, prepare, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    counts = collections.Counter()
    run, act = prepare(tmp_path / "first")
    with traced(lambda place: counts.update([place])):
        act()
    assert not run.check()
    # The rest of a step and of a close touches no state.
    wanted = {rerun_on_a_snapshot: "/rerun/|/training_state", save: "/checkpoint/|/state/"}.get(prepare, "")
    counts = {place: count for place, count in counts.items() if re.search(wanted, place[0])}
    rng, refusals = random.Random(0), 0
    for place, count in list(counts.items())[::STRIDE]:
        left = [rng.randint(1, count)]

        def interrupt(here, place=place, left=left):
            left[0] -= here == place
            if here == place and not left[0]:
                raise KeyboardInterrupt

        run, act = prepare(tmp_path / "run")
        with contextlib.suppress(KeyboardInterrupt), traced(interrupt):
            act()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        refusals += run.check()
        shutil.rmtree(tmp_path / "run")
    assert len(counts) > 50 and (refusals > 0) == (prepare in (rollback, resume))


class CtrlC(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and not vars(self).get("pressed"):
            self.pressed = True
            signal.raise_signal(signal.SIGINT)
        return function(*args, **(kwargs or {}))


def test_ctrl_c_lets_a_rollback_finish_first(run_dir):
    run, act = rollback(run_dir)
    with pytest.raises(KeyboardInterrupt), CtrlC():
        act()
    assert run.job.updates == 4 and not run.check()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_rollback_mends_one_that_failed(run_dir, monkeypatch):
    run, act = rollback(run_dir)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fp8guard.training.state.optimizer_state.revive", lambda *_, **__: 1 / 0)
        act()
    with pytest.raises(fp8guard.GuardError, match="A rollback was cut short"):
        run.train(1)
    act()
    assert not run.check()


@pytest.fixture
def disk(monkeypatch):
    """Clear it to stall every write and rename of a checkpoint."""
    answers = threading.Event()
    answers.set()
    for owner, name in ((writer._Writer, "write_data"), (folder, "publish")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: answers.wait(120) and real(*args))
    yield answers
    answers.set()


def impatient(monkeypatch):
    monkeypatch.setattr(async_save, "STEP_PATIENCE", 0.05)
    monkeypatch.setattr(async_save, "LAST_PATIENCE", 0.05)


@pytest.mark.parametrize("stalls_at", [15, 24], ids=["writing", "publishing"])
def test_a_stalled_disk_costs_one_warning_and_saving_catches_up(run_dir, disk, monkeypatch, stalls_at):
    run = Run(run_dir, checkpoint_every=10)
    run.train(stalls_at)
    finish_writing()
    disk.clear()
    with monkeypatch.context() as patch:
        impatient(patch)
        run.train(50)
        run.guard.rollback()
        run.train(20)
    (warning,) = lines(run_dir, kind="warning")
    assert "Training goes on" in warning["message"]
    disk.set()
    finish_writing()
    run.train(20)
    finish_writing()
    steps = [line["checkpoint_step"] for line in lines(run_dir, kind="checkpoint")]
    assert steps == sorted(steps) and steps[-1] > stalls_at + 70 and not run.check()


def finish_writing():
    for thread in threading.enumerate():
        if thread.name == "fp8guard-checkpoints":
            thread.join(60)


def test_closing_gives_up_on_a_disk_that_never_answers_and_says_so(run_dir, disk, monkeypatch):
    impatient(monkeypatch)
    run = Run(run_dir, checkpoint_every=10)
    disk.clear()
    run.train(12)
    run.guard.close()
    assert "gave up waiting" in lines(run_dir, kind="warning")[-1]["message"]
    disk.set()
    finish_writing()
    assert folder.published(run_dir / "checkpoints") == []


def test_one_ranks_stalled_disk_holds_up_no_rank(tmp_path, disk, monkeypatch):
    def train(rank):
        impatient(monkeypatch)
        if rank == 1:
            disk.clear()
        run = Run(tmp_path, checkpoint_every=10)
        run.train(60)
        run.guard.close()
        return run.guard.steps

    assert run_ranks(2, train) == [60, 60]
    assert "has stalled" in lines(tmp_path, kind="warning")[0]["message"]


def test_ranks_that_do_not_share_a_run_directory_are_told_and_leave_no_draft(tmp_path):
    def train(rank):
        run = Run(tmp_path / f"node{rank}", checkpoint_every=5)
        run.train(22)
        run.guard.close()

    run_ranks(2, train)
    assert list(tmp_path.glob("node*/checkpoints/*")) == []
    assert "shared file system" in lines(tmp_path / "node0", kind="warning")[0]["message"]
