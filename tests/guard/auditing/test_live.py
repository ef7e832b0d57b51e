"""Audits on several ranks, and beside a guard."""

import functools
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8guard
from fp8guard.auditing import Plan
from fp8guard.cli.main import main
from tests.support import parallel
from tests.support.processes import run_ranks
from tests.support.recipes import te_recipe, toy_of
from tests.support.toys import Toy, differing, interventions, journal


def commanded(toy, guard, *arguments, replay=True):
    """Train until `fp8guard ctl` has its answer. Returns its exit code."""
    while not (guard.run_dir / "inbox" / "listener.json").exists():
        time.sleep(0.01)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(main, ["ctl", str(guard.run_dir), *map(str, arguments)])
        while not sent.done():
            toy.guarded(guard, 1, replay)
            time.sleep(0.05)
        return sent.result()


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4", "rowwise"])
def test_ctl_audits_a_live_run_and_changes_nothing(recipe, tmp_path, capsys):
    toy = toy_of(recipe)
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path / "run", clip_grad_norm=1.0) as guard:
        toy.guarded(guard, 2, replay=True)
        assert commanded(toy, guard, "audit", "--budget", 0.5, "--json", "-o", tmp_path / "plan") == 0
        direct = fp8guard.audit(toy.model, toy.loss)
        decisions = toy.guarded(guard, 3, replay=True)
    plan = json.loads(capsys.readouterr().out)["plan"]
    assert len(Plan.from_dict(plan).keep) == (2 if recipe == "nvfp4" else 0)
    assert plan == json.loads((tmp_path / "plan" / "audit.json").read_text())
    recorded = [event["plan"] for event in journal(tmp_path / "run") if event.get("kind") == "audit"]
    assert recorded == [plan, direct.to_dict()]
    assert not interventions(tmp_path / "run") and decisions[-1].signals["fp8_layers"] == 4
    state, twin = toy.state(), toy_of(recipe)
    twin.plain(toy.step)
    assert not differing(state, twin.state())


def test_ctl_prints_the_table_or_why_it_cannot(tmp_path, capsys):
    toy = toy_of("nvfp4")
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path) as guard:
        assert commanded(toy, guard, "audit", replay=False) == 1
        assert "Pass replay=" in capsys.readouterr().out
        assert commanded(toy, guard, "bf16", "blocks.0.up") == 0
        assert commanded(toy, guard, "audit", "--budget", 0.4) == 0
        text = capsys.readouterr().out
        assert "Keep 1 of 3 layers" in text and "Not scored: blocks.0.up" in text
        toy.guarded(guard, 1)
        assert not toy.model.blocks[0].up.fp8 and toy.model.blocks[0].down.fp8
        with pytest.raises(fp8guard.GuardError, match="Audit the model that you attached"):
            fp8guard.audit(toy.model.blocks, toy.loss)
    assert main(["ctl", str(tmp_path), "audit", "--budget", "15"]) == 2


def test_a_replay_that_fails_does_not_end_the_run(tmp_path, capsys):
    class Failing(Toy):
        def guarded(self, guard, *_):
            assert guard.step(self.backward(), replay=lambda: self.loss().item() / 0).updated

    toy = Failing()
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path) as guard:
        assert commanded(toy, guard, "audit") == 1
        toy.guarded(guard)
    assert "ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@pytest.mark.parametrize("layout", parallel.LAYOUTS)
def test_all_ranks_get_one_plan(layout, recipe):
    if (layout, recipe) == (parallel.TensorParallel, "nvfp4"):
        recipe = "current"  # gloo cannot gather NVFP4

    def train(rank):
        weights = []
        for audited in (True, False):
            trainer = layout(rank, te_recipe(recipe))
            if audited:
                plan = fp8guard.audit(trainer.model, lambda: trainer.run(0), budget=0.6)  # noqa: B023
            trainer.plain(2)
            weights.append(trainer.weights())
        return plan.to_dict(), differing(*weights)

    first, second = run_ranks(2, train)
    plan, changed = first
    assert first == second and not changed and not plan["unscored"]
    assert plan["verdict"] == ("plan" if recipe == "nvfp4" else "no_gap")
    assert len(plan["layers"]) == {parallel.Pipeline: 4, parallel.ExpertParallel: 5}.get(layout, 2)


def test_ranks_that_disagree_are_told():
    def audit(rank):
        trainer = parallel.DataParallel(rank)
        with pytest.raises(fp8guard.GuardError, match="Give all the same"):
            fp8guard.audit(trainer.model, [lambda: trainer.loss(0)] * (1 + rank))

    run_ranks(2, audit)


@pytest.mark.parametrize("layout", [parallel.DataParallel, parallel.FullySharded])
def test_a_rank_that_runs_out_of_memory_strands_no_other(layout):
    def train(rank):
        weights = []
        for audited in (True, False):
            trainer, calls = layout(rank), itertools.count()
            trainer.plain(2)

            def run_out(*_, calls=calls):
                if rank == 1 and next(calls) == 1:  # the scoring pass
                    raise torch.OutOfMemoryError("no room")

            if audited:
                with (
                    trainer.net.head.register_forward_hook(run_out),
                    pytest.raises(Exception, match="no room"),
                ):
                    fp8guard.audit(trainer.model, functools.partial(trainer.loss, 0))
            trainer.plain(2)
            weights.append(trainer.weights())
        return differing(*weights)

    assert run_ranks(2, train, group_timeout=20) == [[], []]


def test_a_layer_in_a_safer_recipe_is_scored_in_that_recipe(tmp_path, capsys):
    toy = toy_of("nvfp4")
    with fp8guard.attach(toy.model, toy.optimizer, run_dir=tmp_path) as guard:
        toy.guarded(guard, 1)
        assert commanded(toy, guard, "recipe", "blocks.0.down") == 0
        last = fp8guard.audit(toy.model, toy.loss).layers[-1]
    assert last.name == "blocks.0.down" and 0 < last.harm < 0.06
