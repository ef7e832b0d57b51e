"""A model without FP8 that trains in milliseconds, for tests of what goes on around the passes."""

import torch

_TRUTH = torch.randn(16, 1, generator=torch.Generator().manual_seed(0)) / 2
QUICK = {"expect_fp8": False, "snapshot_every": 4}


def rows(index):
    generator = torch.Generator().manual_seed(index)
    x = torch.randn(64, 16, generator=generator)
    return {"x": x, "y": x @ _TRUTH + 0.5 * torch.randn(64, 1, generator=generator)}


class Regression(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(16, width), torch.nn.Linear(width, 1)

    def forward(self, x, y):
        return {"loss": (self.head(self.hidden(x).tanh()) - y).pow(2).mean()}

    def ruin(self, value=float("inf")):
        self.head.weight.data[0, 0] = value


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def loss_of(model):
    with torch.no_grad():
        return model(**rows(999))["loss"].item()
