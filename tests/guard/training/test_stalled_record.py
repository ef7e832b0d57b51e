"""A real guard goes on training, and intervening, while its run directory does not answer."""

import logging

import torch

import fp8guard
from fp8guard.record import RunReader, journal
from tests.guard.record.stalls import stalled


def test_training_and_interventions_go_on_and_the_record_catches_up(tmp_path, monkeypatch, caplog):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    (rules := tmp_path / "rules.yaml").write_text(
        "rules:\n  - {name: note, when: step == 1, action: alert}\n"
        "  - {name: drop, when: step >= 3 and step <= 5, action: skip}\n"
    )
    guard = fp8guard.attach(model, optimizer, run_dir=tmp_path / "run", rules=rules, expect_fp8=False)
    updated = []
    with caplog.at_level(logging.WARNING, "fp8guard"), stalled(monkeypatch, journal, "append_lines"):
        for _ in range(8):
            loss = model(torch.ones(4)).square().mean()
            loss.backward()
            updated.append(guard.step(loss).updated)
        assert RunReader(tmp_path / "run").incidents() == []
    guard.close()
    assert updated == [True] * 3 + [False] * 3 + [True] * 2
    reader = RunReader(tmp_path / "run")
    acts = [(event["step"], event["action"]) for event in reader.events() if event["action"]]
    assert acts == [(1, "alert"), (3, "skip"), (4, "skip"), (5, "skip")]
    assert reader.step_range() == range(8)
    assert caplog.text.count("does not answer") == 1
