"""The `recipe` action: probation, rollback, restart, ranks, operators and the late-switch pack."""

import copy

import pytest
import torch
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.cli.main import main
from fp8guard.record import RunReader
from fp8guard.record.precision import PrecisionSpan
from fp8guard.rules import RuleError, load_rules, parse_rules
from tests.support.processes import run_ranks
from tests.support.recipes import Stack, fp8_weights, plant_outlier, te_recipe, toy_of
from tests.support.toys import Toy, autocast, differing, interventions, journal

pytestmark = pytest.mark.te
UP, DOWN = "blocks.0.up", "blocks.0.down"


def rules(*texts):
    return "rules:\n" + "".join(f"  - {{name: r{at}, {text}}}\n" for at, text in enumerate(texts))


def losses(toy, guard, batches):
    return [guard.step(toy.backward(index)).signals["loss"] for index in batches]


def test_the_late_switch_pack_trains_as_a_loop_that_changes_its_own_recipe(attach, run_dir):
    plain = toy_of("nvfp4", depth=1)
    plain.plain(10)
    plain.recipe = te_recipe("mxfp8")
    plain.plain(5)
    expected, toy = plain.state(), toy_of("nvfp4", depth=1)
    guard = attach(toy, "extends: nvfp4-late-switch\nlet: {total_steps: 10}")
    decisions = toy.guarded(guard, 15, replay=True)
    assert differing(toy.state(), expected) == []
    assert interventions(run_dir) == [(9, "late-switch", "recipe")]
    assert guard.recipes == {UP: "mxfp8", DOWN: "mxfp8"} and guard.bf16_layers == []
    assert {decision.signals["fp8_layers"] for decision in decisions} == {2}


def test_block_scaling_cures_an_outlier_and_each_failed_probation_doubles_the_stay(attach, run_dir):
    toy = toy_of("current", depth=1)
    plant_outlier(toy.model.blocks[0].up, 1e7, rows=0)
    guard = attach(toy, rules("when: underflow_fraction > 0.6, action: recipe, recipe: {steps: 3}"))
    toy.guarded(guard, 12)
    guard.close()
    actions = [(step, action) for step, _, action in interventions(run_dir)]
    there, back = "recipe", "restore-recipe"
    assert actions == [(0, there), (3, back), (4, there), (10, back), (11, there)]
    spans = [(0, 3), (4, 10), (11, None)]
    assert RunReader(run_dir).precision() == [PrecisionSpan(UP, *span, "block") for span in spans]


def test_a_layer_returns_from_bf16_to_its_safer_recipe(attach, run_dir):
    toy = toy_of("delayed", depth=1)
    text = rules(
        "when: step == 1, action: bf16, bf16: {steps: 3}, layers: '*.up'",
        "when: step == 2, action: recipe, recipe: {to: MXFP8, steps: never}",
        "when: step == 6, action: restore-recipe",
    )
    guard = attach(toy, "extends: default\n" + text)
    assert [d.signals["fp8_layers"] for d in toy.guarded(guard, 12)] == [2, 2, 1, 1, 1] + [2] * 7
    guard.close()
    assert [action for *_, action in interventions(run_dir)] == ["bf16", "recipe", "fp8", "restore-recipe"]
    assert RunReader(run_dir).precision() == [
        PrecisionSpan(UP, 1, 4),
        PrecisionSpan(DOWN, 2, 6, "mxfp8"),
        PrecisionSpan(UP, 4, 6, "mxfp8"),
    ]


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_a_move_outlasts_a_rollback_and_a_restart_and_ends_on_time(attach, run_dir, name):
    text = rules("when: step == 1, action: recipe, recipe: {steps: 10}, layers: '*.up'")
    toy = toy_of(name, depth=1)
    guard = attach(toy, text)
    guard.snapshot()
    toy.guarded(guard, 3)
    moved, runs = guard.recipes, []
    for _ in range(2):
        guard.rollback()
        runs.append(losses(toy, guard, range(2)))
    assert runs[0] == runs[1] and guard.recipes == moved != {}
    saved = copy.deepcopy(
        (toy.learned(), toy.optimizer.state_dict(), guard.state_dict(), torch.get_rng_state())
    )
    expected = losses(toy, guard, range(8))
    guard.close()

    toy = toy_of(name, depth=1)
    guard = attach(toy, text)
    toy.model.load_state_dict(saved[0], strict=False)
    toy.optimizer.load_state_dict(saved[1])
    guard.load_state_dict(saved[2])
    torch.set_rng_state(saved[3])
    assert guard.recipes == moved
    assert losses(toy, guard, range(8)) == expected and guard.recipes == {}
    assert interventions(run_dir)[-1] == (11, "r0", "restore-recipe")


def test_observing_moves_nothing(attach, run_dir):
    plain = toy_of("current", depth=1)
    plain.plain(6)
    expected, toy = plain.state(), toy_of("current", depth=1)
    guard = attach(toy, rules("when: step < 4, action: recipe, recipe: {steps: 1}"), mode="observe")
    toy.guarded(guard, 6)
    assert differing(toy.state(), expected) == [] and guard.recipes == {}
    assert interventions(run_dir) == [(0, "r0", "recipe"), (4, "r0", "restore-recipe")]


@pytest.mark.parametrize(
    ("name", "why"),
    [("mxfp8", "no recipe is safer"), ("rowwise", "no recipe is safer"), ("current", "stored")],
)
def test_a_layer_with_no_safer_recipe_escalates(attach, run_dir, name, why):
    if name == "current":
        with fp8_weights(te_recipe(name)):
            model = Stack(te.Linear, 1)
        toy = Toy(recipe=te_recipe(name), model=lambda: model)
        toy.optimizer = torch.optim.AdamW(model.head.parameters())
    else:
        toy = toy_of(name, depth=1)
    guard = attach(toy, rules("when: step == 1, action: recipe, escalate: {after: 1, within: 9, to: bf16}"))
    toy.guarded(guard, 2)
    assert interventions(run_dir) == [(1, "r0", "bf16")] and why in journal(run_dir)[-1]["message"]


def test_an_operator_moves_layers_and_returns_them(attach, run_dir, ctl, capsys):
    toy = toy_of("delayed", depth=1)
    guard = attach(toy)

    def step():
        toy.guarded(guard, 1)

    step()
    assert ctl(step, "recipe", "*.up", "--to", "current") == 0 and guard.recipes == {UP: "current"}
    assert ctl(step, "recipe", "--to", "MXFP8") == 0 and guard.recipes == {UP: "mxfp8", DOWN: "mxfp8"}
    assert "recipe mxfp8 for" in capsys.readouterr().out
    assert ctl(step, "recipe") == 1
    assert ctl(step, "restore-recipe", "*.down") == 0 and guard.recipes == {UP: "mxfp8"}
    assert main(["ctl", str(run_dir), "bf16", "--to", "block"]) == 2
    assert {rule for _, rule, _ in interventions(run_dir)} == {"operator"}


def test_ranks_move_together_and_a_rank_with_other_layers_is_not_left_waiting(tmp_path):
    """Ranks 0 and 1 hold one stage, and rank 2 another. All three reduce their amaxes together."""
    text = rules("when: amax > 1000, tensors: input, action: recipe, recipe: {steps: 2}")
    (tmp_path / "rules.yaml").write_text(text)

    def rank(number):
        torch.manual_seed(0)
        layer, recipe, moved = te.Linear(32, 32), te_recipe("delayed"), []
        model = torch.nn.ModuleDict({"late" if number == 2 else "early": layer})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        with fp8guard.attach(
            model, optimizer, rules=tmp_path / "rules.yaml", run_dir=tmp_path / "run"
        ) as guard:
            for step in range(6):
                with autocast(recipe):
                    loss = layer(torch.full((32, 32), 1e4 if (number, step) == (1, 1) else 1.0)).mean()
                loss.backward()
                guard.step(loss)
                moved.append(guard.recipes)
        return moved

    assert run_ranks(3, rank, group_timeout=20) == [[{}, *[{"early": "block"}] * 2, {}, {}, {}]] * 3


def test_the_options_survive_a_dump_and_leave_older_digests_alone():
    given = parse_rules(
        "budgets: {recipe: {limit: 3}}\n" + rules("when: loss > 1, action: recipe, recipe: {to: block}")
    )
    assert parse_rules(given.dump()) == given and "recipe" not in load_rules("default").dump()
    with pytest.raises(RuleError, match="mxfp8"):
        parse_rules(rules("when: loss > 1, action: recipe, recipe: {to: nvfp4}"))
    (warning,) = parse_rules(rules("when: loss > 1, action: bf16, recipe: {to: block}")).warnings
    assert "no `recipe` action" in str(warning)
