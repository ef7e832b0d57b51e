"""The jobs of finetune.py. Each trains under a guard, and measures its model on data that it never saw."""

import functools
import json
import os

import torch
from pretrained import (
    LLAMA,
    code,
    held_out_loss,
    load_fp8_model,
    load_model,
    load_tokenizer,
    next_token_loss,
    prose,
    rows,
    ruin,
)

import fp8guard

# isort: split
# These import Transformer Engine if it is installed, so they must follow the reference kernels.
import datasets
import transformers
import trl


class Job:
    steps: int
    ruin_step: int | None  # None if it has no ruined run
    # How much worse than the healthy run a ruined one may end, for each figure. Lower figures are better.
    margins: dict[str, float]
    # The figure that a healthy run must lower.
    learns: str

    def __init__(self, seed, folder, **how):
        transformers.set_seed(seed)
        self.seed, self.folder = seed, folder
        self.tokenizer, self.model = load_tokenizer(folder), load_fp8_model(folder, **how)

    def updates(self):
        """The optimizer's own count, which a skip holds and a rollback turns back."""
        return max((int(state.get("step", 0)) for state in self.optimizer.state.values()), default=0)


class CodeToProse(Job):
    """A plain loop, whose data changes from Python's source to its language reference."""

    steps, change_step, ruin_step = 130, 55, 80
    margins, learns = {"prose loss": 0.15}, "prose loss"

    def __init__(self, seed, folder, replay):
        super().__init__(seed, folder)
        self.replay = replay
        before, after = (rows(self.tokenizer, text, 32, seed) for text in (code(), prose()))
        self.held_out = after[:24]
        self.batches = before.split(4)[: self.change_step] + after[24:].split(4)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)

    def train(self, ruined, **options):
        self.model.train()
        with fp8guard.attach(self.model, self.optimizer, clip_grad_norm=1.0, **options) as guard:
            for step in range(self.steps):
                if ruined and step == self.ruin_step:
                    ruin(self.model)
                compute = functools.partial(next_token_loss, self.model, self.batches[step])
                loss = compute()
                loss.backward()
                guard.step(loss, replay=compute if self.replay else None)

    def measure(self):
        return {"prose loss": held_out_loss(self.model, self.held_out)}


class AllLayers(Job):
    """Every layer trains. Pretrained attention has large logits from the start, and must not be clipped."""

    steps, ruin_step = 30, None
    margins, learns = {}, "prose loss"

    def __init__(self, seed, folder, source=None):
        super().__init__(seed, source or folder, all_train=True)
        tokens = rows(self.tokenizer, prose(), 32, seed)
        self.held_out, self.batches = tokens[:8], tokens[8:].split(2)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def train(self, ruined, run_dir, rules, **options):
        self.model.train()
        # A rule that is always pending has every layer's logits sampled on every step. So the rule that
        # starts the clip gets as many looks as in a run of thousands of steps.
        look = {"name": "look", "when": "layer_attention_logit > 0", "for": 1000, "action": "alert"}
        run_dir.mkdir(parents=True)
        extends = os.path.abspath(rules) if rules and os.path.exists(rules) else rules or "default"
        (path := run_dir / "rules.yaml").write_text(json.dumps({"extends": extends, "rules": [look]}))
        options |= {"run_dir": run_dir, "rules": path, "snapshot_every": 0}  # they would take gigabytes
        with fp8guard.attach(self.model, self.optimizer, clip_grad_norm=1.0, **options) as guard:
            for batch in self.batches[: self.steps]:
                (loss := next_token_loss(self.model, batch)).backward()
                guard.step(loss)

    def measure(self):
        return {"prose loss": held_out_loss(self.model, self.held_out)}


class Ruin(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == self.step:
            ruin(model)


class TrlJob(Job):
    replay = True

    @property
    def optimizer(self):
        return self.trainer.optimizer

    def arguments(self):
        return {
            "output_dir": self.folder,
            "max_steps": self.steps,
            "seed": self.seed,
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "pad_to_multiple_of": 2,  # times 8 rows is the multiple of 16 that FP8 needs
            "warmup_steps": 5,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

    def train(self, ruined, **options):
        if ruined:
            self.trainer.add_callback(Ruin(self.ruin_step))
        fp8guard.trainers.huggingface.attach(self.trainer, replay=self.replay, **options)
        self.trainer.train()


class Dpo(TrlJob):
    """Prefer a sentence's true continuation to the same words in another order. One label in ten is wrong."""

    steps, ruin_step = 70, 45
    margins, learns = {"DPO loss": 0.1}, "DPO loss"

    def __init__(self, seed, folder, replay):
        super().__init__(seed, folder)
        self.replay = replay
        tokens = rows(self.tokenizer, prose(), 15, seed)[: 32 + 4 * self.steps]
        pairs = [self.pair(row, mislabelled=n >= 32 and torch.rand(()) < 0.1) for n, row in enumerate(tokens)]
        self.trainer = trl.DPOTrainer(
            self.model,
            ref_model=load_model(folder),
            args=trl.DPOConfig(
                **self.arguments(), per_device_train_batch_size=4, learning_rate=1e-4, max_length=16
            ),
            train_dataset=datasets.Dataset.from_list(pairs[32:]),
            eval_dataset=datasets.Dataset.from_list(pairs[:32]),
            processing_class=self.tokenizer,
        )

    def pair(self, row, mislabelled):
        words = self.tokenizer.decode(row).split()
        prompt, true = words[:3], words[3:]
        answers = [" " + " ".join(true), " " + " ".join(true[n] for n in torch.randperm(len(true)))]
        chosen, rejected = reversed(answers) if mislabelled else answers
        return {"prompt": " ".join(prompt), "chosen": chosen, "rejected": rejected}

    def measure(self):
        return {"DPO loss": self.trainer.evaluate()["eval_loss"]}


def ends_a_sentence(completions, **_):
    return [float("." in text) for text in completions]


class Grpo(TrlJob):
    """Reward a full stop within six tokens.

    The advantages of a group sum to zero, and each rollout serves one update. So the policy's part of the
    loss is near zero however bad the policy is, and only the KL term, weighted by `beta`, can show a ruin.
    """

    steps, ruin_step = 64, 40
    margins, learns = {"prose loss": 0.15, "unrewarded": 0.1}, "unrewarded"
    PROMPT, COMPLETION = 6, 6

    def __init__(self, seed, folder, beta):
        super().__init__(seed, folder)
        tokens = rows(self.tokenizer, prose(), 32, seed)
        self.held_out = tokens[:24]
        prompts = [
            {"prompt": self.tokenizer.decode(row[: self.PROMPT])} for row in tokens[24 : 24 + 2 * self.steps]
        ]
        self.trainer = trl.GRPOTrainer(
            self.model,
            reward_funcs=ends_a_sentence,
            args=trl.GRPOConfig(
                **self.arguments(),
                per_device_train_batch_size=8,
                num_generations=4,
                max_completion_length=self.COMPLETION,
                learning_rate=1e-4,
                beta=beta,
                disable_dropout=True,
            ),
            train_dataset=datasets.Dataset.from_list(prompts),
            processing_class=self.tokenizer,
        )

    def measure(self):
        """A broken policy can still earn the reward, so its command of the language is measured too."""
        prompts = self.held_out[:, : self.PROMPT].repeat(4, 1)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            sampled = self.model.eval().generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=True,
                top_k=0,
                max_new_tokens=self.COMPLETION,
                pad_token_id=self.tokenizer.pad_token_id,
                use_cache=True,
            )
        rewards = ends_a_sentence(self.tokenizer.batch_decode(sampled[:, self.PROMPT :]))
        return {
            "prose loss": held_out_loss(self.model, self.held_out),
            "unrewarded": 1 - sum(rewards) / len(rewards),
        }


JOBS = {
    "prose": functools.partial(CodeToProse, replay=False),
    "prose-replay": functools.partial(CodeToProse, replay=True),
    "dpo": functools.partial(Dpo, replay=True),
    "grpo": functools.partial(Grpo, beta=0.04),
    "all-gpt2": AllLayers,
    "all-llama": functools.partial(AllLayers, source=LLAMA),
}
# These run only when named.
EXTRA_JOBS = {
    "dpo-no-replay": functools.partial(Dpo, replay=False),
    "grpo-no-kl": functools.partial(Grpo, beta=0.0),
}
