from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import fp8guard
from fp8guard.trainers.huggingface import attach
from tests.support.runs import build_run
from tests.support.toys import interventions, journal
from tests.support.trainers.accelerate import fresh_state
from tests.support.trainers.huggingface import InOrder, build
from tests.support.trainers.task import batch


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
    left = [name for name in set(vars(built)) - before if hasattr(Trainer, name)]
    assert left == ["push_to_hub"]  # a later push must not publish the run directory either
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
    arguments["report_to"] = "none"
    built = Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)),
        TrainingArguments(str(job.folder), use_cpu=True, max_steps=1, save_strategy="no", **arguments),
        train_dataset=rows,
    )
    attach(built)
    built.train()
    logged = built.state.log_history[0]

    assert runs.series("loss") == pytest.approx([logged["loss"]], abs=1e-4) and runs.series("tokens") == [11]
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


def pushed(built, monkeypatch):
    """The files that `push_to_hub` would upload, by the Hub client's own filter."""
    uploads = []

    def upload_folder(*_, folder_path, ignore_patterns, **__):
        files = [
            path.relative_to(folder_path).as_posix()
            for path in Path(folder_path).rglob("*")
            if path.is_file()
        ]
        uploads.extend(filter_repo_objects(files, ignore_patterns=ignore_patterns))

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr("transformers.trainer.upload_folder", upload_folder, raising=False)
    built.hub_model_id, built.push_in_progress = "someone/model", None
    monkeypatch.setattr(built, "create_model_card", lambda **_: None)
    built.push_to_hub()
    return set(uploads)


@pytest.mark.parametrize("place", [None, "_guard"])
def test_no_run_directory_is_pushed_to_the_hub(runs, monkeypatch, place):
    built = build(runs.job(2))
    attachment = attach(built, run_dir=place and runs.folder / place, checkpoint_every=1)
    built.train()
    attachment.close()

    assert any((attachment.guard.run_dir / "checkpoints").iterdir())
    assert pushed(built, monkeypatch) == {"model.safetensors", "training_args.bin"}


@pytest.mark.parametrize("place", ["guard", "."])
def test_a_run_directory_that_would_be_pushed_refuses_the_push(runs, monkeypatch, place):
    built = build(runs.job(2))
    attachment = attach(built, run_dir=runs.folder / place)
    built.train()
    attachment.close()

    with pytest.raises(fp8guard.GuardError, match="would publish the run directory"):
        pushed(built, monkeypatch)


def test_an_earlier_runs_directory_refuses_the_push_too(runs, monkeypatch):
    attach(built := build(runs.job(1)))
    build_run(runs.folder / "fp8guard", steps=1)
    built.train()

    with pytest.raises(fp8guard.GuardError, match=r"would publish the run directory .*/fp8guard,"):
        pushed(built, monkeypatch)


@pytest.mark.parametrize(("given", "name"), [({}, "job1"), ({"run_name": "sft-7b"}, "sft-7b")])
def test_the_run_is_named_as_the_trainers_is(runs, given, name):
    attach(built := build(runs.job(1), **given))
    built.train()

    assert runs.name() == name


@pytest.mark.skipif(not hasattr(TrainingArguments, "enable_jit_checkpoint"), reason="needs transformers 5")
@pytest.mark.parametrize("moment", ["on_pre_optimizer_step", "on_optimizer_step"])
def test_the_checkpoint_on_preemption_is_complete_and_resumes(runs, moment):
    job = runs.job(9, "rules:\n  - {name: back, when: step == 6, action: rollback}\n")
    built = build(job, enable_jit_checkpoint=True)
    (jit,) = (each for each in built.callback_handler.callbacks if hasattr(each, "jit_manager"))

    def request(_, args, state, *rest, **kwargs):  # as its handler of SIGTERM does, from a timer
        jit.jit_manager.is_checkpoint_requested |= state.global_step == 6

    built.callback_handler.callbacks.insert(0, type("Signal", (TrainerCallback,), {moment: request})())
    attach(built, **job.guard)
    built.train()
    saved = max(job.folder.glob("checkpoint-*"))  # a rollback after the save calls for another

    assert not list(job.folder.glob("*/checkpoint-is-incomplete.txt"))
    if moment == "on_optimizer_step":  # the rollback comes first, so the weights and the guard's state agree
        assert load_file(saved / "model.safetensors")["head.weight"].equal(built.model.head.weight)
    attachment = attach(resumed := build(job), **job.guard)
    resumed.train(resume_from_checkpoint=str(saved))
    assert attachment.guard.steps == 9 and attachment.guard.figures()["fp8guard/rollbacks"] == 1


def test_val_loss_is_the_mean_of_several_evaluation_sets(runs):
    built = build(runs.job(3, evaluate_every=1))
    built.eval_dataset = {"code": [batch(998)], "long_prose": [batch(999)]}
    attach(built)
    built.train()
    logged = [
        [e[key] for e in built.state.log_history if key in e]
        for key in ("eval_code_loss", "eval_long_prose_loss")
    ]

    assert runs.series("val_loss") == pytest.approx([(a + b) / 2 for a, b in zip(*logged, strict=True)][:2])


def test_a_layer_wise_optimizer_is_refused_at_attach(runs):
    built = build(runs.job(1), optim="galore_adamw_layerwise")
    built.optimizer = None  # Trainer makes it in train()

    with pytest.raises(fp8guard.GuardError, match="layer-wise"):
        attach(built)
