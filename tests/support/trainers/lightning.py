import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision

import fp8guard.trainers
from tests.support.trainers.task import LR, Task, batch, decay, outcome


class ListLogger(Logger):
    name, version = "", ""

    def __init__(self):
        self.logged = []

    def log_metrics(self, metrics, step=None):
        self.logged.append(metrics)

    def log_hyperparams(self, params):
        pass


class LossScaling(MixedPrecision):
    """Lightning's FP16 steps, around a model that chooses its own precision."""

    def __init__(self):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))

    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


class Module(lightning.LightningModule):
    def __init__(self, faults=None, fused=None):
        super().__init__()
        self.task, self.fused = Task(faults), fused

    def training_step(self, batch, index):
        loss = self.task(**batch)["loss"]
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.task(**batch)["loss"], batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=LR, fused=self.fused)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rng"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["rng"])


def build(job, callbacks=(), **arguments):
    callbacks = list(callbacks)
    if job.guard is not None:
        callbacks.append(fp8guard.trainers.lightning.GuardCallback(**job.guard))
    if job.save_at:
        callbacks.append(
            ModelCheckpoint(job.folder, "{step}", every_n_train_steps=job.save_at, save_top_k=-1)
        )
    arguments = {
        "accelerator": "cpu",
        "default_root_dir": job.folder,
        "max_steps": job.steps,
        "accumulate_grad_batches": job.accumulate,
        "gradient_clip_val": job.clip,
        "plugins": [LossScaling()] if job.loss_scaling else None,
        "val_check_interval": job.evaluate_every,
        "limit_val_batches": 1 if job.evaluate_every else 0,
        "logger": ListLogger(),
        "log_every_n_steps": 1,
        "enable_checkpointing": bool(job.save_at),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **arguments,
    }
    return lightning.Trainer(callbacks=callbacks, **arguments)


def fit(trainer, module, batches, **options):
    trainer.fit(module, (each for each in batches), (each for each in [batch(999)] * 99), **options)


def train(job, **arguments):
    trainer, module = build(job, **arguments), Module(job.faults, job.fused)
    batches = job.batches(trainer.global_rank, trainer.world_size)
    if job.resume:
        fit(trainer, module, batches[job.save_at :], ckpt_path=job.folder / f"step={job.save_at}.ckpt")
    else:
        fit(trainer, module, batches)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return outcome(module.task, trainer.optimizers, trainer.logger.logged, scaler)
