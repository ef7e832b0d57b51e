"""A Hugging Face script that attaches no guard. Run it alone, and then with `fp8guard run` before it."""

import fp8guard.demo

fp8guard.demo.prepare()  # without a compiled Transformer Engine, loads the reference kernels

import transformer_engine.pytorch as te
import transformers

from fp8guard.demo.model import ByteTransformer
from fp8guard.demo.text import training_batch


class LanguageModel(ByteTransformer):
    def forward(self, input_ids):
        if trainer.state.global_step == 40 and not self.damaged:  # give the guard something to do
            self.damaged = True
            self.head.weight.data.mul_(-20)
        with te.autocast():
            return {"loss": super().forward(input_ids)}

    damaged = False


transformers.set_seed(0)
trainer = transformers.Trainer(
    LanguageModel(),
    transformers.TrainingArguments(
        "runs/unedited",
        num_train_epochs=1,
        learning_rate=3e-3,
        logging_steps=10,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=[{"input_ids": row} for step in range(60) for row in training_batch(seed=0, step=step)[:8]],
)
trainer.train()
