"""An Accelerate loop with accumulation, in Transformer Engine FP8. Runs on a CPU or an FP8 GPU."""

import fp8guard.demo

fp8guard.demo.prepare()  # without a compiled Transformer Engine, loads the reference kernels

import torch
import transformer_engine.pytorch as te
from accelerate import Accelerator

from fp8guard.demo.model import ByteTransformer
from fp8guard.demo.text import training_batch

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2, project_dir="runs/accelerate")
net = ByteTransformer()
model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), lr=3e-3))

with fp8guard.trainers.accelerate.attach(accelerator, snapshot_every=10) as guard:
    for index in range(90):
        if index == 60:  # give the guard something to do
            net.head.weight.data.mul_(-20)
        with accelerator.accumulate(model):
            with te.autocast():
                loss = model(training_batch(seed=accelerator.process_index, step=index))
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("runs/accelerate/last")  # holds the guard's state too

accelerator.print(f"loss {loss.item():.3f}", guard.figures())
accelerator.end_training()
