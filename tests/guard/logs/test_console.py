"""Console output in the manner of many trainers, all through one reader."""

import math

import pytest

from fp8guard import GuardError
from tests.support.logs import LOSSES, RUN, STEPS, curve, printed, read

PREAMBLE = """\
=== job 4711 on node-3, 2025/01/02 10:00:00 ===
import torch
# prints lines such as: step 500 | loss 3.25
step = 0
total_loss = 0.0
for step in range(100):
    loss = 0
    print(f"step {step} | loss {loss:.4f} | lr 0.001")
  loss_scale ...................... 4096
  moe_aux_loss_coeff .............. 0.01
  iteration ....................... 0
Namespace(lr=0.5, steps=1000, log_step=10, z_loss=0.0001, eval_iters=5)
UserWarning: loss scaling is off; step 2 of 3 in setup
learning_rate: 0.5
"""
EPILOGUE = """\
Saved the checkpoint at step 125 with loss 2.25
wandb: Run summary:
wandb:        step 125
wandb:  train/loss 2.25
"""
# The line, an evaluation's line, and the signals that each line holds.
STYLES = {
    "megatron": (
        " [2025-01-02 10:00:01] iteration {step:8}/  500 | consumed samples:  64 | elapsed time per iteration"
        " (ms): 250.0 | learning rate: 1.000000E-03 | global batch size:  32 | lm loss: {loss:E} |"
        " load_balancing_loss: 1.1E+00 | loss scale: 1.0 | grad norm: 0.500 | params norm: 900.1 |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |",
        " validation loss at iteration {step} | lm loss value: 9.{index}E+00 | lm loss PPL: 8.1E+03 |",
        {"lr": 1e-3, "grad_norm": 0.5, "step_seconds": 0.25},
    ),
    "neox": (
        "[logging.py:9:log_dist] [Rank 0] step={step}, skipped=0, lr=[0.001, 0.001], mom=[[0.9, 0.95]]\n"
        "steps: {step} loss: 7.5 iter time (s): 0.25 samples/sec: 12.0\n"
        " samples/sec: 12.0 | iteration {step}/ 500 | elapsed time per iteration (ms): 250.0 |"
        " learning rate: 1.000E-03 | lm_loss: {loss:E} | loss scale: 64.0 | number of nan iterations: 0 |",
        " validation results at iteration {step} | lm_loss value: 9.{index}E+00 | lm_loss_ppl value: 8E+03 |",
        {"lr": 1e-3},
    ),
    "nemo": (
        "Training epoch 0, iteration {step}/499 | lr: 0.001 | global_batch_size: 4 | global_step: {step} |"
        " reduced_train_loss: {loss} | train_step_timing in s: 0.25 | consumed_samples: 8",
        None,
        {"lr": 1e-3, "step_seconds": 0.25},
    ),
    "torchtitan": (
        "[rank0]:[titan] 10:00:01,120 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8}"
        "  \x1b[38;2;1;2;3mgrad_norm:  0.5000  memory:  2.00GiB(5.00%)  tps: 12,345  mfu: 0.50%\x1b[39m",
        "[rank0]:[titan] 2025-01-02 10:00:01,120 - root - INFO - validate step: {step}  loss:  9.{index}",
        {"grad_norm": 0.5, "memory_bytes": 2**31, "tokens_per_second": 12345, "mfu": 0.005},
    ),
    "nanogpt": (
        "iter {step}: loss {loss}, time 250.00ms, mfu 40.00%",
        "step {step}: train loss 7.5, val loss 9.{index}",
        {"step_seconds": 0.25, "mfu": 0.4},
    ),
    "modded-nanogpt": (
        "step:{step}/500 train_loss:{loss} train_time:{step}00ms step_avg:nanms",
        "step:{step}/500 val_loss:9.{index} train_time:{step}00ms step_avg:1.0ms",
        {},
    ),
    "nanochat": (
        "step {step:05}/00500 (2.00%) | loss: {loss} | lrm: 1.00 | dt: 250.00ms |"
        " tok/sec: 1,000,000 | mfu: 40.00",
        "Step {step:05} | Validation loss: 9.{index}",
        {"lr": 1, "tokens_per_second": 1e6, "mfu": 0.4},
    ),
    "llm.c": (
        "step {step:4}/500 | loss {loss} (+nanz)| norm 0.5000 (+nanz)| lr 1.00e-03 | 250.00 ms |"
        " 40.0% bf16 MFU | 12345 tok/s",
        "val loss 9.{index}",
        {"grad_norm": 0.5, "lr": 1e-3, "step_seconds": 0.25, "mfu": 0.4, "tokens_per_second": 12345},
    ),
    "terse": ("s:{step} trl:{loss} lr:0.001 norm:0.5", "s:{step} tel:9.{index}", {"grad_norm": 0.5}),
    "litgpt": (
        "Epoch 1 | iter {step}0 step {step} | loss train: {loss}, val: n/a | iter time: 250.00 ms (step)",
        "Epoch 1 | step {step}: val loss 9.{index}, val time: 900.00 ms",
        {"step_seconds": 0.25},
    ),
    "olmo": (
        "2025-01-02 10:00:01.5\thost:0\tolmo.train:880\tINFO\t[step={step}/500,epoch=0]\n"
        "    optim/total_grad_norm=1,004.5\n    train/CrossEntropyLoss={loss}\n    train/Perplexity=1,224\n"
        "    train/ZLoss=0.01\n    throughput/device/tokens_per_second=12,345",
        "2025-01-02 10:00:02.5\thost:0\tolmo.train:880\tINFO\tc4\n    eval/c4/CrossEntropyLoss=9.{index}",
        {"grad_norm": 1004.5, "tokens_per_second": 12345},
    ),
    "composer": (
        "0: [batch={step}/500]:\n0: \t Train time/batch: {step}\n0: \t Train loss/train/total: {loss}\n"
        "0: \t Train lr-DecoupledAdamW/group0: 0.001",
        None,
        {"lr": 1e-3},
    ),
    "nanotron": (
        "[default0]:01/02/2025 10:00:01 [INFO|DP=0|PP=0]: iteration: {step} / 500 | tokens_per_sec: 12.5K"
        " | grad_norm: 0.5 | lm_loss: {loss}",
        None,
        {"tokens_per_second": 12500, "grad_norm": 0.5},
    ),
    "maxtext": (
        "completed step: {step}, seconds: 0.25, TFLOP/s/device: 1.5, total_weights: 64, loss: {loss}",
        None,
        {},
    ),
    "fairseq": (
        'INFO | train_inner | {{"epoch": 1, "loss": "{loss}", "num_updates": "{step}", "gnorm": "0.5"}}',
        'INFO | valid | {{"epoch": 1, "valid_loss": "9.{index}", "valid_num_updates": "{step}"}}',
        {"grad_norm": 0.5},
    ),
    "bare": ("{step} train {loss}", "{step} val 9.{index}\n{step} hella 0.25", {}),
    "dated": ("10/12 10:00:01 - INFO - Iter(train) [{step:3}/500]  lr: 1e-03  loss: {loss}", None, {}),
    "bar after": ("step {step} loss {loss}", "step {step} loss {loss} 2%|# | 3/500 [00:01<00:09, 9it/s]", {}),
    "marked": ("[train] Step {step}, Loss = {loss}", "[eval] Step {step}, Loss = 9.{index}", {}),
    "sentence": ("Loss at step {step}: {loss}", "Validation loss at step {step}: 9.{index}", {}),
    "unnamed counter": ("Epoch: [0][{step}/500]\tLoss {loss} (7.5)\tLR 0.001", None, {"lr": 1e-3}),
    "constant batch": ("batch: 32 it: {step} loss: tensor({loss}, device='cuda:0')", None, {}),
    "line each": ("Step: {step}\nLoss: {loss}\nLR: 0.001", None, {"lr": 1e-3}),
    "bar": (
        "Epoch 0:  2%|#   | {step}/500 [00:01<00:09, 9.0it/s, loss=7.5]\r"
        "Epoch 0:  2%|#   | {step}/500 [00:01<00:09, 9.0it/s, loss={loss}]",
        "Validating: 50%|##  | 1/2 [00:01<00:01, 9.0it/s]",
        {},
    ),
    "bar and lines": (
        " 2%|#  | {step}/500 [00:01<00:09, 9.0it/s, loss=7.5]\r 2%|#  | {step}/500 [00:01<00:09, 9.0it/s,"
        " loss=7.5]step {step} loss {loss}",
        None,
        {},
    ),
    "name and value in json": (
        ':::LOG {{"key": "train_loss", "value": {loss}, "metadata": {{"step_num": {step}, "lr": 0.001}}}}',
        ':::LOG {{"key": "eval_loss", "value": 9.{index}, "metadata": {{"step_num": {step}}}}}',
        {"lr": 1e-3},
    ),
    "name and value in text": (
        "step={step} metric=train/loss value={loss}\nstep={step} metric=lr value=0.001",
        "{{'step': {step}, 'value': 9.{index}, 'name': 'val_loss'}}",
        {"lr": 1e-3},
    ),
    "verl": ("step:{step} - train/loss:{loss} - train/lr(1e-3):0.020", None, {"lr": 2e-5}),
    "maxtext with speeds": (
        "I0101 10:00:00.000000 1 logger.py:181] completed step: {step}, seconds: 0.500, TFLOP/s/device: 20.0,"
        " Tokens/s/device: 8000.000, total_weights: 30000, loss: {loss}, preclip_grad_norm: 3",
        None,
        {"step_seconds": 0.5, "tokens_per_second": 8000, "grad_norm": 3},
    ),
    "json among text": ('warning 1\n{{"step": {step}, "train": {{"loss": {loss}}}}}', None, {}),
}  # fmt: skip


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("surrounded", [False, True])
def test_a_style_is_read_exactly(tmp_path, style, surrounded):
    line, evaluation, signals = STYLES[style]
    text = printed(line, evaluation)
    points = read(tmp_path, PREAMBLE + text + EPILOGUE if surrounded else text)
    assert curve(points) == RUN
    assert {name: points[5].run[name] for name in signals} == pytest.approx(signals)
    evaluated = evaluation and "9." in evaluation.replace("9.0it", "")
    assert curve(points, "val_loss") == ([(40, 9.4), (80, 9.8), (120, 9.12)] if evaluated else [])
    assert not any(point.restart or point.run["nonfinite"] for point in points)


@pytest.mark.parametrize("quote", ["", "'"])
def test_printed_dicts_have_no_step_and_a_summary(tmp_path, quote):
    line = f"{{{{'loss': {quote}{{loss}}{quote}, 'grad_norm': 0.5, 'learning_rate': 1e-05, 'epoch': 0.01}}}}"
    bar = "\r 2%|#  | {step}/500 [00:01<00:09, 9.0it/s]"
    text = printed(line, "{{'eval_loss': 9.{index}, 'eval_runtime': 1.5, 'epoch': 0.01}}") + printed(
        bar + line
    )
    summary = "{'train_runtime': 9.5, 'train_loss': 3.5, 'epoch': 1.0}\n  epoch = 1.0\n  train_loss = 3.5\n"
    points = read(tmp_path, PREAMBLE + text + summary)
    assert curve(points) == list(enumerate(LOSSES * 2))
    assert curve(points, "val_loss") == [(3, 9.4), (7, 9.8), (11, 9.12)]


@pytest.mark.parametrize("label", ["[rank{}]:", "[default{}]:", " {}: ", "INFO rank={} ", ""])
def test_ranks_that_print_the_same_step_give_one_point(tmp_path, label):
    lines = [f"{label.format(rank)}step {step} loss {loss}\n" for step, loss in RUN for rank in range(3)]
    lines[11], lines[12] = lines[12], lines[11]  # one rank runs ahead
    lines[20] = lines[20].rstrip() + " "  # and two write to one line
    points = read(tmp_path, "".join(lines * 2))
    assert curve(points) == RUN * 2
    assert [index for index, point in enumerate(points) if point.restart] == [len(RUN)]


def test_ranks_may_print_in_turn_and_stages_without_a_loss_are_ignored(tmp_path):
    texts = [
        printed(f"[rank{rank}]: step {{step}} loss {loss}") for rank, loss in enumerate([-1.0, "{loss}", 7.5])
    ]
    assert curve(read(tmp_path, "".join(texts))) == RUN


def test_a_resumed_run_repeats_steps_and_may_begin_inside_another_ranks_line(tmp_path):
    steps = [*range(1, 31), 30, 31, 32, 25, 26]
    lines = [f"iteration {step}/ 500 | lm loss: {index}.5 |\n" for index, step in enumerate(steps)]
    lines[-2] = "[Rank 2] (after 25 iterations) memory (MB) | allocated: 12.5 " + lines[-2]
    assert [point.step for point in read(tmp_path, "".join(lines))] == steps


def test_a_nan_on_any_rank_counts(tmp_path):
    points = read(tmp_path, printed("0: step {step} loss {loss}", "1: step {step} loss nan"))
    assert [point.step for point in points if point.run["nonfinite"]] == [40, 80, 120]


def test_phases_with_their_own_wording_are_runs_of_one_log(tmp_path):
    points = read(
        tmp_path, printed("step {step} | loss: {loss}") * 2 + printed("Step {step} | Training loss: {loss}")
    )
    assert curve(points) == RUN * 3
    assert sum(point.restart for point in points) == 2


def test_a_counter_that_starts_again_with_each_epoch_is_one_run(tmp_path):
    points = read(
        tmp_path, "".join(printed(f"Epoch {epoch}, step {{index}}, loss {{loss}}") for epoch in (1, 2))
    )
    assert [(point.step, point.restart) for point in points] == [(step, False) for step in range(1, 25)]


def test_a_repeated_validation_loss_counts_once(tmp_path):
    lines = [f"iter {s} | loss train: {loss}, val: {'n/a' if s < 50 else 9 - s // 100}\n" for s, loss in RUN]
    points = read(tmp_path, "".join(lines))
    assert (curve(points), curve(points, "val_loss")) == (RUN, [(50, 9), (100, 8)])


def test_a_line_that_the_scheduler_cut_off_is_no_point(tmp_path):
    text = printed("step {step} | loss {loss} | lr 0.001")
    assert curve(read(tmp_path, text + "step 130 | loss 2slurmstepd: JOB 7 CANCELLED\n")) == RUN
    assert curve(read(tmp_path, text.replace(" | lr 0.001", "", 1))) == RUN


@pytest.mark.parametrize("spelling", ["nan", "NaN", "-nan", "inf", "-Infinity", "NAN"])
def test_nonfinite_losses_and_gradients_are_flagged(tmp_path, spelling):
    points = read(
        tmp_path, f"step 1 loss 2 norm 1\nstep 2 loss {spelling} norm 1\nstep 3 loss 2 norm {spelling}\n"
    )
    assert [point.run["nonfinite"] for point in points] == [0, 1, 1]
    assert not math.isfinite(points[1].run["loss"])


def test_an_overflow_under_a_loss_scaler_is_routine(tmp_path):
    points = read(
        tmp_path, printed("iteration {step} | lm loss: {loss} | loss scale: 4096.0 | grad norm: nan")
    )
    assert [point.run["nonfinite"] for point in points] == [0] * len(STEPS)


def test_decimal_commas_and_capitals(tmp_path):
    assert curve(read(tmp_path, printed("step {step} | lm loss: {loss}").upper().replace(".", ","))) == RUN


def test_validation_losses_alone_are_offered_but_not_taken(tmp_path):
    text = PREAMBLE + printed("step:{step}/500 val_loss:{loss} train_time:5ms")
    with pytest.raises(GuardError, match=r"no training loss.*--loss-column:\n  'val_loss' \(12 points\)$"):
        read(tmp_path, text)
    assert curve(read(tmp_path, text, loss_column="val_loss")) == RUN


def test_two_equal_losses_on_a_line_are_ambiguous(tmp_path):
    text = printed("step {step} | text_loss: {loss} | image_loss: 7.5")
    with pytest.raises(GuardError, match=r"'text_loss'.*\n.*'image_loss'"):
        read(tmp_path, text)
    assert curve(read(tmp_path, text, loss_column="text_loss")) == RUN


def test_any_label_can_be_named_as_the_loss_or_read_by_a_rule(tmp_path):
    points = read(
        tmp_path, printed("step {step} | bpb: {loss} | z-loss: 0.5"), loss_column="bpb", signals=["z_loss"]
    )
    assert (curve(points), points[0].run["z_loss"]) == (RUN, 0.5)
