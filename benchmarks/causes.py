"""How often does the guard name an injected incident's cause correctly?

Each seed trains the demo model for a while; each incident then strikes its own copy of that run. The
cause of the first intervention counts. The exit code is 1 if fewer than 95% are right.
"""

import argparse
import collections
import contextlib
import io
import random
import sys
import tempfile

import torch
from faults import KERNELS, in_child

import fp8guard
from fp8guard.demo import faults
from fp8guard.demo.model import LAYERS
from fp8guard.demo.training import CLIP, Run

CAUSES = ("transient", "precision", "weights", "data")
PATIENCE = 12  # steps in which an incident must be noticed


def magnitude(rng, low, high):
    return 10 ** rng.uniform(low, high)


def once(run, rng, hook):
    """Corrupt one call of one layer, as a flaky GPU would."""

    def corrupt(_, args, output):
        handle.remove()
        return hook(output)

    handle = run.model.get_submodule(rng.choice(LAYERS)).register_forward_hook(corrupt)


def with_one_element(tensor, value):
    tensor = tensor.clone()
    tensor[0, 0, 0] = value
    return tensor


def in_gradient(change):
    def hook(output):
        output.register_hook(change)

    return hook


def standard(fault, sizes=None):
    def strike(run, rng):
        size = {"size": magnitude(rng, *sizes)} if sizes else {}
        run.faults = [fault(step=run.step, layers=(rng.choice(LAYERS),), **size)]

    return strike


def poison_gradient_history(run, rng):
    history = run.model.get_submodule(rng.choice(LAYERS)).fp8_meta["scaling_bwd"].amax_history
    history[-1, 0] *= magnitude(rng, 10, 14)


def bad_batch(change):
    def strike(run, rng):
        batch, step, usual = change(run.batch(), rng), run.step, run.batch
        run.batch = lambda: batch if run.step == step else usual()

    return strike


def scale_head(run, rng):
    run.model.head.weight.data.mul_(rng.uniform(4, 40))


INCIDENTS = {
    "transient": {
        "NaN in an activation": lambda run, rng: once(run, rng, lambda y: with_one_element(y, torch.nan)),
        "garbled activation": lambda run, rng: once(run, rng, lambda y: y + 1e3 * torch.randn_like(y)),
        "NaN in a gradient": lambda run, rng: once(
            run, rng, in_gradient(lambda g: with_one_element(g, torch.nan))
        ),
        "huge gradient": lambda run, rng: once(run, rng, in_gradient(lambda g: g * magnitude(rng, 3, 12))),
    },
    "precision": {
        "outlier channel": standard(faults.OutlierChannel, (5.5, 8)),
        "poisoned activation history": standard(faults.ActivationPoison, (5, 9)),
        "frozen scale": standard(faults.FrozenScale, (1.2, 3)),
        "poisoned gradient history": poison_gradient_history,
    },
    "weights": {
        "flipped bit": standard(faults.WeightFlip),
        "sign of Adam's moments": standard(faults.AdamSign, (0, 3)),
        "learning-rate burst": standard(faults.LrBurst, (1.5, 2)),
        "scaled output weights": scale_head,
    },
    "data": {
        "random bytes": bad_batch(lambda batch, rng: torch.randint_like(batch, 256)),
        "shifted encoding": bad_batch(lambda batch, rng: (batch + rng.randrange(20, 200)) % 256),
        "one rare byte": bad_batch(lambda batch, rng: torch.full_like(batch, rng.randrange(128, 256))),
        "shuffled text": bad_batch(lambda batch, rng: batch[:, torch.randperm(batch.shape[1])]),
    },
}


def first_cause(run, guard, strike, rng):
    decisions = []
    strike(run, rng)
    for _ in range(PATIENCE):
        run.train(
            run.step + 1, lambda loss: decisions.append(guard.step(loss, lambda: run.loss(run.batch())))
        )
        if decisions[-1].cause:
            return decisions[-1].cause
    return "unnoticed"


def measure(seed):
    run, rows = Run(seed), []
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        options = {"run_dir": scratch, "clip_grad_norm": CLIP, "snapshot_every": 10}
        with fp8guard.attach(run.model, run.optimizer, **options) as guard:
            run.train(random.Random(seed).randrange(100, 140), guard.step)
            for cause, kinds in INCIDENTS.items():
                for kind, strike in kinds.items():
                    rng = random.Random(f"{seed}/{kind}")
                    rows.append((cause, kind, seed, in_child(first_cause, run, guard, strike, rng)))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3])
    rows = [row for seed in parser.parse_args().seeds for row in in_child(measure, seed)]
    counts = collections.Counter((cause, named) for cause, _, _, named in rows)
    columns = (*CAUSES, "unknown", "unnoticed")
    print(f"Injected cause against the cause named, on the {KERNELS}\n")
    print(f"{'':<11}" + "".join(f"{column:>11}" for column in columns))
    for cause in CAUSES:
        print(f"{cause:<11}" + "".join(f"{counts[cause, column]:>11}" for column in columns))
    wrong = [row for row in rows if row[0] != row[3]]
    for cause, kind, seed, named in wrong:
        print(f"missed: {kind} ({cause}), seed {seed}: {named}")
    share = 1 - len(wrong) / len(rows)
    print(f"\n{len(rows) - len(wrong)} of {len(rows)} correct ({share:.1%}).")
    return int(share < 0.95)


if __name__ == "__main__":
    sys.exit(main())
