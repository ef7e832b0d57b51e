import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import fp8guard
from fp8guard.trainers.huggingface import attach
from tests.support.toys import interventions, journal
from tests.support.trainers.accelerate import fresh_state
from tests.support.trainers.huggingface import InOrder, build


@pytest.fixture
def trainer():
    return "huggingface"


def test_each_train_call_gets_a_guard_and_close_leaves_the_trainer_as_it_was(runs):
    built = build(runs.job(2))
    before = set(vars(built))
    attachment = attach(built)
    with pytest.raises(fp8guard.GuardError, match="guarded already"):
        attach(built)
    built.train()
    first = attachment.guard
    built.train()

    assert attachment.guard is not first and attachment.guard.steps == 2
    assert [e["kind"] for e in journal(runs.run_dir) if e["kind"] in ("start", "close")] == [
        "start",
        "close",
    ] * 2
    attachment.close()
    assert attachment not in built.callback_handler.callbacks
    assert not [name for name in set(vars(built)) - before if hasattr(Trainer, name)]
    assert "clip_grad_norm_" not in vars(built.accelerator)


def test_a_language_models_loss_and_tokens_under_accumulation_and_no_fp8_is_an_alert(runs):
    fresh_state()
    job = runs.job(1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    rows = [
        {
            "input_ids": (ids := torch.arange(8)),
            "attention_mask": ids < n,
            "labels": ids.masked_fill(ids >= n, -100),
        }
        for n in (3, 8)
    ]
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "logging_steps": 1}
    built = Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)),
        TrainingArguments(str(job.folder), use_cpu=True, max_steps=1, save_strategy="no", **arguments),
        train_dataset=rows,
    )
    attach(built)
    built.train()
    logged = built.state.log_history[0]

    assert runs.series("loss") == pytest.approx([logged["loss"]]) and runs.series("tokens") == [11]
    assert runs.series("grad_norm") == pytest.approx([logged["grad_norm"]])
    assert interventions(runs.run_dir) == [(0, "no-fp8-layers", "alert")]


def test_a_trainer_that_makes_its_own_batches_is_not_replayed(runs):
    class Generating(InOrder):
        calls = 0

        def _prepare_inputs(self, inputs):
            self.calls += 1
            return super()._prepare_inputs(inputs)

    built = build(runs.job(2, faults={1: "nan"}), trainer=Generating)
    attach(built)
    built.train()

    assert built.calls == 2 and interventions(runs.run_dir) == [(1, "nonfinite", "skip")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mod": "observe"}, "Did you mean 'mode'"),
        ({"rules": "absent.yaml"}, "absent.yaml"),
        ({"clip_grad_norm": 0.5}, "max_grad_norm=1.0"),
        ({"scaler": object()}, "from the trainer"),
        ({"replay": print}, "True or False"),
    ],
)
def test_a_wrong_option_fails_at_attach(runs, options, message):
    with pytest.raises((fp8guard.GuardError, ValueError), match=message):
        attach(build(runs.job(1)), **options)
