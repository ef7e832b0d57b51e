"""Fine-tune a pretrained MiniLM in torchao float8 with Hugging Face's Trainer, to tell prose from code.

Downloads 90 MB. Without an FP8 GPU, torchao emulates the matrix products.
"""

import contextlib

import fp8guard
from fp8guard.hooks import reference

# Transformer Engine is not used here. But where only its Python wheel is installed, as by
# `pip install 'fp8guard[demo]'`, libraries that import it need the reference kernels.
with contextlib.suppress(ImportError):
    reference.install()

import argparse
import inspect
import random
from pydoc_data.topics import topics

import torch
import transformers
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Damage(transformers.TrainerCallback):
    """Give the guard something to do."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 22:
            model.classifier.weight.data.mul_(-20)


transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
texts = ("\n".join(topics.values()), inspect.getsource(argparse))
lines = [[line for line in text.splitlines() if len(line.strip()) > 40] for text in texts]
rows = [
    {**tokenizer(line, padding="max_length", truncation=True, max_length=16), "labels": label}
    for label in (0, 1)
    for line in random.sample(lines[label], 272)
]
random.shuffle(rows)

model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
convert_to_float8_training(
    model,
    config=Float8LinearConfig(emulate=not has_fp8),
    module_filter_fn=lambda module, name: ".encoder." in name,
)
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "runs/huggingface",
        max_steps=30,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        learning_rate=5e-5,
        logging_steps=10,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=rows[64:],
    eval_dataset=rows[:64],
    compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(-1) == p.label_ids).mean()},
    callbacks=[Damage()],
)

attachment = fp8guard.trainers.huggingface.attach(trainer, snapshot_every=6)
trainer.train()
trainer.evaluate()
print(f"Now try: fp8guard explain {attachment.guard.run_dir}")
