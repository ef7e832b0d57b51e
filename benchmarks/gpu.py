"""What does an enforcing guard, with every default, add to the step of a real FP8 job on a GPU?

Each job has a process. All import and compile side by side, and are then timed one at a time: plain steps,
guarded steps and plain steps again, on one model. The guard's first steps are counted apart, as start-up.
`te-logging` is `te-delayed` with TE's own statistics on every step, and no guard.

`ratio` compares the steps between snapshots, and `error` is its standard error. `with_snapshots` includes a
young run's snapshots, and `snapshot_ms` is what each cost. `reading_its_loss` is the ratio of an unguarded
loop that calls `loss.item()`.

The exit code is 1 if a job fails or misses the target. Without a GPU the jobs are tiny, as a rehearsal.
"""

import argparse
import functools
import gc
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from gpu_jobs import GPU, JOBS, CannotRun

from fp8guard.training.measure import sampling_interval
from fp8guard.training.state.snapshots import Snapshots

TARGET = 1.005
AFTER_A_SNAPSHOT = 4  # steps that it may slow, while its copy travels and the host regains its lead
BLOCK = 8  # steps whose mean is one observation, since samples are taken in turns


def mark():
    if not GPU:
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def timed(count, guard=None, *, reads_loss=False):
    """Has the job take steps. Returns the milliseconds of each, as the device sees them."""
    marks = [mark()]
    for _ in range(count):
        yield guard, reads_loss
        marks.append(mark())
    if GPU:
        marks[-1].synchronize()
    return [a.elapsed_time(b) if GPU else 1e3 * (b - a) for a, b in itertools.pairwise(marks)]


def error_of_mean(times):
    means = [statistics.mean(times[at : at + BLOCK]) for at in range(0, len(times) - BLOCK + 1, BLOCK)]
    return statistics.stdev(means) / len(means) ** 0.5 if len(means) > 1 else float("nan")


def guarded_steps(attach, args, run_dir):
    """Returns the seconds of `attach`, each step's milliseconds, and the steps that ended in a snapshot."""
    snapshots, take, longest = [], Snapshots.take, sampling_interval._longest_interval

    def noted(self, position, **options):
        take(self, position, **options)
        if self._last_step == position.step:
            snapshots.append(max(position.step - 1, 0))

    with (
        mock.patch.object(Snapshots, "take", noted),
        mock.patch.object(sampling_interval, "_longest_interval", lambda age: longest(age + args.age)),
    ):
        started = time.perf_counter()
        guard = attach(run_dir=run_dir)
        seconds = time.perf_counter() - started
        times = yield from timed(args.start_up + args.steps, guard)
        guard.close()
    return seconds, times, sorted(set(snapshots))


def compare(name, args, report, attach):
    yield from timed(5)
    gc.collect()
    gc.freeze()  # a full collection takes a step's time, and would fall into one side by chance
    if name == "te-logging":
        report({"plain_ms": statistics.mean((yield from timed(3)))})
        return
    reading = [] if name.startswith("megatron") else (yield from timed(BLOCK + 2, reads_loss=True))[2:]
    before = (yield from timed(args.plain + 2))[2:]
    run_dir = args.keep / name
    attaching, times, snapshots = yield from guarded_steps(attach, args, run_dir)
    gc.collect()  # or the snapshots' memory would be unpinned during one of the next steps
    after = (yield from timed(args.plain + 2))[2:]

    plain, late = statistics.mean(before + after), range(args.start_up, len(times))
    slowed = {step + behind for step in snapshots for behind in range(AFTER_A_SNAPSHOT)}
    between = [times[step] for step in late if step not in slowed] or times[args.start_up :]
    guarded = statistics.mean(between)
    spans = [times[step : step + AFTER_A_SNAPSHOT] for step in snapshots if step]
    lines = map(json.loads, (run_dir / "events.jsonl").read_text().splitlines())
    result = {
        "plain_ms": plain,
        "ratio": guarded / plain,
        "error": (error_of_mean(between) ** 2 + error_of_mean(before + after) ** 2) ** 0.5 / plain,
        "ratio_of_medians": statistics.median(between) / statistics.median(before + after),
        "with_snapshots": statistics.mean(times[args.start_up :]) / plain,
        "plain_after_to_before": statistics.mean(after) / statistics.mean(before),
        "reading_its_loss": statistics.mean(reading) / plain if reading else None,
        "attach_s": attaching,
        "start_up_s": (sum(times[: args.start_up]) - args.start_up * plain) / 1e3,
        "snapshot_steps": snapshots,
        "snapshot_ms": [round(sum(span) - len(span) * guarded) for span in spans],
        "waits": json.loads((run_dir / "state.json").read_text()).get("waits"),
        "events": [line["message"][:160] for line in lines if line["action"] or line["kind"] == "warning"],
    }
    (args.keep / f"{name}.json").write_text(json.dumps({"before": before, "guarded": times, "after": after}))
    report(result)


def work(name, args, pipe):
    """One job's process. Its output goes to a file."""
    os.setpgid(0, 0)  # so that its compile workers end with it
    with open(args.keep / f"{name}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    def wait_for_turn():
        if GPU:
            torch.cuda.empty_cache()
        pipe.send("ready")
        pipe.recv()

    def few_steps(_):
        yield from timed(2)
        pipe.send("ready")

    if args.fill_caches and name.startswith("megatron"):  # which compiles during its first step
        JOBS[name](few_steps, lambda: None, shallow=True)
        return
    try:
        JOBS[name](functools.partial(compare, name, args, pipe.send), wait_for_turn)
    except CannotRun as reason:
        wait_for_turn()
        pipe.send({"skipped": str(reason)})


class Worker:
    def __init__(self, name, args):
        self.name, self._log = name, args.keep / f"{name}.log"
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=work, args=(name, args, theirs))
        self._process.start()
        theirs.close()

    def answer(self, deadline):
        """None, after showing why, if the job has failed or is too slow."""
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            how = "took too long"
        except EOFError:
            how = "failed"
        self.end()
        tail = self._log.read_text(errors="replace").splitlines()[-14:] if self._log.exists() else []
        print(f"{self.name} {how}:", *(line[:200] for line in tail), sep="\n    ", flush=True)
        return None

    def result(self, seconds):
        self._pipe.send("go")
        return self.answer(time.monotonic() + seconds)

    def end(self):
        if self._process.is_alive():
            try:
                os.killpg(self._process.pid, signal.SIGKILL)
            except ProcessLookupError:  # it has no group of its own yet
                self._process.kill()
        self._process.join()


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "jobs",
        nargs="*",
        metavar="JOB",
        help=f"{', '.join(JOBS)}. By default all; Megatron's need MEGATRON_LM.",
    )
    add("--plain", type=int, default=32 if GPU else 2, help="plain steps before the guard, and as many after")
    add("--start-up", type=int, default=24 if GPU else 2, help="guarded steps that are counted apart")
    add("--steps", type=int, default=72 if GPU else 6, help="guarded steps that are compared")
    add("--age", type=int, default=512, help="let samples be as far apart as in a run of this many steps")
    add("--fill-caches", action="store_true", help="only compile, in little memory, and time nothing")
    add(
        "--patience",
        type=float,
        nargs=2,
        default=(300, 120),
        metavar="S",
        help="to get ready, and for a turn",
    )
    add(
        "--keep", type=Path, metavar="DIR", help="a new folder for logs, run directories and each step's time"
    )
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    args.jobs = args.jobs or [n for n in JOBS if "MEGATRON_LM" in os.environ or not n.startswith("megatron")]
    return args


def run(args):
    """Whether every job ran and met the target."""
    started, results = time.monotonic(), {}
    workers = [Worker(name, args) for name in args.jobs]
    try:
        ready = [worker for worker in workers if worker.answer(started + args.patience[0])]
        print(
            f"{len(ready)} of {len(workers)} jobs ready after {time.monotonic() - started:.0f} s", flush=True
        )
        if args.fill_caches:
            return len(ready) == len(workers)
        for worker in ready:
            started = time.monotonic()
            if result := worker.result(args.patience[1]):
                worker.end()
                if worker.name == "te-logging" and "ratio" in results.get("te-delayed", ()):
                    result["to_te_delayed"] = result["plain_ms"] / results["te-delayed"]["plain_ms"]
                results[worker.name] = result
                shown = {k: round(v, 4) if isinstance(v, float) else v for k, v in result.items()}
                print(f"{worker.name} ({time.monotonic() - started:.0f} s): {json.dumps(shown)}", flush=True)
    finally:
        for worker in workers:
            worker.end()
    missed = [name for name, result in results.items() if GPU and result.get("ratio", 0) > TARGET]
    if GPU:
        print(f"Over the target of {TARGET}: {', '.join(missed) or 'none'}")
    return len(results) == len(workers) and not missed


def main():
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the jobs end too
    with tempfile.TemporaryDirectory() as scratch:
        args.keep = args.keep or Path(scratch)
        args.keep.mkdir(parents=True, exist_ok=True)
        return int(not run(args))


if __name__ == "__main__":
    sys.exit(main())
