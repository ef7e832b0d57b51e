"""`fp8guard run`, in real processes."""

import importlib
import json
import pickle
import signal
import subprocess
import sys

import pytest

from fp8guard.cli.main import build_parser, main
from fp8guard.record import RunReader
from tests.support.launches import RUN, environment, launch
from tests.support.toys import differing, interventions, journal
from tests.support.trainers import megatron, torchtitan  # noqa: F401
from tests.support.trainers.task import Job

TRAINERS = ("huggingface", "lightning", "accelerate", "megatron", "torchtitan")


def train(folder, jobs, *options):
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    done = launch(*options, "-m", "tests.support.trainers.script", folder / "jobs", cwd=folder)
    assert done.returncode == 0, done.stderr[-4000:]
    return pickle.loads((folder / "jobs.out").read_bytes()), done.stderr


def only_run(folder):
    (manifest,) = folder.rglob("run.json")
    assert [event["kind"] for event in journal(manifest.parent) if event.get("kind") == "start"] == ["start"]
    return manifest.parent


def test_unedited_scripts_recover_from_ruined_weights_and_none_is_guarded_twice(tmp_path):
    jobs = {"sweep": ("sweep", Job(tmp_path / "sweep", 2))}
    for name in TRAINERS:
        jobs[f"own-{name}"] = name, Job(tmp_path / f"own-{name}", 2, guard={"name": "own"})
        jobs[name] = name, Job(tmp_path / name, 36, faults={20: "ruin"})
    outcomes, said = train(tmp_path, jobs, "--snapshot-every", "4")

    assert outcomes["sweep"] == [] and len(list(tmp_path.glob("sweep/probe/**/run.json"))) == 3
    for name in TRAINERS:
        run, run_dir = outcomes[name], only_run(tmp_path / name)
        (rollback,) = (event for event in journal(run_dir) if event["action"] == "rollback")
        assert run.weights[rollback["step"] + 1].equal(run.weights[rollback["restored_step"]]), name
        assert run.losses[20] > 10 and max(run.losses[step] for step in range(31, 36)) < 2.5, name
        assert RunReader(run_dir).state()["status"] == "finished", name
        assert RunReader(run_dir).run_series("fp8_layers").values.tolist() == [3] * 36, name
        if name == "accelerate":  # with no replay, a trial takes batches of its own
            assert rollback["step"] == 30 and rollback["present_loss"] > 10 > 2.5 > rollback["snapshot_loss"]
        else:
            assert (rollback["step"], rollback["cause"]) == (20, "weights"), name
        assert name == "megatron" or run.figures["fp8guard/rollbacks"] == 1
        assert (
            json.loads((only_run(tmp_path / f"own-{name}") / "session.json").read_text())["info"]["name"]
            == "own"
        )
    assert "its options apply in place of --snapshot-every" in said and "no supported trainer" not in said


def test_observing_an_unedited_script_is_bit_identical_even_through_an_incident(tmp_path):
    jobs = {name: (name, Job(tmp_path / name, 21, faults={19: "ruin"})) for name in TRAINERS}
    observed, _ = train(tmp_path, jobs, "--mode=observe", "--snapshot-every", "4")

    for name, job in jobs.values():
        plain = importlib.import_module(f"tests.support.trainers.{name}").train(job)
        assert differing(plain.state, observed[name].state) == [] and plain.losses == observed[name].losses
        assert interventions(only_run(job.folder)), name


SHOW = """
import json, sys
import neighbour
print(json.dumps([sys.argv[1:], __name__, "torch" in sys.modules, getattr(sys, "customized", False)]))
sys.exit(7)
"""


@pytest.mark.parametrize("what", [["code/show.py"], ["-m", "show"]])
def test_arguments_and_the_exit_code_pass_through_and_a_script_with_no_trainer_is_told(tmp_path, what):
    (code := tmp_path / "code").mkdir()
    (site := tmp_path / "site").mkdir()
    (code / "show.py").write_text(SHOW)
    (code / "neighbour.py").touch()
    (site / "sitecustomize.py").write_text("import sys; sys.customized = True")
    arguments = ["--mode", "fast", "--r", "-m", "-h", "--", "two words", "", "--version"]
    done = launch("--mode", "observe", *what, *arguments, cwd=code if "-m" in what else tmp_path, path=[site])

    assert json.loads(done.stdout) == [arguments, "__main__", False, True] and done.returncode == 7
    assert done.stderr.count("started no supported trainer") == 1


def test_an_error_and_a_signal_are_the_scripts_own(tmp_path):
    (tmp_path / "fails.py").write_text("open('absent')")
    failed = launch("fails.py", cwd=tmp_path)
    assert failed.returncode == 1 and "FileNotFoundError" in failed.stderr and "fp8guard" not in failed.stderr

    (tmp_path / "waits.py").write_text("import os, time; print(os.getpid()); time.sleep(600)")
    command = [sys.executable, "-u", *RUN[1:], "waits.py"]  # without -u, the line would not arrive
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


TWO_RANKS = """
import sys
sys.modules["transformer_engine"] = None  # which would take seconds to import
import torch, accelerate
plain = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
for _ in range(9):
    plain.step()
accelerator = accelerate.Accelerator(cpu=True)
for fold in range(2):
    model = accelerator.prepare(torch.nn.Linear(2, 1))
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(3):
        bad = step == 1 + fold and accelerator.process_index == 1
        accelerator.backward(model(torch.full((2,), torch.nan if bad else 1.0)).sum())
        optimizer.step()
        optimizer.zero_grad()
        accelerator.prepare(torch.utils.data.DataLoader([0]))  # as for an evaluation
    assert model.module.weight.isfinite().all()
"""


def test_under_torchrun_both_ranks_drop_one_ranks_nan_in_each_phase_of_a_script(tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *RUN[1:]]
    done = launch("--run-dir", "here", "--no-expect-fp8", "train.py", cwd=tmp_path, command=torchrun)

    assert done.returncode == 0, done.stderr[-4000:]
    for fold, run_dir in enumerate((tmp_path / "here", tmp_path / "here-2")):
        assert interventions(run_dir) == [(1 + fold, "nonfinite", "skip")]
        assert RunReader(run_dir).state()["status"] == "finished"
    # The first loop has no trainer, and one rank says so while it runs.
    assert done.stderr.count("NOT guarded") == 1 and done.stderr.index("NOT guarded") < done.stderr.index(
        "guarding"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name what to run"),
        (["python", "train.py"], "no `python` before it"),
        (["--mode", "watch", __file__], "mode must be"),
        (["--rules", "absent.yaml", __file__], "absent.yaml"),
        (["--trackers", "tensorboard,paper", __file__], "paper"),
    ],
)
def test_a_mistake_is_reported_before_the_script_starts(capsys, arguments, message):
    assert main(["run", *arguments]) == 2 and message in capsys.readouterr().err


def test_the_flags_are_the_options_of_attach():
    typed = "--name a --port 0 --sigterm-grace 1.5 --no-expect-fp8 --trackers wandb,mlflow --no-replay x.py"
    args = build_parser().parse_args(["run", *typed.split()])

    assert (args.name, args.port, args.sigterm_grace, args.expect_fp8) == ("a", 0, 1.5, False)
    assert (args.trackers, args.replay, args.script) == (["wandb", "mlflow"], False, ["x.py"])
