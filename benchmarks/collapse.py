"""Does the guard save a run that diverges by itself?

The demo's post-norm model warms up to too high a rate. The exit code is 1 if a guarded run does not end
at less than half the validation loss of clipping and skipping alone.
"""

import argparse
import contextlib
import io
import sys
import tempfile

from faults import KERNELS, in_child

import fp8guard
from fp8guard.demo.collapse import PEAK_LR, STEPS, CollapsingRun
from fp8guard.demo.training import CLIP, ClipAndSkip


def unguarded(seed, peak_lr):
    run = CollapsingRun(seed, peak_lr)
    run.train(STEPS, ClipAndSkip(run))
    return run.validation_loss()


def guarded(seed, replay):
    run = CollapsingRun(seed)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        options = {"run_dir": scratch, "clip_grad_norm": CLIP, "snapshot_every": 10}
        with fp8guard.attach(run.model, run.optimizer, **options) as guard:
            run.train(STEPS, lambda loss: guard.step(loss, replay=run.loss if replay else None))
    return run.validation_loss()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    seeds, saved = parser.parse_args().seeds, True
    print(f"Final validation loss, on the {KERNELS}\n")
    titles = ("seed", "a tenth of the rate", "clip + skip", "guard", "guard with replay")
    print("".join(f"{title:<21}" for title in titles).rstrip())
    for seed in seeds:
        plain = [in_child(unguarded, seed, peak) for peak in (PEAK_LR / 10, PEAK_LR)]
        ours = [in_child(guarded, seed, replay) for replay in (False, True)]
        print(f"{seed:<21}" + "".join(f"{loss:<21.2f}" for loss in plain + ours).rstrip(), flush=True)
        saved &= max(ours) < plain[1] / 2
    return int(not saved)


if __name__ == "__main__":
    sys.exit(main())
