"""Megatron-LM's unedited pretrain_gpt.py takes every action in each of its graph modes, and trains on.

`make gpu-check` runs this file if MEGATRON_LM names a checkout of 0.20 or later. Without a GPU nothing is
captured, so a rehearsal shows only that the commands run and that the verdict suits a healthy job.
"""

import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support.launches import ROOT, launch
from tests.support.toys import journal
from tests.support.trainers.pretrain import ARGUMENTS, FP8

CHECKOUT = os.environ.get("MEGATRON_LM")
GPU = torch.cuda.is_available()
STEPS = 66
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)
JOB = f"""{ARGUMENTS} {FP8} --use-distributed-optimizer --no-check-for-nan-in-loss-and-grad
--train-iters {STEPS} --eval-interval {STEPS} --lr 1e-3"""


def losses(mode, folder, *guard):
    """What Megatron itself logs, by step. A dropped step has none."""
    script, flags = [f"{CHECKOUT}/pretrain_gpt.py"], ["--cuda-graph-impl", mode]
    if GPU:
        flags += ["--distributed-backend", "nccl", "--hidden-size", 128]
    else:
        script.insert(0, ROOT / "examples/without_gpu/pretrain.py")
        flags = [] if mode == "local" else [*flags, "--cuda-graph-warmup-steps", 2 * STEPS]
    path = [CHECKOUT, ROOT / "examples/without_gpu"]
    done = launch(*guard, *script, *JOB.split(), *flags, cwd=folder, command=TORCHRUN, path=path)
    assert done.returncode == 0, f"{'Guarded' if guard else 'Unguarded'}, it fails:\n{done.stderr[-6000:]}"
    found = re.findall(r"iteration +(\d+)/.* lm loss: (\S+)", done.stdout)
    return {int(iteration) - 1: float(loss) for iteration, loss in found}


@pytest.mark.skipif(not CHECKOUT, reason="needs MEGATRON_LM")
@pytest.mark.parametrize("mode", ["transformer_engine", "full_iteration", "local"])
def test_no_action_harms_the_run(mode, tmp_path, record_property):
    options = ["--rules", Path(__file__).with_name("every_action.yaml"), "--snapshot-every", 4]
    options.append("--no-replay")  # a rehearsal has no graph, and would hold its trial by reruns
    plain = losses(mode, tmp_path)
    guarded = losses(mode, tmp_path, "-m", "fp8guard", "run", *options, "--run-dir", tmp_path / "run")
    events = [event for event in journal(tmp_path / "run") if event["action"] not in (None, "alert")]
    record_property("actions", ", ".join(f"{event['action']} at {event['step']}" for event in events))
    record_property("last loss", f"{guarded.get(STEPS - 1)}, and {plain[STEPS - 1]} unguarded")

    (rollback,) = (event for event in events if event["action"] == "rollback")
    dropped = [event["step"] for event in events if event["action"] in ("skip", "rollback")]
    assert "rescale" in [event["action"] for event in events]
    assert dropped[:4] == [26, 30, 53, 54], "the last two go to the snapshot on trial"
    assert set(range(STEPS)) - set(dropped) <= set(guarded) and all(map(math.isfinite, guarded.values()))
    # Each loss is that of the unguarded run after as many updates. The lower rate costs up to five.
    noise = 0.05 * (plain[0] - plain[STEPS - 1])
    assert noise > 0.01, "the unguarded run learns too little to judge by"
    for step in set(guarded) - set(dropped):
        lost = (step > 26) * (27 - rollback["restored_step"]) + sum(step > at for at in dropped[1:])
        near = [plain[at] for at in range(step - lost - 5 * (step > 44), step - lost + 1)]
        assert min(near) - noise < guarded[step] < max(near) + noise, f"step {step}"
