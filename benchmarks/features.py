"""CPU seconds of each feature through each way in, small and large.

loops     The guard's own time in `attach`, the five trainers and `fp8guard run`, by sampling the stack. The
          model has 4 or 200 FP8 layers. It runs on the reference kernels, so the step itself is slow.
commands  Each command as a process, on runs of 8 layers by 1,000 steps and of 1,000 layers by --steps.
pages     The daemon's time for each first request, on the same runs.
"""

import argparse
import collections
import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

import replay
import report

ROOT = Path(__file__).parents[1]
FP8GUARD = (sys.executable, "-m", "fp8guard")
WAYS = ("attach", "attach, observing", "huggingface", "lightning", "accelerate", "megatron", "torchtitan")
LOOPS = {"small": (0, 300), "large": (196, 40)}  # layers to add, and steps
TICK = 0.004
# The guard calls through these, but the job would run them without it too.
TRAINING = (
    *("fp8guard.hooks.reference", "transformer_engine", "torch.optim", "torch.autograd", "tests", "__main__"),
    *("transformers", "lightning", "accelerate", "megatron", "torchtitan", "torch.nn.modules.linear"),
)


def row(name, *cells):
    print(f"{name:<34}", *(f"{cell:>10}" if isinstance(cell, str) else f"{cell:>10.2f}" for cell in cells))
    sys.stdout.flush()


def guards_function(frame):
    """The innermost function of the guard's, unless training is nearer."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(TRAINING):
            break
        if module.startswith("fp8guard."):
            return f"{module.removeprefix('fp8guard.')}:{frame.f_code.co_name}"
        frame = frame.f_back
    return None


def own_loop(job):
    import torch

    import fp8guard
    from tests.support.trainers.task import LR, Task

    model = Task()
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    with fp8guard.attach(model, optimizer, clip_grad_norm=1.0, **job.guard) as guard:
        for batch in job.batches():
            (loss := model(**batch)["loss"]).backward()
            guard.step(loss)


def sample_loop(way, layers, steps, folder, pipe):
    import torch
    import transformer_engine.pytorch as te

    from tests.support.toys import WIDTH, Net
    from tests.support.trainers.task import Job

    build, forward, passes, last = Net.__init__, Net.forward, 0, time.thread_time()
    seconds = collections.Counter()

    def deeper(net):
        build(net)
        net.more = torch.nn.ModuleList(te.Linear(WIDTH, WIDTH) for _ in range(layers))

    def counted(net, x):
        nonlocal passes
        passes += net.training
        for layer in net.more:
            x = x + layer(x)
        return forward(net, x)

    def sample(_, frame):
        nonlocal last
        stage, now = "start" if passes <= 2 else "steps" if passes < steps else "end", time.thread_time()
        seconds[stage, guards_function(frame)], last = (
            seconds[stage, guards_function(frame)] + now - last,
            now,
        )

    os.dup2(log := os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(log, 2)
    job = Job(
        folder, steps, {"run_dir": folder / "run", "mode": "observe" if "observing" in way else "enforce"}
    )
    job.folder, train = folder / "output", own_loop
    if not way.startswith("attach"):
        module = importlib.import_module(f"tests.support.trainers.{way}")
        train = module.train
        if hasattr(module, "train_here"):
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
            train = module.train_here
    with mock.patch.object(Net, "__init__", deeper), mock.patch.object(Net, "forward", counted):
        signal.signal(signal.SIGPROF, sample)
        last = time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, TICK, TICK)
        train(job)
        signal.setitimer(signal.ITIMER_PROF, 0)
    pipe.send(seconds)


def loops(scratch, args):
    sys.path.insert(0, str(ROOT))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    importlib.import_module("tests.conftest")  # it installs the reference kernels, and keeps trackers offline
    importlib.import_module("tests.support.trainers.task")
    row("The guard's CPU time", "start, s", "step, ms", "of step, %", "end, s")
    for number, way in enumerate(way for way in WAYS if args.only in way):
        for size, (layers, steps) in LOOPS.items():
            (folder := scratch / f"loop-{number}-{size}").mkdir()
            ours, theirs = multiprocessing.Pipe()
            arguments = way, layers, steps, folder, theirs
            multiprocessing.get_context("fork").Process(target=sample_loop, args=arguments).start()
            theirs.close()
            try:
                seconds = ours.recv()
            except EOFError:
                sys.exit(f"{way} failed:\n{(folder / 'log').read_text()[-3000:]}")
            own, whole = collections.Counter(), collections.Counter()
            for (stage, function), spent in seconds.items():
                own[stage] += spent * bool(function)
                whole[stage] += spent
            each, share = 1e3 * own["steps"] / (steps - 3), 100 * own["steps"] / whole["steps"]
            row(f"{way}, {size}", own["start"], each, share, own["end"])
            for (stage, function), spent in [each for each in seconds.most_common() if each[0][1]][
                : args.top
            ]:
                print(f"    {spent:.3f} s in {function} ({stage})")
    if args.only in "fp8guard run":
        script = ROOT / "examples/unedited_script.py"
        plain, guarded = (
            process(*how, script, cwd=scratch) for how in ([sys.executable], [*FP8GUARD, "run"])
        )
        print(f"examples/unedited_script.py: {plain:.1f} s, and {guarded:.1f} s under `fp8guard run`")


def process(*command, cwd):
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode not in (0, 1):  # 1 is a finding
            errors.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read().decode()[-3000:]}")
    return usage.ru_utime + usage.ru_stime


def inputs(args):
    """A folder for each size, with a run directory and two logs."""
    for size in ((8, 1000, 3), (1000, args.steps, 100)):
        if not (folder := args.keep / f"{size[0]}x{size[1]}").exists():
            folder.mkdir(parents=True)
            report.simulate(folder / "run", *size)
            for kind in ("csv", "console"):
                replay.write(folder / kind, kind, size[1])
        yield folder


COMMANDS = (
    *("--version", "rules check default", "rules check default --run-dir run", "grafana export"),
    *("status run", "explain run", "report run -o page.html", "compare run run", "compare csv console"),
    *("replay run", "replay csv", "replay console", "replay csv --report page.html"),
)


def commands(_, args):
    folders = list(inputs(args))
    row("Commands, CPU s", "small", "large")
    for command in (command for command in COMMANDS if args.only in command):
        row(command, *(process(*FP8GUARD, *command.split(), cwd=folder) for folder in folders))


PAGES = ("healthz", "metrics", "status.json", "", "data.json", "data.json?start=400&stop=600")


def serve(folder):
    """CPU seconds for each of PAGES. The first includes the daemon's start."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, spent = [*FP8GUARD, "serve", "run", "--port", str(port)], 0.0
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as daemon:
        try:
            for page in PAGES:
                while daemon.poll() is None:
                    with contextlib.suppress(OSError), get(f"http://127.0.0.1:{port}/{page}") as answer:
                        answer.read()
                        break
                    time.sleep(0.2)
                ticks = Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
                before, spent = spent, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
                yield spent - before
        finally:
            daemon.terminate()


def pages(_, args):
    row("Pages, CPU s", "small", "large")
    for page, *seconds in zip(PAGES, *(list(serve(folder)) for folder in inputs(args)), strict=True):
        row(f"/{page}", *seconds)


def main():
    parts = {"commands": commands, "pages": pages, "loops": loops}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--only", default="", metavar="TEXT", help="the loops and commands with this in their name")
    add("--steps", type=int, default=1_000_000, help="of the large run and logs")
    add("--top", type=int, default=0, metavar="N", help="list each loop's N dearest functions")
    add("--keep", type=Path, metavar="DIR", help="keep the runs and logs here, and use them again")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.keep = args.keep or Path(scratch)
        for part in args.parts:
            parts[part](Path(scratch), args)


if __name__ == "__main__":
    main()
