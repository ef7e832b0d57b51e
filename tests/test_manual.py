"""The programs, rule files and commands that the manual shows must run, and its links must lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.cli.main import build_parser, main
from fp8guard.rules import parse_rules
from scripts import reference

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SHORTER = {
    ", port=9488": "",
    "range(20)": "range(3)",
    "step == 8": "step == 2",
    "run.validation_loss(), ": "",
    "epochs=3": "epochs=1",
    "step=50": "step=1",
    "(100,": "(2,",
    "run.batch()": "run.batch()[:1]",
    '("gloo")': '("gloo", store=dist.HashStore(), rank=0, world_size=1)',
}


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


def given_names(code):
    """What a fragment takes for granted. A whole program gets nothing."""
    if re.search(r"(?m)^(model|run) = (?!RunReader)", code):
        return {}
    model, batches = Model(16, 16), torch.randn(2, 32, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def compute_loss(batch):
        with te.autocast():
            return model(batch)

    names = {"torch": torch, "fp8guard": fp8guard, "loader": batches, "compute_loss": compute_loss}
    names |= {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if "attach(" not in code:
        names["guard"] = fp8guard.attach(model, optimizer, run_dir="runs/a")
        (loss := compute_loss(batches[0])).backward()
        names["guard"].step(loss)
        names["loss"] = compute_loss(batches[1])
        names["loss"].backward()
    return names


@pytest.mark.parametrize("code", blocks("python"))
def test_each_program_runs(code, tmp_path, monkeypatch):
    """Shortened, and on one rank. Other tests cover the daemon, long runs and several ranks."""
    monkeypatch.chdir(tmp_path)
    for long, short in SHORTER.items():
        code = code.replace(long, short)
    names = given_names(code)
    try:
        exec(code, names)
    finally:
        guard = names.get("guard")
        guard and guard.close()
    assert guard.steps > 0 if guard else (tmp_path / "plan" / "audit.json").exists()


@pytest.mark.parametrize("text", blocks("yaml"))
def test_each_rule_file_loads(text):
    if re.match(r"(#.*\n)?(tests|escalate):", text):
        pytest.skip("no rule file")
    assert not parse_rules(
        "rules:\n" + text if text.startswith("- ") else "extends: default\n" * ("extends" not in text) + text
    ).warnings


def test_the_rule_test_passes_on_the_rule_file(tmp_path):
    for text in re.findall(r"```yaml\n(# rules.*?)```", PAGES["writing-rules.md"], re.DOTALL):
        (tmp_path / text.split()[1]).write_text(text)
    assert main(["rules", "test", str(tmp_path / "rules.yaml")]) == 0


def test_each_command_is_understood():
    lines = [line for block in blocks("sh") for line in re.findall(r"(?m)^fp8guard (.*)", block.values[0])]
    assert len(lines) > 15
    for line in lines:
        words = shlex.split(re.split(r" [|>&#\\]", line)[0], comments=True)
        assert build_parser().parse_args(words).handler, line


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in reference.rendered().items() if path.read_text("utf-8") != text]
    assert stale == [], "run: make reference"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert [name for name in PAGES if name != "README.md" and f"(docs/{name}" not in PAGES["README.md"]] == []
