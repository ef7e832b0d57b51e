"""Real processes that are killed, signalled, short of disk, or restarted on another number of ranks."""

import atexit
import functools
import itertools
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import fp8guard
from fp8guard.cli.main import main
from tests.support.parallel import ExpertParallel, Pipeline, TensorParallel
from tests.support.processes import Failure, Job, run_ranks
from tests.support.restartable import STEPS, Script, die
from tests.support.toys import Toy, differing, journal

ROOT = Path(__file__).parents[3]


@functools.cache
def uninterrupted(layout):
    with tempfile.TemporaryDirectory() as folder:
        return [state for _, state in run_ranks(2, lambda _: Script(Path(folder), layout).run())]


def assert_ends_the_same(results, layout):
    assert [differing(a, b) for (_, a), b in zip(results, uninterrupted(layout), strict=True)] == [[], []]


def saved_steps(folder):
    return [int(path.name.rpartition("-")[2]) for path in sorted(folder.glob("run/checkpoints/0*[0-9]"))]


def die_at_file_operation(count):
    """Between two of the system calls by which checkpoints are written, published and removed."""
    seen = itertools.count(1)

    def hook(event, arguments):
        ours = event in ("open", "os.rename", "shutil.rmtree") and "step-" in str(arguments[0])
        if ours and next(seen) == count:
            die()

    sys.addaudithook(hook)


@pytest.mark.parametrize("seed", range(20))
def test_kill_9_loses_no_bit(tmp_path, seed):
    chance, layout, in_a_save = random.Random(seed), ("ddp", "fsdp")[seed % 2], seed % 4 < 2
    victim = chance.randrange(2)
    operation = chance.randint(1, (26, 8)[victim])
    last_step, delay = chance.randrange(2, STEPS - 2), chance.uniform(0, 0.02)

    def doomed(rank):
        def before_step(step):
            if rank == victim and not in_a_save and step == last_step:
                threading.Timer(delay, die).start()
            if rank == victim and not in_a_save and step == STEPS - 1:
                time.sleep(60)  # a fast machine must not finish first

        if rank == victim and in_a_save:
            die_at_file_operation(operation)
        return Script(tmp_path, layout).run(before_step=before_step)

    with Job(2, doomed) as job:
        assert job.outcomes()[victim] == Failure("died", "exit code -9")
    newest = max(saved_steps(tmp_path), default=0)
    results = run_ranks(2, lambda _: Script(tmp_path, layout).run())
    assert [start for start, _ in results] == [newest] * 2
    assert in_a_save or newest > last_step - 12
    assert_ends_the_same(results, layout)
    assert not [event for event in journal(tmp_path / "run") if event["rule"] == "checkpoint-damaged"]
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 3


def test_torchrun_restarts_a_killed_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-port {port}".split()
    command += ["--master-addr", "127.0.0.1", "-m", "tests.support.restartable", str(tmp_path)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(
        [sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    results = [torch.load(tmp_path / f"result-{rank}.pt") for rank in range(2)]
    assert results[0][0] in (4, 8)
    assert_ends_the_same(results, "ddp")


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_save_from_two_ranks_resumes_on_one_and_on_four(tmp_path, layout):
    def save(_):
        script = Script(tmp_path, layout)
        with script.attach() as guard:
            script.train(guard, until=9)
            guard.export(tmp_path / "live.pt")
        return script.whole()

    def load(_, layout=layout):
        script = Script(tmp_path, layout, seed=1)
        with script.attach(checkpoint_every=None) as guard:
            loaded = guard.resume(), guard.bf16_layers, script.whole()
            script.train(guard, until=10)
        return loaded, script.net.first.fp8_meta["scaling_fwd"].amax_history.count_nonzero(0).max()

    saved = run_ranks(2, save)[0]
    for (start, bf16, state), history in [*run_ranks(1, load), *run_ranks(4, load), load(0, layout="alone")]:
        assert (start, bf16, differing(saved, state), history) == (9, ["normed"], [], 10)
    alerts = [event["reason"] for event in journal(tmp_path / "run") if event["rule"] == "ranks-changed"]
    assert len(alerts) == 3 and all("RNG and loader state cannot be restored" in each for each in alerts)
    assert main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "saved.pt")]) == 0
    weights = {name: tensor for name, tensor in saved.items() if "/" not in name}
    for file in ("live.pt", "saved.pt"):
        assert differing(weights, torch.load(tmp_path / file)) == ["passes"]  # a buffer
    sizes = [path.stat().st_size for path in tmp_path.glob("run/checkpoints/*-step-9/*.distcp")]
    assert len(sizes) == 2 and max(sizes) < 1.5 * min(sizes)


@pytest.mark.parametrize("layout", [TensorParallel, Pipeline, ExpertParallel])
def test_ranks_with_tensors_of_their_own_each_get_theirs_back(tmp_path, layout, capsys):
    def train(rank, until, run_dir=tmp_path / "run"):
        trainer = layout(rank)
        with trainer.attach(run_dir, checkpoint_every=100) as guard:
            trainer.step = guard.resume()
            trainer.guarded(guard, until - trainer.step)
        return trainer.weights()

    expected = run_ranks(2, lambda rank: train(rank, 7, tmp_path / "whole"))
    run_ranks(2, lambda rank: train(rank, 4))
    resumed = run_ranks(2, lambda rank: train(rank, 7))
    assert [differing(a, b) for a, b in zip(expected, resumed, strict=True)] == [[], []]
    assert [event["data_steps"] for event in journal(tmp_path / "run") if event.get("kind") == "resume"] == [
        4
    ]

    export = ["export", str(tmp_path / "run"), "-o", str(tmp_path / "weights.pt")]
    if layout is TensorParallel:
        assert main(export) == 2 and "differs between ranks" in capsys.readouterr().err
        assert main([*export, "--rank", "1"]) == 0
        assert differing(resumed[1], torch.load(tmp_path / "weights.pt")) == []
    else:
        assert main(export) == 0
        assert differing(resumed[0] | resumed[1], torch.load(tmp_path / "weights.pt")) == []


def test_names_that_collide_between_ranks_are_kept_apart_and_never_merged(tmp_path):
    def stage(rank, seed, save):
        torch.manual_seed(seed + rank)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with fp8guard.attach(model, optimizer, None, tmp_path, checkpoint_every=9, expect_fp8=False) as guard:
            guard.resume()
            if save:
                (loss := model(torch.ones(4)).sum()).backward()
                guard.step(loss)
        return model.state_dict()

    saved = run_ranks(2, lambda rank: stage(rank, 0, save=True))
    loaded = run_ranks(2, lambda rank: stage(rank, 7, save=False))
    assert differing(*saved) and [differing(a, b) for a, b in zip(saved, loaded, strict=True)] == [[], []]
    with pytest.raises(fp8guard.GuardError, match="differed between the 2 ranks"):
        stage(0, 7, save=False)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_on_one_rank_costs_one_warning_and_no_earlier_checkpoint(tmp_path, capfd):
    def open_a_full_device(event, arguments):
        path = Path(str(arguments[0])) if event == "open" else Path()
        if path.name == "__1_0.distcp" and not path.parent.name.startswith(("step-4", "step-8")):
            path.symlink_to("/dev/full")

    def train(_):
        script = Script(tmp_path, "ddp")
        sys.addaudithook(open_a_full_device)
        with script.attach(keep_checkpoints=1) as guard:
            script.train(guard)
        return guard.steps

    assert run_ranks(2, train) == [STEPS] * 2
    warnings = [line for line in capfd.readouterr().err.splitlines() if "warning" in line]
    assert len(warnings) == 1 and "No space left on device on rank 1" in warnings[0]
    assert saved_steps(tmp_path) == [8] and len(list((tmp_path / "run/checkpoints").iterdir())) == 1
    results = run_ranks(2, lambda _: Script(tmp_path, "ddp").run())
    assert results[0][0] == 8
    assert_ends_the_same(results, "ddp")


def test_one_ranks_damaged_file_sends_all_to_the_checkpoint_before(tmp_path):
    run_ranks(2, lambda _: Script(tmp_path, "fsdp").run(until=9))
    (file,) = tmp_path.glob("run/checkpoints/*-step-9/__1_0.distcp")
    file.write_bytes(file.read_bytes()[:-1])
    results = run_ranks(2, lambda _: Script(tmp_path, "fsdp").run())
    assert [start for start, _ in results] == [8, 8]
    assert_ends_the_same(results, "fsdp")


def test_ranks_roll_back_from_disk_together(tmp_path):
    def train(rank):
        script = Script(tmp_path, "fsdp")
        with script.attach(snapshot_every=0) as guard:
            script.train(guard, until=4)
            before = script.whole()
            script.train(guard, until=7)
            guard.rollback()
            return differing(before, script.whole()), script.scheduler.last_epoch

    assert run_ranks(2, train) == [([], 4)] * 2


def test_sigterm_to_one_rank_saves_and_ends_all(tmp_path):
    def train(rank):
        def signal_twice(step):  # as when both the scheduler and the launcher send it
            for _ in range(2 if rank == 1 and step == 14 else 0):
                os.kill(os.getpid(), signal.SIGTERM)

        return Script(tmp_path, "ddp").run(before_step=signal_twice)

    with Job(2, train) as job:
        assert job.outcomes() == [Failure("died", "exit code -15")] * 2
    assert journal(tmp_path / "run")[-1]["message"] == "stopped after 15 steps"
    results = run_ranks(2, lambda _: Script(tmp_path, "ddp").run())
    assert results[0][0] == 15
    assert_ends_the_same(results, "ddp")


def test_sigterm_saves_though_it_also_ends_the_loaders_workers(tmp_path):
    def train(_):
        def signal_the_group(step):
            if step == 2:
                pids = [str(process.pid) for process in (me, *multiprocessing.active_children())]
                subprocess.run(["sh", "-c", 'kill "$@"', "sh", *pids])  # workers trust their parent's signal
                time.sleep(0.3)

        me, script = multiprocessing.current_process(), Script(tmp_path)
        script.loader.num_workers, script.loader.prefetch_factor = 1, 2
        script.run(before_step=signal_the_group)

    with Job(1, train) as job:
        assert job.outcomes() == [Failure("died", "exit code -15")]
    assert saved_steps(tmp_path) == [3]


def test_sigterm_between_steps_waits_only_for_the_grace(tmp_path):
    def idle(_):
        Script(tmp_path).attach(sigterm_grace=0.1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)

    with Job(1, idle) as job:
        assert job.outcomes(timeout=50) == [Failure("died", "exit code -15")]


def test_sigterm_waits_for_a_slow_step_and_else_saves_the_newest_snapshot(tmp_path):
    def train(_, step_ends):
        toy = Toy()
        options = {"checkpoint_every": 100, "snapshot_every": 4, "sigterm_grace": 0.01}
        guard = fp8guard.attach(toy.model, toy.optimizer, None, tmp_path / "run", **options)
        toy.step = guard.resume()
        toy.guarded(guard, 6)
        time.sleep(1)
        toy.guarded(guard, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1 if step_ends else 100)
        toy.guarded(guard, 1)

    for step_ends in (True, False):
        with Job(1, lambda rank, ends=step_ends: train(rank, ends)) as job:
            assert job.outcomes(timeout=50) == [Failure("died", "exit code -15")]
    assert saved_steps(tmp_path) == [8, 12]


def test_a_second_job_is_refused_and_disturbs_nothing(tmp_path):
    script = Script(tmp_path)
    with script.attach() as guard:
        script.train(guard, until=5)  # one checkpoint is on trial
        with Job(2, lambda _: Script(tmp_path, "ddp").run()) as job:
            assert all("in use by another job" in outcome.message for outcome in job.outcomes())
    assert saved_steps(tmp_path) == [4, 5]


def test_a_script_that_never_closes_its_guard_keeps_its_checkpoint(tmp_path):
    def train(_):
        atexit._clear()
        toy = Toy()
        toy.guarded(fp8guard.attach(toy.model, toy.optimizer, None, tmp_path / "run", checkpoint_every=3), 3)
        atexit._run_exitfuncs()

    run_ranks(1, train)
    assert saved_steps(tmp_path) == [3]
