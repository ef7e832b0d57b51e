"""One small job under each of three trainers, written the usual way: it resumes from its latest checkpoint.

It has no guard code unless `attach` is given. `restarts.py` runs it under `fp8guard run`.
"""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

LR = 3e-3


def damage(weight: torch.Tensor, kind: str) -> None:
    """`finite` is of ordinary size, so that only the loss shows it."""
    weight.data.mul_(float("nan") if kind == "nan" else -4.0)


def mishaps(weight: torch.Tensor, step: int, *, saved: bool) -> None:
    """Do what `restarts.py` has planned. Call when `step` steps are done, before their save and after it."""
    if plan := os.environ.get("RESTART_MISHAPS"):
        kind, damaged_at, killed_at = plan.split()
        if not saved and step == int(damaged_at):
            damage(weight, kind)
        if saved and step == int(killed_at):
            os.kill(os.getpid(), signal.SIGKILL)


class Net(nn.Module):
    def __init__(self, fp8: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.head = nn.Linear(64, 8)
        if fp8:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            convert_to_float8_training(self.body, config=Float8LinearConfig(emulate=True))

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.head(self.body(x)), labels)}


def batch(index: int, size: int = 256) -> dict[str, torch.Tensor]:
    teacher = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(index + 1)
    x = torch.randn(size, 16, generator=generator)
    return {"x": x, "labels": (x @ teacher + 2 * torch.randn(size, 8, generator=generator)).argmax(-1)}


@dataclasses.dataclass
class Job:
    folder: Path
    steps: int = 240
    save_every: int = 30
    keep: int = 1
    fp8: bool = False
    attach: dict | None = None
    on_step: Callable[..., None] = mishaps
    resume: str | None = None  # a path, in place of the latest

    def __post_init__(self) -> None:
        self.net = Net(self.fp8)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), LR)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda t: min(1, 4 - 4 * t / self.steps)
        )

    def passed(self, step: int, *, saved: bool) -> None:
        self.on_step(self.net.head.weight, step, saved=saved)

    def loss(self) -> float:
        with torch.no_grad():
            return self.net(**batch(-1 + 10**6, 8192))["loss"].item()


def huggingface(job: Job) -> None:
    import transformers

    class Events(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            job.passed(state.global_step, saved=True)

        def on_optimizer_step(self, args, state, control, **_):
            job.passed(state.global_step + 1, saved=False)

    arguments = transformers.TrainingArguments(
        str(job.folder),
        max_steps=job.steps,
        per_device_train_batch_size=1,
        save_steps=job.save_every,
        save_total_limit=job.keep,
        remove_unused_columns=False,
        use_cpu=True,
        disable_tqdm=True,
        logging_strategy="no",
        report_to="none",
    )
    trainer = transformers.Trainer(
        job.net,
        arguments,
        data_collator=lambda rows: batch(rows[0]),
        train_dataset=list(range(job.steps * arguments.world_size)),
        callbacks=[Events()],
        optimizers=(job.optimizer, job.scheduler),
    )
    if job.attach is not None:
        from fp8guard.trainers.huggingface import attach

        attach(trainer, **job.attach)
    trainer.train(resume_from_checkpoint=job.resume or any(job.folder.glob("checkpoint-*")))


def lightning(job: Job) -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = job.net

        def training_step(self, index, _):
            return self.net(**batch(self.global_step))["loss"]

        def configure_optimizers(self):
            return [job.optimizer], [{"scheduler": job.scheduler, "interval": "step"}]

        def on_train_batch_start(self, *_):
            job.passed(self.global_step, saved=True)

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            job.passed(self.global_step + 1, saved=False)

    # With `keep` at 0 there is only last.ckpt, which every save overwrites.
    callbacks = [
        pl.callbacks.ModelCheckpoint(
            job.folder / "checkpoints",
            every_n_train_steps=job.save_every,
            save_top_k=job.keep,
            save_last=True,
        )
    ]
    if job.attach is not None:
        from fp8guard.trainers.lightning import GuardCallback

        callbacks.append(GuardCallback(**job.attach))
    trainer = pl.Trainer(
        default_root_dir=job.folder,
        logger=pl.loggers.CSVLogger(job.folder),
        max_steps=job.steps,
        callbacks=callbacks,
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        gradient_clip_val=1.0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(10**5)), ckpt_path=job.resume or "last")


class _Counter:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def accelerate(job: Job) -> None:
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    saves = ProjectConfiguration(str(job.folder), automatic_checkpoint_naming=True, total_limit=job.keep)
    accelerator, done = (
        Accelerator(cpu=True, project_config=saves, step_scheduler_with_optimizer=False),
        _Counter(),
    )
    model, optimizer, scheduler = accelerator.prepare(job.net, job.optimizer, job.scheduler)
    accelerator.register_for_checkpointing(done)
    if job.attach is not None:
        from fp8guard.trainers.accelerate import attach

        attach(accelerator, **job.attach)
    if numbers := [int(path.name.split("_")[1]) for path in job.folder.glob("checkpoints/*")]:
        accelerator.load_state(job.resume)
        saves.iteration = max(numbers) + 1
    while done.step < job.steps:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch(done.step))["loss"])
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        done.step += 1
        job.passed(done.step, saved=False)
        if done.step % job.save_every == 0:
            accelerator.save_state()
        job.passed(done.step, saved=True)
    accelerator.end_training()


if __name__ == "__main__":
    trainer, folder = sys.argv[1:]
    globals()[trainer](job := Job(Path(folder), fp8=True))
    print("FINAL", job.loss())
