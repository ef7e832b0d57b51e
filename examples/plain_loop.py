"""A plain PyTorch loop in Transformer Engine FP8, with a rules file. Runs on a CPU or an FP8 GPU."""

from pathlib import Path

import fp8guard.demo

fp8guard.demo.prepare()  # without a compiled Transformer Engine, loads the reference kernels

import torch
import transformer_engine.pytorch as te

from fp8guard.demo.model import ByteTransformer
from fp8guard.demo.text import training_batch, validation_batches

torch.manual_seed(0)
model = ByteTransformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
rules = Path(__file__).with_name("rules.yaml")


def loss_of(batch):
    with te.autocast():
        return model(batch)


with fp8guard.attach(
    model, optimizer, rules=rules, run_dir="runs/plain", clip_grad_norm=1.0, snapshot_every=10
) as guard:
    for step in range(50):
        if step == 40:  # give the guard something to do
            model.head.weight.data.mul_(-20)
        batch = training_batch(seed=0, step=step)
        loss = loss_of(batch)
        loss.backward()
        guard.step(loss, replay=lambda batch=batch: loss_of(batch))
        if step % 10 == 9:
            with torch.no_grad():
                guard.log(val_loss=model(validation_batches()[0]))
            print(f"step {step}: loss {loss.item():.3f}")

print(f"Now try: fp8guard explain {guard.run_dir}")
