"""Record what Transformer Engine's kernels give for fixed inputs, to pin the reference kernels to a GPU's.

python -m scripts.gpu.golden tests/fixtures/h100.pt    # on an H100, with a compiled Transformer Engine
"""

import argparse

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

WIDTH = 128
RECIPES = {
    "delayed": lambda: recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling,
    "block": recipe.Float8BlockScaling,
}
_COMMON = {"bias": False, "params_dtype": torch.bfloat16}
LAYERS = {
    "linear": lambda: te.Linear(WIDTH, WIDTH, **_COMMON),
    "mlp": lambda: te.LayerNormMLP(WIDTH, WIDTH, normalization="RMSNorm", activation="swiglu", **_COMMON),
}


def extract(tensor):
    """Every 17th element of a matrix, which meets all rows and columns. Scales and histories stay whole."""
    return tensor.detach().flatten()[:: 17 if tensor.numel() >= WIDTH**2 else 1].cpu().clone()


def measure(recipe_name, layer_name):
    """The last of three steps. Its input is 30 times as large, so that a delayed scale clips it."""
    layer, casts, random = LAYERS[layer_name](), RECIPES[recipe_name](), torch.Generator().manual_seed(0)
    weights = [weight for weight in layer.parameters() if weight.ndim == 2]

    def draw(size):
        return (size * torch.randn(WIDTH, WIDTH, generator=random)).bfloat16().to(weights[0].device)

    for weight in weights:
        weight.data.copy_(torch.randn(weight.shape, generator=random) / 16)
    for size in (1, 1, 30):
        x = draw(size).requires_grad_()
        layer.zero_grad()
        with te.autocast(recipe=casts):
            y = layer(x)
        y.backward(draw(1e-3))
    found = {"output": y, "input_grad": x.grad, "weight_grad": weights[0].grad}
    if recipe_name == "delayed":
        for way in ("scaling_fwd", "scaling_bwd"):
            found |= {
                f"{way}_{what}": getattr(layer.fp8_meta[way], what) for what in ("scale", "amax_history")
            }
    return {f"{recipe_name}/{layer_name}/{key}": extract(value) for key, value in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path, found = parser.parse_args().path, {}
    for recipe_name in RECIPES:
        for layer_name in LAYERS:
            found |= measure(recipe_name, layer_name)
    torch.save(found, path)


if __name__ == "__main__":
    main()
