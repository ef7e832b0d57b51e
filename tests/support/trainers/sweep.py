"""Train a model in each trainer and drop it, keeping what fp8guard has returned, as a sweep does."""

import gc
import weakref

import torch
from accelerate import Accelerator

import fp8guard.trainers
from tests.support.trainers import accelerate, huggingface, lightning
from tests.support.trainers.task import Job, batch

KEPT = []


def hugging_face(folder, attach):
    trainer = huggingface.build(Job(folder, 2, faults={1: "nan"}))
    KEPT.append(attach and fp8guard.trainers.huggingface.attach(trainer))
    trainer.train()
    return trainer, trainer.model, trainer.optimizer.optimizer


def in_lightning(folder, attach):
    job, module = Job(folder, 2), lightning.Module({1: "nan"})
    callbacks = [fp8guard.trainers.lightning.GuardCallback()] if attach else []
    trainer = lightning.build(job, callbacks)
    lightning.fit(trainer, module, job.batches())
    KEPT.append(callbacks)
    return trainer, module, trainer.optimizers[0]


def in_accelerate(folder, attach, *, free=False):
    accelerator, task, model, optimizer, _ = accelerate.build(Job(folder, 2))
    if attach:
        fp8guard.trainers.accelerate.attach(accelerator)
    for step in range(2):
        accelerator.backward(model(**batch(step))["loss"])
        optimizer.step()
    if free:
        accelerator.free_memory()
        KEPT.append(accelerator)
    return task, optimizer.optimizer


def with_a_probe(folder, attach):
    """The probe has an accelerator of its own, and the main model meets a NaN afterwards."""
    accelerator, task, model, optimizer, _ = accelerate.build(Job(folder, 2, faults={1: "nan"}))
    if attach:
        fp8guard.trainers.accelerate.attach(accelerator)
    for step in range(2):
        accelerator.backward(model(**batch(step))["loss"])
        optimizer.step()
        other, probe = Accelerator(cpu=True, project_dir=folder / "probe"), torch.nn.Linear(1, 1)
        probe, update = other.prepare(probe, torch.optim.SGD(probe.parameters()))
        other.backward(probe(torch.ones(1)).sum())
        update.step()
    assert all(parameter.isfinite().all() for parameter in task.parameters())
    return task, probe


def train(job):
    """Returns what is still alive."""
    alive = []
    loops = {
        "huggingface": hugging_face,
        "lightning": in_lightning,
        "accelerate": in_accelerate,
        "probe": with_a_probe,
        "accelerate-freed": lambda *args: in_accelerate(*args, free=True),
    }
    for name, loop in loops.items():
        references = list(map(weakref.ref, loop(job.folder / name, job.guard is not None)))
        gc.collect()
        gc.collect()  # a dropped guard closes in the first
        alive += [(name, type(each()).__name__) for each in references if each() is not None]
    return alive
