"""How much do seven injected faults cost, with the guard and with the usual remedies?

Damage is the final validation loss, in nats, above the fault-free twin with the same seed and remedy.
The exit code is 1 if a guarded run misses its bound, ends with a needless BF16 layer, or is healthy and
sees an intervention.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import math
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import fp8guard
from fp8guard import demo

torch.set_num_threads(1)
KERNELS = demo.prepare()

from transformer_engine.common.recipe import DelayedScaling  # noqa: E402

from fp8guard.demo.faults import FAULTS  # noqa: E402
from fp8guard.demo.model import LAYERS  # noqa: E402
from fp8guard.demo.training import CLIP, LR, ClipAndSkip, Run, SigmaSkip  # noqa: E402

STEPS = 300
BOUNDS = {"rescale": 0.015, "bf16": 0.015, "rollback": 0.03}
REMEDIES = ("guard", "clip-skip", "history-16", "6-sigma")
FRESH_SEEDS = range(100, 110)
# The sizes that --vary draws from, log-uniformly.
SIZES = {
    "activation-poison": (1e5, 1e9),
    "gradient-poison": (1e9, 1e15),
    "frozen-scale": (6, 100),
    "outlier-channel": (3e5, 1e8),
    "adam-sign": (1, 4096),
    "lr-burst": (20, 60),
}


@dataclasses.dataclass(frozen=True)
class Setting:
    remedy: str
    seed: int
    variant: str = "default"  # or most-recent, lr-x10


class Trial:
    """One run under one remedy."""

    def __init__(self, setting, rules, run_dir):
        recipe = DelayedScaling(
            amax_history_len=16 if setting.remedy == "history-16" else 1024,
            amax_compute_algo="most_recent" if setting.variant == "most-recent" else "max",
        )
        self.run = run = Run(setting.seed, recipe=recipe, lr=LR * (10 if setting.variant == "lr-x10" else 1))
        self.guard, self.actions = None, []
        if setting.remedy == "guard":
            options = {"rules": rules, "run_dir": run_dir, "clip_grad_norm": CLIP, "snapshot_every": 10}
            self.guard, self.update = fp8guard.attach(run.model, run.optimizer, **options), self.guarded_step
        else:
            self.update = (SigmaSkip if setting.remedy == "6-sigma" else ClipAndSkip)(run)

    def guarded_step(self, loss):
        self.actions += [(self.run.step, name) for name in self.guard.step(loss).actions if name != "alert"]

    def train(self, until):
        if not self.stopped():
            try:
                self.run.train(until, self.update)
            except fp8guard.TrainingStopped:
                self.actions.append((self.run.step, "stop"))

    def stopped(self):
        return any(name == "stop" for _, name in self.actions)

    def finish(self, fault=None):
        self.run.faults = [fault] if fault else []
        self.train(STEPS)
        return {
            "loss": math.nan if self.stopped() else self.run.validation_loss(),
            "actions": self.actions,
            "bf16": list(self.guard.bf16_layers) if self.guard else [],
        }


def in_child(function, *args):
    """Call `function` in a copy of this process, which leaves ours as it was."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function(*args)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        raise SystemExit("a run crashed; its traceback is above") from None
    finally:
        child.join()


def measure(setting, faults, args):
    """Outcomes by fault name, with the fault-free twin under None."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if not args.verbose:
            silence = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(silence))
            stack.enter_context(contextlib.redirect_stderr(silence))
        if args.keep or torch.cuda.is_available():
            return {fault and fault.name: alone(setting, fault, args, scratch) for fault in (*faults, None)}
        # Up to its fault a run is its twin, so each fault branches off the one healthy run.
        trial, outcomes = Trial(setting, args.rules, scratch), {}
        for fault in sorted(faults, key=lambda fault: fault.step):
            trial.train(fault.step)
            outcomes[fault.name] = in_child(trial.finish, fault)
        outcomes[None] = trial.finish()
        if trial.guard:
            trial.guard.close()
        return outcomes


def alone(setting, fault, args, scratch):
    name = f"{fault.name if fault else 'healthy'}-{setting.variant}-seed{setting.seed}"
    trial = Trial(setting, args.rules, Path(args.keep or scratch, name))
    with trial.guard or contextlib.nullcontext():
        return trial.finish(fault)


def draw(name, seed, vary):
    """The standard fault, or with --vary one at another step, of another size, in other layers."""
    fault = FAULTS[name]()
    if vary is None:
        return fault
    rng = random.Random(f"{vary}/{seed}/{name}")
    changes = {"step": rng.randrange(120, 240)}
    if name in SIZES:
        changes["size"] = float(f"{math.exp(rng.uniform(*map(math.log, SIZES[name]))):.2g}")
    if name not in ("gradient-poison", "lr-burst"):  # these two strike the whole model
        changes["layers"] = tuple(sorted(rng.sample(LAYERS, rng.randint(1, len(fault.layers)))))
    return dataclasses.replace(fault, **changes)


def summary(actions):
    counts = collections.Counter(name for _, name in actions)
    text = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"{text} in steps {actions[0][0]}-{actions[-1][0]}" if actions else "no intervention"


def judge(setting, faults, outcomes):
    """One row for each run."""
    twin = outcomes[None]
    common = dataclasses.asdict(setting)
    needed = {"clip-attention"} if setting.variant == "lr-x10" else set()  # its logits would pass 3,000
    failures = ["intervention on a healthy run"] if {name for _, name in twin["actions"]} - needed else []
    yield {**common, "fault": None, **twin, "failures": failures}
    for fault in faults:
        outcome, failures = outcomes[fault.name], []
        damage = outcome["loss"] - twin["loss"]
        if setting.remedy == "guard":
            if not damage <= BOUNDS[fault.cure]:
                failures.append(f"damage {damage:+.3f} is not within {BOUNDS[fault.cure]}")
            if needless := set(outcome["bf16"]) - set(fault.layers if fault.cure == "bf16" else ()):
                failures.append(f"ends in BF16 without need: {', '.join(sorted(needless))}")
        details = {"fault": fault.name, **dataclasses.asdict(fault), "damage": damage}
        yield {**common, **details, **outcome, "failures": failures}


def print_tables(rows, args):
    print(
        f"\nDamage in nats, mean (worst) of seeds {args.seeds}, on the {KERNELS}. All faults are injected.\n"
    )
    print(f"{'fault':<19}{'cure':<10}{'bound':<7}" + "".join(f"{remedy:<18}" for remedy in args.remedies))
    for name in args.faults:
        cells = []
        for remedy in args.remedies:
            damages = [row["damage"] for row in rows if (row["fault"], row["remedy"]) == (name, remedy)]
            mean = statistics.fmean(damages)
            cells.append(f"{mean:+.3f} ({max(damages):+.3f})" if math.isfinite(mean) else "diverged")
        cure = FAULTS[name].cure
        print(f"{name:<19}{cure:<10}{BOUNDS[cure]:<7}" + "".join(f"{cell:<18}" for cell in cells))
    if "guard" in args.remedies:
        print("\nGuarded runs\n")
    for row in sorted((row for row in rows if row["remedy"] == "guard"), key=lambda row: row["fault"] or "~"):
        what = row["fault"] or f"healthy {row['variant']}"
        figure = f"{row['damage']:+.3f}" if row["fault"] else f"{row['loss']:.3f}"
        notes = [summary(row["actions"]), *([f"{len(row['bf16'])} in BF16"] if row["bf16"] else [])]
        if row["fault"] and args.vary is not None:
            notes.append(f"size {row['size']:g} at step {row['step']} in {' '.join(row['layers'])}")
        verdict = "FAIL" if row["failures"] else "pass"
        print(f"{verdict}  {what:<20} seed {row['seed']:<4}{figure:>7}  {'; '.join(notes + row['failures'])}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--faults",
        nargs="*",
        choices=list(FAULTS),
        default=list(FAULTS),
        help="with no name: healthy runs only",
    )
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--remedies", nargs="+", choices=REMEDIES, default=list(REMEDIES))
    add("--only-guarded", dest="remedies", action="store_const", const=["guard"], help="skip the baselines")
    add("--no-healthy", action="store_true", help="skip the fresh seeds, most_recent and ten times the LR")
    add("--rules", help="a rule file or pack in place of the default")
    add("--vary", type=int, metavar="SEED", help="draw other layers, sizes and steps")
    add("--jobs", type=int, default=1, help="runs at a time, one core each")
    add("--keep", metavar="DIR", help="keep each run's directory; slower, as runs then share no steps")
    add("--json", metavar="FILE", help="also write every run's result here")
    add("--verbose", action="store_true", help="show the guard's console lines")
    return parser.parse_args()


def main():
    args = parse_arguments()
    plan = {
        Setting(remedy, seed): [draw(name, seed, args.vary) for name in dict.fromkeys(args.faults)]
        for remedy in args.remedies
        for seed in (args.seeds if args.faults else ())
    }
    if "guard" in args.remedies and not args.no_healthy:
        healthy = [Setting("guard", seed) for seed in FRESH_SEEDS]
        healthy += [Setting("guard", seed, way) for way in ("most-recent", "lr-x10") for seed in args.seeds]
        plan.update({setting: [] for setting in healthy if setting not in plan})

    def job(setting):
        # A process each, since TE never forgets a module. CUDA does not survive a fork.
        call = (setting, plan[setting], args)
        outcomes = measure(*call) if torch.cuda.is_available() else in_child(measure, *call)
        os.write(2, f"done: {setting.remedy}, seed {setting.seed}, {setting.variant}\n".encode())
        return list(judge(setting, plan[setting], outcomes))

    with ThreadPoolExecutor(1 if torch.cuda.is_available() else args.jobs) as pool:
        rows = [row for some in pool.map(job, plan) for row in some]
    print_tables(rows, args)
    if args.json:
        strict = json.loads(json.dumps(rows), parse_constant=lambda _: None)
        Path(args.json).write_text(json.dumps(strict, indent=1))
    failed = sum(bool(row["failures"]) for row in rows)
    print(f"\n{failed} of {sum(row['remedy'] == 'guard' for row in rows)} guarded runs failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
