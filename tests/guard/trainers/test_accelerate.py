import atexit
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, DistributedType

import fp8guard
from fp8guard.trainers.accelerate import attach
from tests.support.trainers.accelerate import build, fresh_state
from tests.support.trainers.task import batch


@pytest.fixture
def trainer():
    return "accelerate"


@pytest.mark.parametrize(
    "clip",
    [
        lambda accelerator, task: accelerator.clip_grad_value_(task.parameters(), 1e-6),
        lambda accelerator, task: accelerator.clip_grad_norm_(task.head.parameters(), 1e-6),
        lambda accelerator, task: accelerator.clip_grad_norm_(task.parameters(), 1e-6, norm_type=1),
    ],
)
def test_the_whole_unscaled_norm_is_seen_however_the_loop_clips(runs, clip):
    accelerator, task, model, optimizer, _ = build(runs.job(1, loss_scaling=True))
    attach(accelerator)
    accelerator.backward(model(**batch(0))["loss"])
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in task.parameters()]) / 1024
    clip(accelerator, task)
    optimizer.step()
    accelerator.end_training()

    assert runs.series("grad_norm") == pytest.approx([norm.item()]) and runs.status() == "finished"


def test_a_damaged_state_file_costs_a_warning(runs, capfd):
    accelerator, task, *_ = build(runs.job(1))
    task(**batch(0))
    with attach(accelerator):
        accelerator.save_state(runs.folder / "saved")
        (runs.folder / "saved" / "fp8guard.pt").write_bytes(b"half a file")
        accelerator.load_state(runs.folder / "saved")

    assert "fp8guard.pt cannot be read" in capfd.readouterr().err


def test_a_loop_that_raises_outside_a_with_block_is_closed_at_exit(runs, monkeypatch):
    handlers = []
    monkeypatch.setattr(atexit, "register", handlers.append)
    attach(build(runs.job(1))[0])
    monkeypatch.setattr(sys, "last_value", OSError(), raising=False)
    handlers[-1]()

    assert runs.status() == "failed"


def test_what_cannot_be_guarded_is_refused(runs):
    fresh_state()
    with pytest.raises(fp8guard.GuardError, match="prepare"):
        attach(Accelerator(cpu=True))
    accelerator, *_ = build(runs.job(1))
    accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(fp8guard.GuardError, match="DeepSpeed"):
        attach(accelerator)
    fresh_state()


def test_a_trainer_is_imported_only_when_used():
    code = (
        "import sys, fp8guard; fp8guard.trainers.__name__; "
        "assert not {'torch', 'accelerate', 'transformers', 'lightning', 'megatron'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
