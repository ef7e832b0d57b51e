"""Does a resume cost more with 1,000 checkpoints on record than with ten? CPU time, the least of five."""

import logging
import tempfile
import time
from pathlib import Path

import torch

from fp8guard.trainers.trainer_guard import attach_guard
from fp8guard.training.checkpoint.choice import choose
from fp8guard.training.checkpoint.folder import FOLDER, published


def measure(count: int, folder: Path) -> tuple[float, ...]:
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    (rules := folder / "rules.yaml").write_text("rules:\n  - {name: nan, when: nonfinite, action: skip}\n")
    options = {"rules": rules, "expect_fp8": False, "snapshot_every": 0, "keep_checkpoints": count}
    own, trainers = options | {"run_dir": folder / "own"}, options | {"run_dir": folder / "trainers"}
    for given in (own | {"checkpoint_every": 1}, trainers):
        with attach_guard(model, optimizer, given) as guard:
            guard.checkpoints.follow("trainer")
            for step in range(1, count + 1):
                (loss := model(torch.randn(4, 8)).square().mean()).backward()
                guard.step(loss)
                if given is trainers:
                    with guard.checkpoints.saving(latest := folder / f"{step}.pt", step):
                        torch.save(model.state_dict(), latest)
    resumes, choices, listings = [], [], []
    for _ in range(5):
        started = time.process_time()
        with attach_guard(model, optimizer, own) as guard:
            assert guard.resume() == count
            resumes.append(time.process_time() - started)
        started = time.process_time()
        assert choose(trainers, "trainer", latest).step == count
        choices.append(time.process_time() - started)
        started = time.process_time()
        assert len(published(folder / "own" / FOLDER)) == count
        listings.append(time.process_time() - started)
    return min(resumes), min(choices), min(listings)


if __name__ == "__main__":
    logging.getLogger("fp8guard").setLevel(logging.ERROR)
    print("| Checkpoints | `attach` and `resume` | Choosing a trainer's | One listing |\n|---|---|---|---|")
    for count in (10, 1000):
        with tempfile.TemporaryDirectory() as folder:
            times = measure(count, Path(folder))
        print(f"| {count:,} |", *(f"{1000 * seconds:.1f} ms |" for seconds in times), flush=True)
