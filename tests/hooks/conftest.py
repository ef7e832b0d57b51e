import pytest
import torch

from fp8guard.hooks.layers import Fp8Layers


@pytest.fixture
def watching():
    """Watch a model. Any warning fails the test, unless it passes a `warn` of its own."""
    watches = []

    def start(model, warn=pytest.fail):
        watches.append(Fp8Layers(model, warn))
        return watches[-1]

    torch.manual_seed(0)
    yield start
    for watch in watches:
        watch.close()
