import torch
from transformers import Trainer, TrainingArguments

import fp8guard.trainers
from tests.support.trainers.accelerate import fresh_state, scale_loss
from tests.support.trainers.task import LR, Task, batch, decay, outcome


class InOrder(Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def build(job, model=None, trainer=InOrder, **arguments):
    fresh_state()
    model = model or Task(job.faults)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    arguments = {
        "output_dir": str(job.folder),
        "use_cpu": True,
        "max_steps": job.steps,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": job.accumulate,
        "max_grad_norm": job.clip or 0,
        "logging_steps": 1,
        "save_strategy": "steps" if job.save_at else "no",
        "save_steps": job.save_at or 1,
        "eval_strategy": "steps" if job.evaluate_every else "no",
        "eval_steps": job.evaluate_every,
        "prediction_loss_only": True,
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": "none",
        **arguments,
    }
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    built = trainer(
        model,
        TrainingArguments(**arguments),
        data_collator=lambda rows: rows[0],
        train_dataset=[batch(index) for index in range(job.steps * job.accumulate * ranks)],
        eval_dataset=[batch(999)],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, decay)),
    )
    if job.loss_scaling:
        scale_loss(built.accelerator)
    return built


def train(job):
    trainer = build(job)
    if job.guard is not None:
        fp8guard.trainers.huggingface.attach(trainer, **job.guard)
    trainer.train(resume_from_checkpoint=job.resume and str(job.folder / f"checkpoint-{job.save_at}"))
    return outcome(trainer.model, [trainer.optimizer], trainer.state.log_history, trainer.accelerator.scaler)
