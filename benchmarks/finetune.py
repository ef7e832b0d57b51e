"""Does the guard leave real fine-tuning alone, and still save it when its weights are ruined?

Each job trains distilgpt2 with Transformer Engine layers in FP8, under the default rules and snapshot
interval. Its healthy run must learn, and not be stopped, rolled back or have its attention clipped. In its
ruined run the trained matrices are shuffled part-way; that run must be rolled back, and end near the healthy
one on held-out data. Two jobs train all layers, of distilgpt2 and of SmolLM2-135M, and have no ruined run.
The exit code is 1 on a miss. Needs requirements/benchmarks.txt, and downloads 620 MB once.
"""

import argparse
import contextlib
import dataclasses
import io
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from faults import KERNELS, in_child
from finetune_jobs import EXTRA_JOBS, JOBS
from pretrained import FP8_LAYERS, save_model, transformers

import fp8guard
from fp8guard.record import RunReader

ALL_JOBS = JOBS | EXTRA_JOBS
# The default rules act on a cast that overflows by this much, whatever the loss does.
VISIBLE_OVERFLOW = 16


@dataclasses.dataclass
class Outcome:
    lost: int
    alerts: int
    rollbacks: list[int]  # their steps
    figures: dict[str, float]
    margins: dict[str, float]
    misses: list[str]
    before: dict[str, float]


def fp8_misses(run):
    """By the guard's own signals, each layer must have cast all three tensors under a scale of its own."""
    counts = run.run_series("fp8_layers").values
    if not len(counts) or np.median(counts) != len(FP8_LAYERS):
        yield f"fewer than {len(FP8_LAYERS)} layers ran in FP8"
    scales = run.tensor_series("scale").values
    if (np.isfinite(scales) & (scales != 1)).any(axis=0).sum() != 3 * len(FP8_LAYERS):
        yield "not every tensor got an FP8 scale"


def ruin_misses(job, run, rollbacks):
    if not any(step >= job.ruin_step for step in rollbacks):
        yield "not rolled back after the ruin"
    if any(step < job.ruin_step for step in rollbacks):
        yield "rolled back before the ruin"
    overflow = run.tensor_series("overflow_ratio", start=job.ruin_step, stop=job.ruin_step + 4).values
    if (overflow > VISIBLE_OVERFLOW).any():
        yield "the ruin shows in a cast, so it does not test the loss"


def train(name, ruined, args, scratch):
    run_dir = Path(args.keep or scratch, f"{name}-{'ruined' if ruined else 'healthy'}")
    shutil.rmtree(run_dir, ignore_errors=True)  # the guard would append to an earlier journal
    job, misses = ALL_JOBS[name](args.seed, Path(scratch, "model")), []
    before = {} if ruined else job.measure()
    try:
        job.train(ruined, run_dir=run_dir, rules=args.rules, mode=args.mode)
    except fp8guard.TrainingStopped:
        misses.append(f"stopped at step {RunReader(run_dir).step_range()[-1]}")
    figures, run = job.measure(), RunReader(run_dir)
    events = run.events()
    rollbacks = [line["step"] for line in events if line["action"] == "rollback" and line.get("applied")]
    misses += fp8_misses(run)
    if ruined:
        misses += ruin_misses(job, run, rollbacks)
    else:
        misses += ["rolled back"] if rollbacks else []
        misses += ["attention clipped"] if any(line["action"] == "clip-attention" for line in events) else []
        misses += [] if figures[job.learns] < before[job.learns] else ["did not learn"]
    alerts = sum(line.get("count", 1) for line in events if line["action"] == "alert")
    return Outcome(job.steps - job.updates(), alerts, rollbacks, figures, job.margins, misses, before)


def quietly(verbose, function, *arguments):
    """In a process of its own, since TE never forgets a module."""

    def call():
        if verbose:
            return function(*arguments)
        transformers.logging.set_verbosity_error()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return function(*arguments)

    return in_child(call)


def run_twins(name, args, scratch):
    """The ruined run starts afresh: the guard's threads would not survive a fork of the healthy one."""
    healthy = quietly(args.verbose, train, name, False, args, scratch)
    print_row(name, "healthy", healthy, "at first", healthy.before)
    if not healthy.margins:
        return (healthy,)
    ruined = quietly(args.verbose, train, name, True, args, scratch)
    for key, margin in ruined.margins.items():
        if not ruined.figures[key] <= healthy.figures[key] + margin:
            ruined.misses.append(f"{key} is not within {margin} of the healthy run")
    print_row(name, "ruined", ruined, "healthy", healthy.figures)
    return healthy, ruined


def print_row(name, which, outcome, label, others):
    figures = ", ".join(
        f"{key} {value:.3f} ({label} {others[key]:.3f})" for key, value in outcome.figures.items()
    )
    rollbacks = " ".join(map(str, outcome.rollbacks)) or "none"
    print(
        f"{'FAIL' if outcome.misses else 'pass':<6}{name:<15}{which:<9}{outcome.lost:<14}{outcome.alerts:<8}"
        f"{rollbacks:<16}{'; '.join([figures, *outcome.misses])}",
        flush=True,
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help=f"{', '.join(JOBS)}; only if named: {', '.join(EXTRA_JOBS)}")
    add("--seed", type=int, default=0)
    add("--rules", help="a rule file or pack in place of the default")
    add("--mode", choices=["enforce", "observe"], default="enforce", help="observe shows the ruin unremedied")
    add("--keep", metavar="DIR", help="keep each run's directory here, in place of an earlier one")
    add("--verbose", action="store_true", help="show the guard's and the trainer's console lines")
    args = parser.parse_args()
    if unknown := [name for name in args.jobs if name not in ALL_JOBS]:
        parser.error(f"no such job: {', '.join(unknown)}. Choose from {', '.join(ALL_JOBS)}.")
    return args


def main():
    args = parse_arguments()
    print(f"Seed {args.seed}, on the {KERNELS}. Lower held-out figures are better.\n")
    print(
        f"{'':6}{'job':<15}{'run':<9}{'updates lost':<14}{'alerts':<8}{'rollbacks at':<16}held out",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        quietly(args.verbose, save_model, Path(scratch, "model"))
        outcomes = [outcome for name in args.jobs or JOBS for outcome in run_twins(name, args, scratch)]
    failed = sum(bool(outcome.misses) for outcome in outcomes)
    print(f"\n{failed} of {len(outcomes)} runs failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
