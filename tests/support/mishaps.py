"""Runs in which one known thing went wrong, most of them under a real guard. Each function writes one."""

import contextlib
import math
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import fp8guard
from fp8guard.cli import control
from fp8guard.record import RunReader
from tests.support.classifier import Classifier
from tests.support.daemons import eventually, script
from tests.support.runs import build_run
from tests.support.toys import Toy, interventions

_TRAINER = """
import sys, time
from tests.support.runs import SyntheticRun
run = SyntheticRun(sys.argv[1])
run.advance(20)
print("ready", flush=True)
time.sleep(600)
"""


@contextlib.contextmanager
def _guarded(job, run_dir, **options):
    options = {"expect_fp8": isinstance(job, Toy), "snapshot_every": 10, "clip_grad_norm": 1.0, **options}
    with fp8guard.attach(job.model, job.optimizer, run_dir=run_dir, **options) as guard:
        yield job, guard


def _nan_batch(job, guard):
    (loss := job.loss() * math.nan).backward()
    guard.step(loss, replay=lambda: job.loss() * math.nan)
    job.step += 1


def raised_loss(run_dir):
    with _guarded(Classifier(), run_dir) as (job, guard):
        job.train(guard, 100)
        loss = job.loss
        job.loss = lambda: loss() + 1.6
        job.train(guard, 70)


def flipped_weight(run_dir):
    with _guarded(Toy(), run_dir, snapshot_every=4) as (toy, guard):
        toy.guarded(guard, 20)
        toy.model.first.weight.data[0, 0] = 2e37
        toy.guarded(guard, 12)


def three_faults(run_dir):
    rules = run_dir.with_suffix(".yaml")
    rules.write_text("extends: default\n")
    with _guarded(Classifier(), run_dir, rules=rules) as (job, guard):
        job.train(guard, 100)
        rules.write_text("extends: default\nrules: [{name: mine, when: los > 3, action: alert}]\n")
        eventually(lambda: time.sleep(0.3) or (job.train(guard, 1) and interventions(run_dir)))
        job.train(guard, 3)
        _nan_batch(job, guard)
        job.train(guard, 4, replay=True)
        job.ruin()
        job.train(guard, 20, replay=True)


def second_run(run_dir):
    with _guarded(Classifier(), run_dir) as (job, guard):
        job.train(guard, 12)
        _nan_batch(job, guard)
        job.train(guard, 30)
    with _guarded(Classifier(), run_dir) as (job, guard):
        job.train(guard, 25)


def commanded(run_dir):
    with _guarded(Toy(), run_dir, snapshot_every=2) as (toy, guard):
        toy.guarded(guard, 12)
        for command, layers in (("rollback", []), ("bf16", ["normed"])):
            _command(run_dir, lambda: toy.guarded(guard, 1), command, layers)
        toy.guarded(guard, 3)
        fp8guard.audit(toy.model, toy.loss, 0.5)


def rate_cut(run_dir, *, restored=False):
    rules = run_dir.with_suffix(".yaml")
    rules.write_text("rules: [{name: cut, when: step == 5, action: lr, lr: {factor: 0.25, steps: never}}]")
    with _guarded(Classifier(), run_dir, rules=rules) as (job, guard):
        job.train(guard, 20)
        if restored:
            _command(run_dir, lambda: job.train(guard, 1), "restore-lr")
            job.train(guard, 5)


def rate_restored(run_dir):
    rate_cut(run_dir, restored=True)


def _command(run_dir, step, name, layers=()):
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(control.send, RunReader(run_dir), name, layers, 60)
        while not wait([sent], timeout=0.3).done:
            step()
    assert sent.result().outcome == "applied"


def preempted(run_dir):
    """The trainer has a handler of its own, which ends its loop."""
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with _guarded(Classifier(), run_dir, checkpoint_every=1000) as (job, guard):
            job.train(guard, 30)
            signal.raise_signal(signal.SIGTERM)
            job.train(guard, 1)
    finally:
        signal.signal(signal.SIGTERM, before)


def observed(run_dir):
    build_run(run_dir, mode="observe", steps=120, layers=3)


def crashed(run_dir):
    with contextlib.suppress(MemoryError), _guarded(Classifier(), run_dir) as (job, guard):
        job.train(guard, 5)
        raise MemoryError("tried to allocate 2 GiB")


def killed(run_dir):
    with script(_TRAINER, run_dir) as trainer:
        assert trainer.stdout.readline() == "ready\n"


@contextlib.contextmanager
def fp8_off(run_dir):
    """A live run, long after its alert."""
    with _guarded(Toy(), run_dir) as (toy, guard):
        for step in range(60):
            (loss := toy.model(toy.batch(step)[0]).square().mean()).backward()
            guard.step(loss)
        eventually(lambda: RunReader(run_dir).state().get("step") == 59)
        yield
