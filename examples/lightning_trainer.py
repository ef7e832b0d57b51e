"""Lightning's Trainer in Transformer Engine FP8. Runs on a CPU or an FP8 GPU."""

import fp8guard.demo

fp8guard.demo.prepare()  # without a compiled Transformer Engine, loads the reference kernels

import lightning
import torch
import transformer_engine.pytorch as te
from torch.utils.data import DataLoader

from fp8guard.demo.model import ByteTransformer
from fp8guard.demo.text import training_batch, validation_batches


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ByteTransformer()

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 40:  # give the guard something to do
            self.net.head.weight.data.mul_(-20)

    def training_step(self, batch, batch_idx):
        with te.autocast():
            return self.net(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
callback = fp8guard.trainers.lightning.GuardCallback(snapshot_every=10)
trainer = lightning.Trainer(
    callbacks=[callback],
    devices=1,
    max_epochs=1,
    gradient_clip_val=1.0,
    val_check_interval=25,
    log_every_n_steps=10,
    default_root_dir="runs/lightning",
    enable_progress_bar=False,
)
trainer.fit(
    LanguageModel(),
    DataLoader([training_batch(seed=0, step=step) for step in range(50)], batch_size=None),
    DataLoader(validation_batches()[:2], batch_size=None),
)
print(f"val_loss {trainer.callback_metrics['val_loss']:.3f}", callback.guard.figures())
print(f"Now try: fp8guard explain {callback.guard.run_dir}")
