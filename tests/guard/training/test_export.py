"""Weights written for use without the guard."""

import json

import pytest
import torch

import fp8guard
from fp8guard.cli.main import main
from tests.support.toys import Toy, differing


def test_exported_weights_load_into_a_plain_model(tmp_path, capsys):
    safetensors = pytest.importorskip("safetensors.torch")

    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
        model[2].weight = model[0].weight
        model.register_buffer("cache", torch.ones(1), persistent=False)
        return model.bfloat16()

    model, run_dir, file = build(), tmp_path / "run", tmp_path / "out/model.safetensors"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fp8guard.attach(model, optimizer, None, run_dir, checkpoint_every=5, expect_fp8=False) as guard:
        assert main(["export", str(run_dir), "-o", str(file)]) == 2
        (loss := model(torch.randn(8, 4).bfloat16()).sum()).backward()
        guard.step(loss)
        guard.export(tmp_path / "live.pt")
        with pytest.raises(fp8guard.GuardError, match="Is a directory"):
            guard.export(tmp_path)
    assert "has no checkpoint" in capsys.readouterr().err
    assert main(["export", str(run_dir), "-o", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 1
    for weights in (safetensors.load_file(file), torch.load(tmp_path / "live.pt", weights_only=True)):
        assert differing(model.state_dict(), weights) == []
        build().load_state_dict(weights)


@pytest.mark.te
def test_weights_that_are_kept_in_fp8_are_resumed_and_exported(attach, run_dir, tmp_path, capsys):
    import transformer_engine.pytorch as te

    def start(seed):
        with (getattr(te, "quantized_model_init", None) or te.fp8_model_init)():
            return Toy(seed)

    toy = start(0)
    toy.optimizer = torch.optim.SGD(toy.model.head.parameters(), 0.1)
    with attach(toy, checkpoint_every=9) as guard:
        toy.guarded(guard, 2)
        guard.export(tmp_path / "live.pt")
    expected = toy.model.first.weight.dequantize()
    assert torch.equal(torch.load(tmp_path / "live.pt")["first.weight"], expected)
    assert main(["export", str(run_dir), "-o", str(tmp_path / "saved.pt")]) == 2
    assert "guard.export(path)" in capsys.readouterr().err
    toy = start(1)
    toy.optimizer = torch.optim.SGD(toy.model.head.parameters(), 0.1)
    attach(toy).resume()
    assert torch.equal(toy.model.first.weight.dequantize(), expected)
