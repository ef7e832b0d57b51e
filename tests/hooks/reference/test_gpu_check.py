"""scripts/gpu_check.py, as far as it can be tried without a GPU. `--rehearse` tries the rest."""

import importlib
import os
import platform
import sys
import zipfile

import pytest
import torch

from tests.support.launches import ROOT

SAMPLE = """
import os
import pytest

def test_good(record_property):
    record_property("speed", "high")

def test_broken():
    raise ValueError("wrong answer")

def test_elsewhere():
    pytest.skip("needs a Blackwell GPU")

def test_fatal():
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check")


def test_without_a_gpu_it_says_so_and_fails(check, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    assert check.main() == 2
    assert "No GPU check ran" in capsys.readouterr().err


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 2), (3, 3), (8, 4)])
def test_the_first_stages_end_within_five_minutes_and_use_the_gpus(check, gpus, ranks):
    stages = check.plan(gpus)
    quick = stages[: len(check.QUICK)]
    assert tuple(stage.name for stage in quick) == check.QUICK and sum(s.seconds for s in quick) <= 300
    assert [stage.ranks for stage in stages if stage.ranks] == [ranks, 1]
    assert len({stage.name for stage in stages}) == len(stages)
    files = [word for stage in stages for word in stage.script if word.endswith(".py")]
    assert all((ROOT / file).exists() for file in files)


def test_a_stage_that_fails_crashes_or_hangs_hides_nothing(check, tmp_path, capfd):
    scripts = {
        "test_sample.py": SAMPLE,
        "test_lacking.py": "import a_compiled_package",
        "stuck.py": "import time; time.sleep(600)",
        "deaf.py": "import faulthandler, signal, time; faulthandler.cancel_dump_traceback_later()\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)",
        "last.py": "print('the last word')",
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
    stages = [
        check.Stage("hangs", 4, [str(tmp_path / "stuck.py")]),
        check.Stage("ignores signals", 2.5, [str(tmp_path / "deaf.py")]),
        check.Stage("crashes", 60, check.tests(str(tmp_path / "test_sample.py"))),
        check.Stage("lacks", 60, check.tests(str(tmp_path / "test_lacking.py"))),
        check.Stage("last", 60, [str(tmp_path / "last.py")]),
    ]
    environment = check.environment(tmp_path)
    assert not check.run_all(stages, environment)
    output, errors = (" ".join(text.split()) for text in capfd.readouterr())
    for expected in [
        *("passed test_good speed: high", "FAILED test_broken", "ValueError: wrong answer"),
        *("skipped test_elsewhere needs a Blackwell GPU", "hangs: TIMED OUT", "needs a_compiled_package"),
        *(
            "lacks: skipped",
            "crashes: FAILED",
            "ignores signals: TIMED OUT",
            "the last word",
            "last: passed",
            "last, at most 120 s",
        ),
    ]:
        assert expected in output
    assert 'stuck.py", line 1' in errors
    assert check.run_all(stages[-1:], environment)


def test_the_bundle_lends_only_what_is_missing_and_built_for_this_python(check, tmp_path):
    ours, machine = f"cp{sys.version_info.major}{sys.version_info.minor}", platform.machine()
    wheels = {
        "front-1-py3-none-any": "front",
        f"core-1-{ours}-{ours}-manylinux2014_{machine}": "right_core",
        f"core-1-cp27-cp27-manylinux2014_{machine}": "old_core",
        f"core-1-{ours}-{ours}-manylinux2014_other": "foreign_core",
        "numpy-1-py3-none-any": "numpy",
        "half-1-py3-none-any": "half",
    }
    (tmp_path / "wheels").mkdir()
    for name, module in wheels.items():
        with zipfile.ZipFile(tmp_path / "wheels" / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{module}.py", "")
    groups = [("front", "core"), ("numpy",), ("half", "other_half")]
    assert check.bundle.lend(tmp_path, tmp_path / "view", groups) == (["front"], ["other_half"])
    assert sorted(os.listdir(tmp_path / "view")) == ["front.py", "right_core.py"]
