import json
import math
import sys
import urllib.request
from types import SimpleNamespace

import pytest
import torch

from fp8guard import demo
from fp8guard.cli.commands import demo as command
from fp8guard.cli.main import main

demo.prepare()

from fp8guard.demo import faults, show, text  # noqa: E402
from fp8guard.demo.model import LAYERS  # noqa: E402
from fp8guard.demo.training import ClipAndSkip, Run, SigmaSkip  # noqa: E402


def trained(steps, *injected, seed=0):
    run = Run(seed, injected)
    run.train(steps, ClipAndSkip(run))
    return run


def scales(run, direction):
    layers = (run.model.get_submodule(name) for name in LAYERS)
    return torch.stack([layer.fp8_meta[f"scaling_{direction}"].scale[0] for layer in layers])


@pytest.fixture(scope="module")
def healthy():
    return trained(4)


def test_a_run_repeats_exactly_and_depends_on_its_seed(healthy):
    assert torch.equal(trained(4).model.head.weight, healthy.model.head.weight)
    assert not torch.equal(text.training_batch(0, 1), text.training_batch(1, 1))


def test_poison_shrinks_the_scales_of_the_chosen_layers_only(healthy):
    run = trained(4, faults.ActivationPoison(step=3, layers=LAYERS[-1:], size=1e5))
    assert (scales(run, "fwd") < scales(healthy, "fwd") / 1e4).tolist() == [False] * 7 + [True]
    run = trained(4, faults.GradientPoison(step=2))
    assert (scales(run, "bwd") < scales(healthy, "bwd") / 1e9)[1::2].all()  # saturation shields the others


def test_a_frozen_scale_ignores_the_growth():
    run = trained(2, faults.FrozenScale(step=2))
    before = scales(run, "fwd")
    run.train(4, ClipAndSkip(run))
    assert torch.equal(scales(run, "fwd"), before)


def test_the_outlier_channel_harms_only_fp8():
    run = trained(4)
    exact, rounded = run.model(run.batch()), run.loss(run.batch())
    faults.OutlierChannel(step=4).before_step(run)
    assert run.model(run.batch()) == exact
    run.loss(run.batch())
    assert run.loss(run.batch()) > rounded + 0.01


@pytest.mark.parametrize("fault", [faults.WeightFlip, faults.AdamSign])
def test_corruption_reaches_the_chosen_weight(fault):
    run = trained(3, fault(step=2, layers=LAYERS[:1]))
    assert [not run.model.get_submodule(name).weight.abs().max() < 1e6 for name in LAYERS] == [True] + [
        False
    ] * 7


def test_the_lr_burst_ends():
    run, rates = Run(faults=[faults.LrBurst(step=1, size=30, steps=2)], lr=1), []
    run.train(4, lambda _: rates.append(run.optimizer.param_groups[0]["lr"]))
    assert rates == [1, 30, 30, 1]


def test_the_sigma_skip_drops_outliers_of_either_signal():
    skip = SigmaSkip(None)
    assert all(skip.accepts(2 + step % 2 / 10, 1 + step % 3 / 10) for step in range(128))
    assert [skip.accepts(*pair) for pair in ((2.2, 1), (9, 1), (2, 9), (math.nan, 1))] == [
        True,
        False,
        False,
        False,
    ]


def check_demo(capsys, *arguments):
    assert main(["demo", "--json", *arguments]) == 0
    output, console = capsys.readouterr()
    result = json.loads(output)
    assert "injected" in console
    assert {"rescale", "bf16", "rollback"} <= {name for one in result["incidents"] for name in one["actions"]}
    assert set(result["bf16_layers"]) == set(faults.OutlierChannel.layers)
    assert result["validation_loss"]["guarded"] < result["validation_loss"]["unguarded"] - 0.15
    collapse = result["collapse"]
    assert {"rollback", "lr"} <= {name for one in collapse["incidents"] for name in one["actions"]}
    assert collapse["validation_loss"]["guarded"] < collapse["validation_loss"]["unguarded"] / 2
    stall = result["stall"]
    assert "clip-attention" in {name for one in stall["incidents"] for name in one["actions"]}
    assert stall["validation_loss"]["guarded"] < stall["validation_loss"]["unguarded"] - 0.1
    return result


def test_the_demo_cures_its_faults_beside_an_earlier_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    result = check_demo(capsys)
    assert result["run_dir"] == "runs/demo-2" and (tmp_path / "runs/demo-2/events.jsonl").exists()


@pytest.mark.gpu
def test_the_demo_cures_its_faults_on_the_gpu(tmp_path, capsys):
    assert check_demo(capsys, "--run-dir", str(tmp_path))["steps"] == show.STEPS


def test_without_the_extra_the_demo_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    assert main(["demo"]) == 2
    assert "pip install 'fp8guard[demo]'" in capsys.readouterr().err


def test_serve_keeps_the_run_visible_until_ctrl_c(tmp_path, monkeypatch, capsys):
    seen = []

    def look_then_interrupt(seconds):
        output, console = capsys.readouterr()
        url = console.partition("Still serving at ")[2].partition(". Press")[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        seen.extend([output, direct.open(f"{url.rstrip('/')}/metrics", timeout=60).read().decode()])
        raise KeyboardInterrupt

    monkeypatch.setattr(show, "STEPS", 2)
    monkeypatch.setattr(show.collapse, "STEPS", 2)
    monkeypatch.setattr(show.stall, "STEPS", 2)
    monkeypatch.setattr(command, "time", SimpleNamespace(sleep=look_then_interrupt))
    assert main(["demo", "--run-dir", str(tmp_path / "run"), "--serve", "--port", "0"]) == 0
    assert "Validation loss" in seen[0] and "fp8guard_" in seen[1]
    assert seen[0].endswith(f"Report: {tmp_path / 'run' / 'report.html'}\n")
    assert (tmp_path / "run" / "report.html").read_text(encoding="utf-8").startswith("<!doctype html>")
