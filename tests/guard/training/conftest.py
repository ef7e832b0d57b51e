from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import fp8guard
from fp8guard.cli.main import main
from fp8guard.training.checkpoint import async_save
from tests.support.classifier import Classifier


@pytest.fixture(autouse=True)
def _patient_saves(monkeypatch):
    """A busy machine must not pass for a stalled disk. The tests of stalls set their own patience."""
    monkeypatch.setattr(async_save, "STEP_PATIENCE", 60.0)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def attach(tmp_path, run_dir):
    """Attach to a toy, with rules given as YAML text. Closes its guards afterwards."""
    guards = []

    def attach(toy, rules=None, **options):
        if rules is not None:
            (tmp_path / "rules.yaml").write_text(rules)
            options["rules"] = tmp_path / "rules.yaml"
        options = {"run_dir": run_dir, "clip_grad_norm": 1.0, "snapshot_every": 5, **options}
        guards.append(fp8guard.attach(toy.model, toy.optimizer, **options))
        return guards[-1]

    yield attach
    for guard in guards:
        guard.close()


@pytest.fixture
def trained(attach):
    """A classifier and its guard, after some healthy steps."""

    def trained(steps=100, rules=None, job=None, **options):
        job = job or Classifier()
        guard = attach(job, rules, **{"expect_fp8": False, "snapshot_every": 10, **options})
        job.train(guard, steps)
        return job, guard

    return trained


@pytest.fixture
def ctl(run_dir):
    """Send a command, and train until it is answered. Returns the exit code."""

    def ctl(step, *words):
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(main, ["ctl", str(run_dir), *words])
            while not wait([sent], timeout=0.5).done:
                step()
        return sent.result()

    return ctl
