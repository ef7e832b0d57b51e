"""scripts/gpu_check.py, as far as it can be tried without a GPU."""

import importlib.util
from pathlib import Path

import torch

spec = importlib.util.spec_from_file_location("gpu_check", Path(__file__).parents[3] / "scripts/gpu_check.py")
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)

SAMPLE = """
import sys
import pytest

sys.modules["pydantic"] = None
from fp8guard.rules import load_rules, parse_rules

pytestmark = pytest.mark.gpu

def test_pack():
    assert parse_rules(load_rules().dump()).digest == load_rules("default").digest == {digest!r}

def test_own_rules():
    parse_rules("rules: []")

@pytest.mark.parametrize("number", [1, 2])
def test_broken(number):
    raise ValueError("wrong answer")
"""


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    assert gpu_check.main() == 2
    assert "No GPU check ran" in capsys.readouterr().err


def test_without_pydantic_packs_come_from_the_bundle_and_the_table_tells_what_skipped(
    tmp_path, monkeypatch, capsys
):
    from fp8guard.rules import load_rules

    (tmp_path / "test_sample.py").write_text(SAMPLE.format(digest=load_rules().digest))
    (tmp_path / "test_lacking.py").write_text("import a_compiled_package")
    gpu_check.prepare_packs(tmp_path / "bundle")
    monkeypatch.setattr(gpu_check, "present", lambda module: module != "pydantic")
    monkeypatch.setattr(gpu_check, "KERNELS", "print('not asked')")
    assert gpu_check.run_tests(sorted(tmp_path.glob("test_*.py")), tmp_path / "bundle") == 1
    table = " ".join(capsys.readouterr().out.split())
    assert "test_pack 1 passed" in table
    assert "test_own_rules 1 skipped its rules are not in the bundle" in table
    assert "test_broken 2 FAILED ValueError: wrong answer" in table
    assert "1 skipped needs a_compiled_package" in table


def test_a_stale_bundle_is_not_used(tmp_path, monkeypatch):
    gpu_check.prepare_packs(tmp_path)
    (tmp_path / "packs.source").write_text("older rules")
    monkeypatch.setattr(gpu_check, "present", lambda module: False)
    assert "no up-to-date bundle" in gpu_check.link_package(tmp_path / "view", tmp_path)
