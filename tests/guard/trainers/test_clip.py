"""The default pack clips a head that runs away, inside each trainer's own loop."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.toys import WIDTH, Net, interventions
from tests.support.trainers import torchtitan  # noqa: F401
from tests.support.trainers.task import Task

HEAD = WIDTH // 2


class Attention(torch.nn.Module):
    """Over the rows of a batch. Its result is scaled down, so that the loss shows nothing."""

    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, -1, 3, 2, HEAD).permute(2, 0, 3, 1, 4)
        return 1e-3 * F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("trainer", ["huggingface", "lightning", "accelerate", "torchtitan"])
def test_a_head_that_runs_away_is_brought_back(runs, monkeypatch):
    build, forward = Net.__init__, Task.forward

    def with_attention(net):
        build(net)
        net.attention = Attention()

    def through_attention(task, x, labels, index, input_ids=None):
        if int(index) == 6 and 6 not in task.losses:
            task.attention.qkv.weight.data[:HEAD] *= 400
        return forward(task, x + task.attention(x), labels, index)

    monkeypatch.setattr(Net, "__init__", with_attention)
    monkeypatch.setattr(Task, "forward", through_attention)
    weight = runs.train(14).state["attention.qkv.weight"]

    queries, keys = (torch.randn(64, WIDTH) @ weight[at : at + HEAD].T for at in (0, WIDTH))
    assert 20 < (queries @ keys.T).abs().max() / HEAD**0.5 < 100
    assert [action for *_, action in interventions(runs.run_dir) if action != "alert"] == ["clip-attention"]
