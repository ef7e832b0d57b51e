"""Healthy training of many kinds, on tiny models. Few of their losses look like smooth pretraining.

`KINDS` maps each name to a function that builds a `Workload` from torch's global generator. Every kind learns
with plain clipping, which `healthy.py --unguarded` checks.
"""

import copy
import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

STEPS = 600
CLIP = 1.0
WORDS = 24

Loss = Callable[[], torch.Tensor]


@dataclasses.dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    # Draws a step's data, and returns a function for its loss, or one with a token count per micro-batch.
    draw: Callable[[int], Loss | list[tuple[Loss, int]]]
    # Training counts as healthy if it takes the error down to this share of what it was at the start.
    goal: float
    # Changes of the data or the objective that last. Each may cost the guard one look at older weights.
    changes: int = 0
    scheduler: lr_scheduler.LRScheduler | None = None
    # What should fall, where that is not the loss of the last step's kind of data.
    error: Loss | None = None

    def held_out_error(self):
        """The same fresh batches every time, and no effect on the generator."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(2**40)
            return sum(float((self.error or self.draw(STEPS - 1))()) for _ in range(64)) / 64

    def updates(self):
        """The optimizer's own count, which a skip holds and a rollback turns back."""
        return max((int(state.get("step", 0)) for state in self.optimizer.state.values()), default=0)


KINDS: dict[str, Callable[[], Workload]] = {}


def kind(build):
    KINDS[build.__name__.replace("_", "-")] = build
    return build


def perceptron(inputs, outputs, width=48):
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))


def adam(model, lr, **options):
    return torch.optim.AdamW(model.parameters(), lr, **options)


class Language:
    """Sources of word pairs. Each word has a few likely successors, and `choices` sets the best loss."""

    def __init__(self, sources=1):
        self.successors = torch.rand(sources * WORDS, WORDS).argsort(1)
        self.model = nn.Sequential(nn.Embedding(sources * WORDS, 32), nn.Linear(32, WORDS))

    def pairs(self, size, source=0, choices=3):
        words = torch.randint(WORDS, (size,)) + source * WORDS
        return words, self.successors[words, (torch.rand(size) * choices).long()]

    def batch(self, size=192, source=0, choices=3):
        words, targets = self.pairs(size, source, choices)
        return lambda: F.cross_entropy(self.model(words), targets)


def pretrained(steps, size):
    """A language whose model has been trained, with a rate that decays to nothing."""
    text = Language()
    optimizer = adam(text.model, 3e-2)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-2 * (1 - step / steps)
        text.batch(size)().backward()
        optimizer.step()
        optimizer.zero_grad()
    return text


class Clusters:
    """Points around one centre for each class. `spread` sets how much the classes overlap."""

    def __init__(self, classes, spread, model=None):
        self.centres, self.spread = torch.randn(classes, 12), spread
        self.model = model or perceptron(12, classes)

    def points(self, size):
        labels = torch.randint(len(self.centres), (size,))
        return self.centres[labels] + self.spread * torch.randn(size, 12), labels

    def batch(self, size):
        points, labels = self.points(size)
        return lambda: F.cross_entropy(self.model(points), labels)


# The data changes.


@kind
def harder_source():
    """Predictable text, then unseen and far less predictable text for good."""
    text = Language(sources=2)

    def draw(step):
        return text.batch(choices=2) if step < 220 else text.batch(source=1, choices=9)

    return Workload(text.model, adam(text.model, 1.5e-2), draw, goal=0.75, changes=1)


@kind
def hard_bursts():
    """Badly shuffled shards: runs of 1 to 12 batches that no model can predict."""
    text = Language(sources=2)
    starts = torch.arange(90, 540, 100) + torch.randint(40, (5,))
    lengths = torch.tensor([1, 2, 4, 7, 12])[torch.randperm(5)]
    hard = {int(start) + offset for start, n in zip(starts, lengths, strict=True) for offset in range(n)}

    def draw(step):
        return text.batch(source=1, choices=WORDS) if step in hard else text.batch()

    # Only the two longest bursts last long enough to pass for a change.
    return Workload(text.model, adam(text.model, 1e-2), draw, goal=0.4, changes=2)


@kind
def alternating_sources():
    """An easy and a hard source take turns in blocks of 75 steps."""
    text = Language(sources=2)

    def draw(step):
        return text.batch(source=1, choices=8) if step // 75 % 2 else text.batch(choices=3)

    # Only the switches to the hard source raise the loss.
    return Workload(text.model, adam(text.model, 1e-2), draw, goal=0.7, changes=4)


@kind
def returning_source():
    """Broad text takes turns with a narrow part of it, after which older weights are better on the rest."""
    text = Language()

    def draw(step):
        return text.batch(choices=1 if step % 160 >= 100 else 5)

    return Workload(text.model, adam(text.model, 2e-2), draw, goal=0.6, changes=3)


@kind
def staged_curriculum():
    """Four stages, each new to the model and harder than the last."""
    text = Language(sources=4)

    def draw(step):
        return text.batch(source=step // 150, choices=(1, 2, 4, 8)[step // 150])

    return Workload(text.model, adam(text.model, 2e-2), draw, goal=0.75, changes=3)


@kind
def difficulty_ramp():
    """The data grows harder a little on every step, so the loss of a sound model climbs for 400 steps."""
    text = Language()

    def draw(step):
        return text.batch(choices=2 + 8 * min(max(step - 120, 0) / 400, 1))

    return Workload(text.model, adam(text.model, 1e-2), draw, goal=0.8, changes=1)


@kind
def conflicting_labels():
    """The classes are renamed half-way. The better the weights were, the worse they do afterwards."""
    task = Clusters(6, spread=1.0)

    def draw(step):
        points, labels = task.points(64)
        labels = labels if step < 300 else (labels + 1) % 6
        return lambda: F.cross_entropy(task.model(points), labels)

    return Workload(task.model, adam(task.model, 5e-3), draw, goal=0.3, changes=1)


@kind
def length_sorted():
    """Every 50 batches are sorted by length, longest first. Short texts are harder, hence a sawtooth."""
    text = Language()

    def draw(step):
        length = 64 - step % 50 * 1.2
        return text.batch(size=4 * int(length), choices=2 + 30 / length)

    def error():
        return draw(int(torch.randint(50, ())))()

    return Workload(text.model, adam(text.model, 1e-2), draw, goal=0.6, error=error)


@kind
def auxiliary_loss():
    """A second head's loss joins the objective at step 250, with all its weight at once."""
    task = Clusters(6, spread=1.0, model=perceptron(12, 6 + 12))

    def draw(step):
        points, labels = task.points(64)

        def loss():
            logits, rebuilt = task.model(points).split([6, 12], 1)
            return F.cross_entropy(logits, labels) + (step >= 250) * F.mse_loss(rebuilt, points)

        return loss

    return Workload(task.model, adam(task.model, 4e-3), draw, goal=0.2, changes=1)


# The rate changes.


def scheduled(lr, schedule):
    """Small batches, so that a higher rate means a visibly higher loss."""
    text = Language()
    optimizer = adam(text.model, lr)
    return Workload(text.model, optimizer, lambda _: text.batch(96), goal=0.45, scheduler=schedule(optimizer))


@kind
def warm_restarts():
    """The rate leaps from almost nothing to its peak every 125 steps."""
    return scheduled(3e-2, lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 125))


@kind
def cyclic_rate():
    """The rate rises and falls a hundredfold, five times."""
    return scheduled(
        4e-4, lambda optimizer: lr_scheduler.CyclicLR(optimizer, 4e-4, 4e-2, 60, cycle_momentum=False)
    )


@kind
def one_cycle():
    """The model converges early in the climb, and its loss then rises with the rate."""
    return scheduled(6e-2, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 6e-2, STEPS + 1))


@kind
def long_warm_up():
    """The rate starts at 0 and rises for 500 steps."""
    return scheduled(2e-2, lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 500, 1)))


@kind
def re_warm():
    """Continued pretraining: an annealed model warms up again, to a rate that its guard has never seen."""
    text = pretrained(200, 256)
    optimizer = adam(text.model, 8e-2)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 50, (STEPS - n) / (STEPS - 50)))
    return Workload(text.model, optimizer, lambda _: text.batch(256), goal=1.05, scheduler=schedule)


# The loss is skewed, noisy or near zero.


@kind
def rare_mistakes():
    """A classifier that is nearly always right. Its few mistakes are all that it has left to learn from."""
    task = Clusters(5, spread=0.8)
    return Workload(task.model, adam(task.model, 4e-3), lambda _: task.batch(16), goal=0.2)


@kind
def single_examples():
    """A batch size of 1."""
    task = Clusters(4, spread=1.2)
    return Workload(task.model, adam(task.model, 3e-3), lambda _: task.batch(1), goal=0.6)


@kind
def heavy_tails():
    """Regression on targets in the hundreds, with Student's t noise and an unnormalised squared error."""
    model, truth = perceptron(8, 1), 60 * torch.randn(8, 1)
    noise = torch.distributions.StudentT(2.5, scale=25.0)

    def draw(_):
        inputs = torch.randn(16, 8)
        targets = inputs @ truth + noise.sample((16, 1))
        return lambda: F.mse_loss(100 * model(inputs), targets)

    def error():
        inputs = torch.randn(16, 8)
        return F.mse_loss(100 * model(inputs), inputs @ truth)

    return Workload(model, adam(model, 3e-3), draw, goal=0.1, error=error)


@kind
def memorisation():
    """Thirty epochs over 160 random labels. The loss drops at each epoch's start and climbs within it."""
    model, inputs, labels = perceptron(24, 8, width=96), torch.randn(160, 24), torch.randint(8, (160,))
    order = torch.cat([torch.randperm(160) for _ in range(STEPS // 20)]).view(STEPS, 8)

    def loss(rows):
        return lambda: F.cross_entropy(model(inputs[rows]), labels[rows])

    return Workload(model, adam(model, 1e-2), lambda step: loss(order[step]), goal=0.1, error=loss(...))


@kind
def converged_start():
    """Fine-tuning a trained model with a fresh optimizer, whose first updates make the loss worse."""
    text = pretrained(150, 512)
    text.successors[:2] = text.successors[:2].roll(1, 1)
    return Workload(text.model, adam(text.model, 5e-3), lambda _: text.batch(), goal=0.95)


@kind
def masked_micro_batches():
    """Instruction tuning with accumulation. A micro-batch that is all prompt has no tokens and a NaN mean."""
    text = Language()

    def micro_batch(answered):
        words, targets = text.pairs(48)
        targets[answered:] = -100
        return lambda: F.cross_entropy(text.model(words), targets), answered

    def draw(_):
        answered = torch.randint(4, 49, (3,)) * (torch.rand(3) > 0.2)
        answered[torch.randint(3, ())] = 24
        return [micro_batch(int(count)) for count in answered]

    return Workload(text.model, adam(text.model, 1e-2), draw, goal=0.4, error=lambda: text.batch()())


class CountingSGD(torch.optim.SGD):
    """Keeps a step count in its state, as Adam does."""

    def step(self):
        super().step()
        for state in self.state.values():
            state["step"] = state.get("step", torch.zeros(())) + 1


@kind
def sgd_momentum():
    """SGD with momentum, batch normalisation, dropout and a rate that drops in steps."""
    layers = nn.Linear(12, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 8)
    task = Clusters(8, spread=1.2, model=nn.Sequential(*layers))
    optimizer = CountingSGD(task.model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [300, 450])
    return Workload(task.model, optimizer, lambda _: task.batch(24), goal=0.5, scheduler=scheduler)


class Lookup(nn.Module):
    """One layer of attention over pairs of a key and a value. The last token asks for one key's value."""

    def __init__(self, width=32):
        super().__init__()
        self.keys, self.values = nn.Embedding(WORDS, width), nn.Embedding(WORDS + 1, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, WORDS)
        self.qkv.weight.data[: 2 * width].view(2, 2, -1, width)[:, 0] *= 12  # for logits above 100

    def forward(self, keys, values):
        x = F.layer_norm(self.keys(keys) + self.values(values), [self.out.in_features])
        heads = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True)[:, :, -1].flatten(1))


@kind
def sharp_attention():
    """One head has large logits from the start. The other's grow tenfold as it learns to pick one token."""
    model = Lookup()

    def draw(_):
        keys, values = torch.rand(32, WORDS).argsort(1)[:, :9], torch.randint(WORDS, (32, 9))
        asked = torch.arange(32), torch.randint(8, (32,))
        keys[:, 8], values[:, 8] = keys[asked], WORDS
        return lambda: F.cross_entropy(model(keys, values), values[asked])

    return Workload(model, adam(model, 5e-3), draw, goal=0.3)


# Other objectives.


@kind
def diffusion():
    """Noise prediction with one noise level for the whole batch. Faint noise is far harder to predict."""
    model, basis = perceptron(12 + 1, 12, width=64), torch.randn(2, 12)

    def draw(_):
        clean, noise = torch.sin(torch.randn(24, 2) @ basis / 2), torch.randn(24, 12)
        angle = torch.rand(()).sqrt() * math.pi / 2
        inputs = F.pad(angle.cos() * clean + angle.sin() * noise, (0, 1), value=float(angle))
        return lambda: F.mse_loss(model(inputs), noise)

    return Workload(model, adam(model, 5e-3), draw, goal=0.4)


@kind
def annealed_vae():
    """A variational autoencoder whose KL weight ramps from 0 to 1 between steps 200 and 300."""
    model = nn.ModuleDict({"encoder": perceptron(16, 2 * 4), "decoder": perceptron(4, 16)})
    basis = torch.randn(3, 16)

    def draw(step):
        data, noise = torch.randn(32, 3) @ basis + 0.2 * torch.randn(32, 16), torch.randn(32, 4)

        def loss():
            mean, log_variance = model.encoder(data).chunk(2, 1)
            rebuilt = model.decoder(mean + noise * (log_variance / 2).exp())
            kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
            return (rebuilt - data).square().sum(1).mean() + min(max(step - 200, 0) / 100, 1) * kl

        return loss

    return Workload(model, adam(model, 5e-3), draw, goal=0.4, changes=1)


@kind
def contrastive():
    """InfoNCE over two views at a low temperature. Near-duplicates in a batch make the loss jump."""
    model = perceptron(16, 8)
    blur = torch.cat([torch.full((6,), 0.15), torch.full((10,), 2.0)])

    def draw(_):
        views = torch.randn(16, 16) + blur * torch.randn(2, 16, 16)

        def loss():
            left, right = F.normalize(model(views), dim=-1)
            return F.cross_entropy(left @ right.T / 0.07, torch.arange(16))

        return loss

    return Workload(model, adam(model, 4e-3), draw, goal=0.2)


@kind
def dpo():
    """Two preference pairs a step, some mislabelled. The loss starts at exactly log 2 and then spreads."""
    model, taste = perceptron(8, 16), torch.randn(8, 16)
    reference = copy.deepcopy(model).requires_grad_(False)

    def margins(pairs, mislabelled):
        prompts, answers = torch.randn(pairs, 8), torch.randint(16, (pairs, 2, 6))
        quality = (prompts @ taste).gather(1, answers.flatten(1)).view_as(answers).sum(2)
        sign = (quality[:, 0] - quality[:, 1]).sign() * torch.where(torch.rand(pairs) < mislabelled, -1, 1)

        def compute():
            gain = model(prompts).log_softmax(1) - reference(prompts).log_softmax(1)
            first, second = gain.gather(1, answers.flatten(1)).view_as(answers).sum(2).T
            return 0.3 * sign * (first - second)

        return compute

    def draw(_):
        compute = margins(2, mislabelled=0.1)
        return lambda: -F.logsigmoid(compute()).mean()

    def error():
        return -F.logsigmoid(margins(16, mislabelled=0)()).mean()

    optimizer = adam(model, 6e-3)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 60, (STEPS - n) / (STEPS - 60)))
    return Workload(model, optimizer, draw, goal=0.8, scheduler=scheduler, error=error)


class Bandit:
    """A policy over six actions, of which the situation makes one right."""

    def __init__(self, extra_outputs=0):
        self.model, self.rule = perceptron(6, 6 + extra_outputs), torch.randn(6, 6)

    def log_policy(self, situations):
        return self.model(situations)[:, :6].log_softmax(1)

    def play(self, situations):
        """The sampled actions, their log-probabilities and their rewards."""
        with torch.no_grad():
            log_policy = self.log_policy(situations)
        actions = log_policy.exp().multinomial(1)
        rewards = actions[:, 0] == (situations @ self.rule).argmax(1)
        return actions, log_policy.gather(1, actions)[:, 0], rewards.float()

    def log_probability(self, situations, actions):
        return self.log_policy(situations).gather(1, actions)[:, 0]

    def miss_rate(self):
        return 1 - self.play(torch.randn(32, 6))[2].mean()


@kind
def reinforce():
    """No baseline, and rewards that are mostly negative. The loss rises towards 0 as the policy improves."""
    bandit = Bandit()

    def draw(_):
        situations = torch.randn(32, 6)
        actions, _, rewards = bandit.play(situations)
        return lambda: -(bandit.log_probability(situations, actions) * (5 * rewards - 4)).mean()

    return Workload(bandit.model, adam(bandit.model, 3e-3), draw, goal=0.5, error=bandit.miss_rate)


@kind
def ppo():
    """Eight steps on each rollout, with a value head. The loss falls over them and jumps at the next."""
    bandit, rollout = Bandit(extra_outputs=1), []

    def draw(step):
        if step % 8 == 0:
            situations = torch.randn(64, 6)
            actions, before, rewards = bandit.play(situations)
            advantages = rewards - bandit.model(situations)[:, 6].detach()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
            rollout[:] = situations, actions, before, rewards, advantages
        situations, actions, before, rewards, advantages = (part[step % 2 :: 2] for part in rollout)

        def loss():
            ratio = (bandit.log_probability(situations, actions) - before).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            return 0.5 * F.mse_loss(bandit.model(situations)[:, 6], rewards) - gain

        return loss

    return Workload(bandit.model, adam(bandit.model, 3e-3), draw, goal=0.5, error=bandit.miss_rate)


@kind
def grpo():
    """One group a step. Its loss is exactly 0 when the rewards agree, and of either sign when they differ."""
    bandit = Bandit()

    def draw(_):
        situations, lengths = torch.randn(1, 6).expand(3, 6), torch.randint(5, 60, (3,))
        actions, before, rewards = bandit.play(situations)
        weights = (rewards - rewards.mean()) / (rewards.std() + 1e-4) * lengths / lengths.sum()
        return lambda: -((bandit.log_probability(situations, actions) - before).exp() * weights).sum()

    return Workload(bandit.model, adam(bandit.model, 6e-3), draw, goal=0.7, error=bandit.miss_rate)
