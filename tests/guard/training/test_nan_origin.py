"""A NaN is laid to the layer that made it, and not to the next one."""

import math

import pytest
import torch
import transformer_engine.pytorch as te

from tests.support.recipes import Stack, te_recipe
from tests.support.toys import WIDTH, Toy, journal


def located(attach, toy, layer, steps):
    guard = attach(toy)
    toy.guarded(guard, 3)
    with toy.model.get_submodule(layer).register_forward_hook(lambda _, args, output: output * math.nan):
        toy.guarded(guard, steps)
    return [event for event in journal(guard.run_dir) if event["action"] == "skip"]


@pytest.mark.parametrize("layer", ["blocks.0.up", "blocks.0.down"])
def test_the_first_step_names_it_under_delayed_scaling(attach, layer):
    (event,) = located(attach, Toy(model=lambda: Stack(te.Linear)), layer, 1)
    assert event["first_bad_layer"] == layer and f"the output of {layer}" in event["message"]


def test_a_layer_that_merely_had_its_turn_is_not_named(attach):
    toy = Toy(recipe=te_recipe("current"), model=lambda: Stack(te.Linear))
    assert [each.get("first_bad_layer") for each in located(attach, toy, "blocks.0.up", 2)] == [
        None,
        "blocks.0.up",
    ]


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (te.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x) * self.up(x))


def test_of_layers_that_share_an_input_neither_is_singled_out(attach):
    toy = Toy(model=lambda: torch.nn.Sequential(Gated(), torch.nn.Linear(WIDTH, 8)))
    (event,) = located(attach, toy, "0.gate", 1)
    assert event["first_bad_layer"] == "0" and "the output of 0.gate or 0.up" in event["message"]
