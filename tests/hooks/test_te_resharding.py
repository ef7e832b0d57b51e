import pytest
import torch

from fp8guard.hooks.te.scales import ScaleState
from tests.support.toys import DelayedScaling, autocast, te


def run(experts):
    with autocast(DelayedScaling(amax_history_len=4)):
        output = experts(torch.randn(16 * experts.num_gemms, 16), [16] * experts.num_gemms)
    output.sum().backward()


@pytest.mark.parametrize("has_run", [False, True])
def test_scales_saved_for_another_number_of_experts_are_left_out(has_run):
    four, two = (te.GroupedLinear(count, 16, 16, device="cpu") for count in (4, 2))
    run(four)
    if has_run:
        run(two)
    state, saved = ScaleState({"experts": two}), ScaleState({"experts": four}).tensors()
    state.restore({name: torch.full_like(tensor, 1e9) for name, tensor in saved.items()})
    run(two)
    history = state.tensors()["experts.scaling_fwd.amax_history"]

    assert history.shape == (4, 6) and 0 < history.max() < 100
