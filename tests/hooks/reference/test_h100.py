"""The reference kernels against what TE 2.21's own gave on an H100. `scripts/gpu/golden.py` records that."""

from pathlib import Path

import pytest
import torch

from fp8guard.hooks import reference
from fp8guard.hooks.reference.formats import TE_VERSION
from scripts.gpu import golden

pytestmark = pytest.mark.skipif(
    not reference.install() or TE_VERSION < (2, 21), reason="needs the reference kernels under TE 2.21"
)
# An H100 keeps fewer bits than FP32 while it sums FP8 products. In an MLP, the next cast enlarges that.
MOST_ERROR = {"linear": 0.002, "mlp": 0.012}
LEAST_EQUAL = {"linear": 0.93, "mlp": 0.65}


@pytest.mark.parametrize("layer", golden.LAYERS)
@pytest.mark.parametrize("recipe", golden.RECIPES)
def test_results_match_the_h100s(recipe, layer):
    recorded = torch.load(Path(__file__).parents[2] / "fixtures" / "h100.pt")
    for name, value in golden.measure(recipe, layer).items():
        ours, real = value.float(), recorded[name].float()
        if "scaling" in name:
            torch.testing.assert_close(ours, real, rtol=1e-5, atol=0, msg=name)
        else:
            assert (ours - real).norm() / real.norm() < MOST_ERROR[layer], name
            assert (ours == real).float().mean() > LEAST_EQUAL[layer], name
