"""Every recipe without a stored scale: as a toy to train, and as one layer to read."""

import contextlib

import pytest
import torch
import transformer_engine.pytorch as te
from torchao.float8 import CastConfig, Float8LinearConfig, convert_to_float8_training
from transformer_engine.common import recipe as te_recipes

from tests.support.toys import WIDTH, Toy, autocast

TE_RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
TE_DYNAMIC = ["current", "block", "mxfp8", "nvfp4"]
TORCHAO = ["tensorwise", "rowwise"]
DYNAMIC = TE_DYNAMIC + TORCHAO


def te_recipe(name, **options):
    if not hasattr(te_recipes, TE_RECIPES[name]):
        pytest.skip(f"this Transformer Engine has no {name}")
    return getattr(te_recipes, TE_RECIPES[name])(**options)


def torchao_config(name, emulate=True, **options):
    if name == "fnuz":
        e4m3, e5m2 = (CastConfig(target_dtype=t) for t in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz))
        options |= {"cast_config_input": e4m3, "cast_config_weight": e4m3, "cast_config_grad_output": e5m2}
        return Float8LinearConfig(emulate=emulate, **options)
    return Float8LinearConfig(
        **vars(Float8LinearConfig.from_recipe_name(name)) | {"emulate": emulate, **options}
    )


def converted(model, name="tensorwise", **options):
    return convert_to_float8_training(
        model, config=torchao_config(name, **options), module_filter_fn=lambda _, path: path != "head"
    )


def fp8_weights(recipe):
    return (getattr(te, "quantized_model_init", None) or te.fp8_model_init)(recipe=recipe)


class Block(torch.nn.Module):
    def __init__(self, linear=torch.nn.Linear):
        super().__init__()
        self.up, self.down = linear(WIDTH, 2 * WIDTH), linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(torch.nn.functional.gelu(self.up(x)))


class Stack(torch.nn.Module):
    def __init__(self, linear=torch.nn.Linear, depth=2):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(Block(linear) for _ in range(depth)))
        self.dropout = torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(WIDTH, 8, device=self.blocks[0].up.weight.device)

    def forward(self, x):
        return self.head(self.dropout(self.blocks(x)))


def toy_of(name, depth=2):
    if name in TE_RECIPES:
        return Toy(recipe=te_recipe(name), model=lambda: Stack(te.Linear, depth))
    return Toy(model=lambda: converted(Stack(depth=depth), name))


def layer_of(name, width, height=None):
    """A linear layer without a bias, and the context to call it in."""
    if name in TE_RECIPES:
        recipe = te_recipe(name)
        return te.Linear(width, height or width, bias=False), lambda: autocast(recipe)
    return converted(torch.nn.Linear(width, height or width, bias=False), name), contextlib.nullcontext


def plant_outlier(layer, size, rows=slice(None)):
    """From now on an input channel, which the layer's weight ignores, holds `size`."""

    def plant(module, args):
        with torch.no_grad():
            module.weight[:, 0] = 0
        x = args[0].clone()
        x[rows, 0] = size
        return (x,)

    return layer.register_forward_pre_hook(plant)
