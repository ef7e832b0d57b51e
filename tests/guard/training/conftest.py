import pytest

import fp8guard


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
