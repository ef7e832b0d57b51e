"""Does the guard leave healthy training alone?

Every kind in workloads.py runs in enforce mode, with and without `replay`. A run must not be stopped, have
its learning rate changed or its attention clipped, or fail a check of its layers. It may lose 1% of its
updates and alert in 3 stretches of 20 steps, with 8 more updates and one more stretch for each change.
The exit code is 1 if a run misses a bound.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import json
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import fp8guard

# Tests import this module from the repository's root, so the script finds its neighbour the same way.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.workloads import CLIP, KINDS, STEPS

STRETCH = 20


@dataclasses.dataclass(frozen=True)
class Outcome:
    seed: int
    replay: bool
    changes: int
    lost: int
    alerts: int  # stretches with at least one
    rate_changed: bool
    findings: set[str]
    stopped_at: int | None

    @property
    def most_lost(self):
        return STEPS // 100 + 8 * self.changes

    @property
    def most_alerts(self):
        return 3 + self.changes

    def misses(self):
        checks = {
            f"stopped at step {self.stopped_at}": self.stopped_at is not None,
            f"{self.lost} updates lost": self.stopped_at is None and self.lost > self.most_lost,
            f"{self.alerts} alerts": self.alerts > self.most_alerts,
            "rate changed": self.rate_changed,
            " and ".join(sorted(self.findings)): self.findings,
        }
        return [text for text, missed in checks.items() if missed]


def build(kind, seed):
    torch.manual_seed(seed)
    return KINDS[kind]()


def draw(workload, seed, step):
    """A rollback restores the generator. Seeding each step keeps the data moving on, as a loader would."""
    torch.default_generator.manual_seed((seed + 1) * 1_000_003 + step)
    return workload.draw(step)


def accumulate(micro_batches, observe=None):
    """Run each micro-batch forward and backward, and return the mean loss over their tokens."""
    total, mean = sum(tokens for _, tokens in micro_batches), 0.0
    for compute, tokens in micro_batches:
        loss = compute()
        if observe:
            observe(loss, tokens=tokens)
        if tokens:
            (loss * tokens / total).backward()
            mean += loss.detach() * tokens / total
    return mean


def guarded_step(guard, batch, replay):
    if isinstance(batch, list):
        accumulate(batch, guard.observe)
        guard.step(replay=functools.partial(accumulate, batch) if replay else None)
    else:
        loss = batch()
        loss.backward()
        guard.step(loss, replay=batch if replay else None)


def train_guarded(kind, seed, replay, run_dir, **options):
    """One run in a new `run_dir`. `options` go to `attach`."""
    workload, stopped_at = build(kind, seed), None
    options |= {"scheduler": workload.scheduler, "clip_grad_norm": CLIP, "expect_fp8": False}
    with fp8guard.attach(workload.model, workload.optimizer, run_dir=run_dir, **options) as guard:
        try:
            for step in range(STEPS):
                guarded_step(guard, draw(workload, seed, step), replay)
        except fp8guard.TrainingStopped:
            stopped_at = step
    journal = [json.loads(line) for line in Path(run_dir, "events.jsonl").read_text().splitlines()]
    alerted = {step for line in journal if line["action"] == "alert" for step in steps_of(line)}
    return Outcome(
        seed,
        replay,
        workload.changes,
        lost=STEPS - workload.updates(),
        alerts=len({step // STRETCH for step in alerted}),
        rate_changed=any(line["action"] == "lr" for line in journal),
        findings={
            line["rule"] for line in journal if "finding" in line or line["action"] == "clip-attention"
        },
        stopped_at=stopped_at,
    )


def steps_of(line):
    """A folded journal line stands for many steps."""
    ranges = line.get("steps") or [[line["step"], line["step"]]]
    return [step for first, last in ranges for step in range(first, last + 1)]


def train_unguarded(kind, seed):
    """The share of its held-out error that is left after plain clipping, and the kind's goal for that."""
    workload = build(kind, seed)
    before = workload.held_out_error()
    for step in range(STEPS):
        batch = draw(workload, seed, step)
        accumulate(batch if isinstance(batch, list) else [(batch, 1)])
        torch.nn.utils.clip_grad_norm_(workload.model.parameters(), CLIP, error_if_nonfinite=True)
        workload.optimizer.step()
        workload.optimizer.zero_grad()
        if workload.scheduler:
            workload.scheduler.step()
    return workload.held_out_error() / before, workload.goal


def run(kind, seed, replay, args):
    options = {"rules": args.rules, "snapshot_every": args.snapshot_every}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        name = f"{kind}-seed{seed}{'-replay' if replay else ''}"
        run_dir = Path(args.keep or scratch, name)
        shutil.rmtree(run_dir, ignore_errors=True)  # the guard would append to an earlier journal
        if args.verbose:
            print(f"--- {name}", file=sys.stderr)
        else:
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        return train_guarded(kind, seed, replay, run_dir, **options)


def guarded_row(args, kind):
    """Whether the kind passed, and its row."""
    sides = [[run(kind, seed, replay, args) for seed in args.seeds] for replay in (False, True)]
    cells = [(sides[0][0].most_lost, sides[0][0].most_alerts)]
    for side in sides:
        stopped = any(one.stopped_at is not None for one in side)
        cells.append(("stop" if stopped else max(one.lost for one in side), max(one.alerts for one in side)))
    missed = [one for side in sides for one in side if one.misses()]
    row = "".join(f"{f'{lost} / {alerts}':<13}" for lost, alerts in cells)
    if missed:
        first = missed[0]
        row += f"{len(missed)} of {2 * len(args.seeds)}; seed {first.seed}"
        row += f"{' with replay' if first.replay else ''}: {', '.join(first.misses())}"
    return not missed, row


def unguarded_row(args, kind):
    results = [train_unguarded(kind, seed) for seed in args.seeds]
    return all(left <= goal for left, goal in results), "{:<13.3f}{}".format(*max(results))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seeds", nargs="+", type=int, default=[0])
    add("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS), metavar="KIND", help="%(choices)s")
    add("--rules", help="a rule file or pack in place of the default")
    add("--snapshot-every", type=int, metavar="N", help="the default follows the clock, so runs can differ")
    add("--unguarded", action="store_true", help="check instead that each kind learns with plain clipping")
    add("--jobs", type=int, default=1, help="kinds at a time, one core each")
    add("--keep", metavar="DIR", help="keep each run's directory here, in place of an earlier one")
    add("--verbose", action="store_true", help="show the guard's console lines")
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.set_num_threads(1)
    if args.unguarded:
        title, columns = "Share of the held-out error left without the guard", ("worst", "goal")
    else:
        title, columns = "Updates lost / stretches with an alert", ("bound", "no replay", "replay", "misses")
    print(f"{title}, in {STEPS} steps; the worst of seeds {args.seeds}.\n")
    print(f"{'':6}{'kind':<22}{''.join(f'{column:<13}' for column in columns)}".rstrip(), flush=True)
    measure, passes = functools.partial(unguarded_row if args.unguarded else guarded_row, args), 0
    with contextlib.ExitStack() as stack:
        each = map
        if args.jobs > 1:
            each = stack.enter_context(multiprocessing.get_context("fork").Pool(args.jobs)).imap
        for kind, (passed, row) in zip(args.kinds, each(measure, args.kinds), strict=True):
            print(f"{'pass' if passed else 'FAIL':<6}{kind:<22}{row}".rstrip(), flush=True)
            passes += passed
    print(f"\n{passes} of {len(args.kinds)} kinds {'learn' if args.unguarded else 'were left alone'}.")
    return 0 if passes == len(args.kinds) else 1


if __name__ == "__main__":
    sys.exit(main())
