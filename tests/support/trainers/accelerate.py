import contextlib

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker

import fp8guard.trainers
from tests.support.trainers.task import LR, Task, decay, outcome


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.logged = []

    def log(self, values, step=None):
        self.logged.append(values)


def fresh_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def scale_loss(accelerator):
    """What `mixed_precision="fp16"` sets up on a GPU, and leaves out on a CPU."""
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"


def build(job):
    fresh_state()
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=job.accumulate, project_dir=job.folder, log_with=Tracker()
    )
    accelerator.init_trackers("test")
    task = Task(job.faults)
    model = accelerator.prepare(task)
    if job.loss_scaling:
        scale_loss(accelerator)
    optimizer = torch.optim.AdamW(task.parameters(), lr=LR, fused=job.fused)
    optimizer, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, decay))
    return accelerator, task, model, optimizer, scheduler


def train(job):
    accelerator, task, model, optimizer, scheduler = build(job)
    window = []

    def replay():
        losses = []
        for each in window:
            losses.append(model(**each)["loss"])
            accelerator.backward(losses[-1])
        return sum(losses) / len(losses)

    guard = None
    if job.guard is not None:
        guard = fp8guard.trainers.accelerate.attach(accelerator, **{"replay": replay, **job.guard})
    if job.resume:
        accelerator.load_state(job.folder / "saved")
    batches = job.batches(accelerator.process_index, accelerator.num_processes)
    with guard or contextlib.nullcontext():
        for step in range(job.save_at if job.resume else 0, job.steps):
            window[:] = batches[step * job.accumulate : (step + 1) * job.accumulate]
            for each in window:
                with accelerator.accumulate(model):
                    loss = model(**each)["loss"]
                    accelerator.backward(loss)
                    if accelerator.sync_gradients and job.clip:
                        accelerator.clip_grad_norm_(model.parameters(), job.clip)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            accelerator.log({"loss": loss.item()}, step=step)
            if step + 1 == job.save_at:
                accelerator.save_state(job.folder / "saved")
    return outcome(task, [optimizer], accelerator.log_with[0].logged, accelerator.scaler)
