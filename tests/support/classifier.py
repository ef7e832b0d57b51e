"""A plain-torch classifier that trains in milliseconds, for tests of how the guard judges the loss."""

import torch
import torch.nn.functional as F

from tests.support.toys import journal


class Classifier:
    def __init__(self, seed=0, lr=1e-2):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        self.teacher, self.seed, self.step = torch.randn(16, 8), seed, 0
        self.noise = 1.0  # of the labels: raising it makes the data harder
        self.schedule = lambda step: lr
        self.rates = {}  # that the updates really used, by step
        self.optimizer.register_step_pre_hook(self._note_rate)

    def _note_rate(self, *_):
        self.rates[self.step] = self.optimizer.param_groups[0]["lr"]

    def forward(self, x):
        return self.model(x)

    def loss(self):
        generator = torch.Generator().manual_seed(10_000 * self.seed + self.step)
        x = torch.randn(256, 16, generator=generator)
        labels = (x @ self.teacher + self.noise * torch.randn(256, 8, generator=generator)).argmax(-1)
        return F.cross_entropy(self.forward(x), labels)

    def train(self, guard, steps, replay=False):
        decisions = []
        for _ in range(steps):
            self.optimizer.param_groups[0]["lr"] = self.schedule(self.step)
            loss = self.loss()
            loss.backward()
            decisions.append(guard.step(loss, replay=self.loss if replay else None))
            self.step += 1
        return decisions

    def ruin(self):
        """Finite and of ordinary size, so that only the loss shows it."""
        self.model[2].weight.data.neg_()

    def weights(self):
        """Copies, taken in a way that no hook sees."""
        return {name: parameter.detach().clone() for name, parameter in self.model.named_parameters()}

    @property
    def updates(self):
        return int(self.optimizer.state[self.model[0].weight]["step"])


def lines(run_dir, **fields):
    return [event for event in journal(run_dir) if fields.items() <= event.items()]
