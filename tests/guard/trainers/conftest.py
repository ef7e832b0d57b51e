import importlib

import pytest

from fp8guard.record import RunReader
from tests.support.toys import journal
from tests.support.trainers.task import Job


class Runs:
    """Trains in one trainer, each job in a folder of its own unless it names an earlier one."""

    def __init__(self, trainer, root):
        self.trainer, self._root, self._count = trainer, root, 0

    def job(self, steps, rules=None, *, guard=True, folder=None, **settings):
        self._count += 1
        self.folder = folder or self._root / f"job{self._count}"
        self.run_dir = self.folder / ("_fp8guard" if self.trainer == "huggingface" else "fp8guard")
        options = {"snapshot_every": 4} | (guard if isinstance(guard, dict) else {})
        if rules is not None:
            options["rules"] = self._root / f"rules{self._count}.yaml"
            options["rules"].write_text(rules)
        if self.trainer == "megatron":  # it has no output folder of its own
            options["run_dir"] = self.run_dir
        return Job(self.folder, steps, options if guard else None, **settings)

    def train(self, *args, how=None, **kwargs):
        loop = importlib.import_module(f"tests.support.trainers.{self.trainer}")
        return loop.train(self.job(*args, **kwargs), **how or {})

    def reader(self):
        return RunReader(self.run_dir)

    def series(self, name):
        return self.reader().run_series(name).values.tolist()

    def causes(self):
        return {event["step"]: event["cause"] for event in journal(self.run_dir) if "cause" in event}

    def name(self):
        return self.reader().name

    def status(self):
        return self.reader().state()["status"]


@pytest.fixture
def runs(trainer, tmp_path):
    return Runs(trainer, tmp_path)
