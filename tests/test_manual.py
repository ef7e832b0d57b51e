"""The programs, rule files and commands that the manual shows must run."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te
from torchdata.stateful_dataloader import StatefulDataLoader
from transformer_engine.common.recipe import DelayedScaling

import fp8guard
from fp8guard.cli.main import build_parser, main
from fp8guard.rules import parse_rules

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(language):
    found = {name: re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
    return [
        pytest.param(text, id=f"{name}-{at}")
        for name, texts in found.items()
        for at, text in enumerate(texts)
    ]


class Model(te.Linear):
    def forward(self, batch):
        return super().forward(batch).square().mean()


@pytest.mark.parametrize("code", blocks("python"))
def test_each_program_runs(code, tmp_path, monkeypatch):
    """With what the page takes for granted. Other tests cover the daemon, the trackers and long runs."""
    monkeypatch.chdir(tmp_path)
    code = (
        re.sub(r", port=\d+|, trackers=\[.*?\]", "", code)
        .replace("step=50", "step=2")
        .replace("(100,", "(8,")
    )
    model, recipe, dataset = Model(16, 16), DelayedScaling(), torch.randn(64, 16)
    optimizer = torch.optim.AdamW(model.parameters())

    def compute_loss(batch):
        with te.autocast(recipe=recipe):
            return model(batch)

    names = {
        **{"fp8guard": fp8guard, "te": te, "StatefulDataLoader": StatefulDataLoader, "recipe": recipe},
        **{
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        },
        **{"dataset": dataset, "loader": dataset.split(32), "batch": dataset, "compute_loss": compute_loss},
    }
    if "attach(" not in code:
        names["guard"] = fp8guard.attach(model, optimizer, run_dir="runs/a")
        for finished in (True, False):
            (loss := compute_loss(dataset)).backward()
            names["loss"] = loss
            finished and names["guard"].step(loss)
    try:
        exec(code, names)
    finally:
        guard = names.get("guard")
        guard and guard.close()
    assert (guard.steps > 0) == ("guard = fp8guard.attach(model, optimizer, name" not in code)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_each_rule_file_loads(text):
    if re.match(r"(#.*\n)?(apiVersion|tests|escalate):", text):
        pytest.skip("no rule file")
    assert not parse_rules(
        "rules:\n" + text if text.startswith("- ") else "extends: default\n" * ("extends" not in text) + text
    ).warnings


def test_the_rule_test_passes_on_the_rule_file(tmp_path):
    for text in re.findall(r"```yaml\n(# rules.*?)```", PAGES["rules.md"], re.DOTALL):
        (tmp_path / text.split()[1]).write_text(text)
    assert main(["rules", "test", str(tmp_path / "rules.yaml")]) == 0


def test_each_command_is_understood():
    lines = [line for text in PAGES.values() for line in re.findall(r"(?m)^ *fp8guard ([a-z][^[\n]*)$", text)]
    assert len(lines) > 15
    for line in lines:
        words = shlex.split(re.split(r" [|>&#\\]", line)[0], comments=True)
        assert build_parser().parse_args(words).handler, line
