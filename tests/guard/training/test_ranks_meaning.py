"""Every signal and rule gives the same verdict on two ranks as on one, non-finite values included."""

import math
import random

import pytest
import torch
import torch.distributed as dist

import fp8guard
from fp8guard.rules.catalog import SIGNALS
from tests.support.parallel import DataParallel, alone
from tests.support.processes import run_ranks
from tests.support.toys import interventions

VALUES = (0.0, 1.0, -2.0, 3.0, 8.0, math.nan, math.inf, -math.inf)
LOGGED = ("reward", "val_loss", "lr", "mfu", "adam_rms", "gpu_temperature", "memory_bytes")
CLOCKED = {
    "step_seconds",
    "guard_seconds",
    "tokens_per_second",
    "snapshot_age",
    "snapshot_due",
    "sample_interval",
}
TESTS = (
    "{} > 1",
    "{} <= 1",
    "not isfinite({})",
    "isinf({})",
    "{0} > median({0}, 4, 2)",
    "amax > 0 and {} > 1",
)


def rules():
    names = (
        {"reward", *(name for name, signal in SIGNALS.items() if signal.scope == "run")} - CLOCKED - {"step"}
    )
    conditions = [test.format(name) for name in sorted(names) for test in TESTS]
    entries = (f"  - {{name: '{when}', when: '{when}', action: alert}}\n" for when in conditions)
    return "signals: [reward]\nrules:\n" + "".join(entries)


def whole(name, values):
    """What one process would report, given what each rank has."""
    if any(map(math.isnan, values)):
        return math.nan
    return (
        max(values) if name in SIGNALS and SIGNALS[name].across_ranks == "max" else sum(values) / len(values)
    )


def script(seed):
    """For each step and signal, the value on each rank, or None where a rank has none."""
    rng = random.Random(seed)

    def draw(name):
        values = [rng.choice(VALUES), rng.choice(VALUES)]
        if name not in ("lr", "adam_rms") and rng.random() < 0.4:  # every rank has these two of its own
            values[rng.randrange(2)] = None
        return values

    always = ("loss", "lr", "adam_rms")
    return [{n: draw(n) for n in ("loss", *LOGGED) if n in always or rng.random() < 0.7} for _ in range(24)]


@pytest.mark.parametrize("seed", range(3))
def test_two_ranks_fire_the_rules_that_one_would(tmp_path, seed):
    (tmp_path / "rules.yaml").write_text(rules())

    def train(rank, run_dir, group, pick):
        trainer = DataParallel(rank)
        options = {"rules": tmp_path / "rules.yaml", "run_dir": run_dir, "snapshot_every": 4}
        with fp8guard.attach(trainer.model, trainer.optimizer, process_group=group, **options) as guard:
            for step in script(seed):
                trainer.backward()
                own = {name: value for name, pair in step.items() if (value := pick(name, pair)) is not None}
                loss = own.pop("loss", None)
                guard.log(**own)
                mean = whole("loss", [value for value in step["loss"] if value is not None])
                guard.finish(guard.decide(loss, torch.tensor(math.nan if math.isnan(mean) else 1.0)))
                trainer.optimizer.zero_grad()

    def both_ways(rank):
        train(rank, tmp_path / "two", dist.group.WORLD, lambda _, pair: pair[rank])
        train(
            rank,
            tmp_path / f"one{rank}",
            alone(),
            lambda n, pair: whole(n, [v for v in pair if v is not None]),
        )

    run_ranks(2, both_ways)
    # Replicas see other batches, so whether a cast saturates is not the same. One rank has no replica.
    one, two = (
        {e for e in interventions(tmp_path / name) if "overflow" not in e[1] and "replica" not in e[1]}
        for name in ("one0", "two")
    )
    assert one == two and {"not isfinite(reward)", "amax > 0 and loss > 1"} <= {rule for _, rule, _ in two}
