"""Outside a training pass the model holds the run's own weights, at every point of a trial."""

import io
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fp8guard
from fp8guard.hooks.storage import plain_parts
from tests.support.classifier import Classifier, lines
from tests.support.processes import run_ranks
from tests.support.toys import differing

HELD_OUT = torch.randn(256, 16, generator=torch.Generator().manual_seed(1))


def predicted(weights):
    hidden = F.gelu(F.linear(HELD_OUT, weights["0.weight"], weights["0.bias"]))
    return F.linear(hidden, weights["2.weight"], weights["2.bias"])


class Watched(Classifier):
    """Knows which weights the model should hold, and looks in every way at whether it does."""

    def __init__(self, how, seed):
        super().__init__(seed)
        self.net, self.how, self.draw = self.model, how, random.Random(seed)
        self.call = self.net
        if how == "wrapped":
            self.model = self.call = torch.compile(self.net, backend="aot_eager")
        elif how == "wrapped after attach":
            self.call = torch.compile(self.net, backend="eager")
        elif how == "in place":
            self.net.compile(backend="eager")
        elif how == "function":
            self.call = torch.compile(lambda x: self.net(x), backend="eager")
        self.train_mode()
        self.own, self.past, self.average = self.weights(), {}, self.weights()

    def train_mode(self):
        self.model.train()
        self.net[0].train(self.how != "one layer in eval mode")

    def forward(self, x):
        if self.how in ("recomputed", "reentrant"):
            x = checkpoint(self.net[0], x.requires_grad_(), use_reentrant=self.how == "reentrant")
            return self.net[2](self.net[1](x))
        if self.how in ("all recomputed", "all reentrant"):
            return checkpoint(self.net, x.requires_grad_(), use_reentrant=self.how == "all reentrant")
        return self.call(x)

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.net.named_parameters()}

    def write(self, weights):
        for name, parameter in self.net.named_parameters():
            parameter.data.copy_(weights[name])

    def evaluate(self, expected, *, grad=False, eval_mode=True):
        if eval_mode:
            self.model.eval()
        with torch.set_grad_enabled(grad):
            torch.testing.assert_close(self.call(HELD_OUT), predicted(expected))
        self.train_mode()

    def swap_in_the_average(self):
        stored = self.weights()
        self.write(self.average)
        self.evaluate(self.average)
        self.write(stored)

    def save_parameters(self):
        torch.save(dict(self.net.named_parameters()), file := io.BytesIO())
        assert differing(torch.load(io.BytesIO(file.getvalue())), self.own) == []

    def save_state_dict(self):
        assert differing(self.net.state_dict(), self.own) == []

    def look(self, *more):
        ways = [
            lambda: self.evaluate(self.own),
            lambda: self.evaluate(self.own, grad=True),
            lambda: self.evaluate(self.own, eval_mode=False),
            self.swap_in_the_average,
            self.save_parameters,
            self.save_state_dict,
            *more,
        ]
        for way in self.draw.sample(ways, 3):
            way()
            assert differing(self.weights(), self.own) == []

    def watched_step(self, guard, replay):
        """Two micro-batches, with a look after every call."""
        for _ in range(2):
            loss = self.loss()
            self.look(guard.state_dict)
            (loss / 2).backward()
            guard.observe(loss)
            self.look(guard.state_dict)
        decision = guard.decide(replay=self.loss if replay else None)
        self.look()
        if decision.updated:
            self.optimizer.step()
            self.own = self.weights()
        self.optimizer.zero_grad()
        if "rollback" in guard.finish(decision).actions:
            self.own = self.past[lines(guard.run_dir, action="rollback")[-1]["restored_step"]]
        self.step += 1
        self.look(guard.state_dict)


NO_CALL_IS_SEEN = ("wrapped after attach", "function", "all reentrant")
RECOMPUTED = ("recomputed", "reentrant", "all recomputed")


@pytest.mark.parametrize(
    ("how", "ruined", "replay"),
    [
        *itertools.product(["eager", "wrapped", "in place"], [False, True], [False, True]),
        *itertools.product(["one layer in eval mode", *RECOMPUTED, *NO_CALL_IS_SEEN], [True], [False]),
        *itertools.product(["reentrant", "function"], [True], [True]),
    ],
)
def test_no_evaluation_average_or_save_meets_the_snapshot(trained, run_dir, how, ruined, replay):
    torch._dynamo.reset()
    job, guard = trained(0, job=Watched(how, seed=2 * ruined + replay))
    for step in range(1, 46):
        job.train(guard, 1)
        job.past[step] = job.weights()
    if ruined:
        job.net[2].weight.data.neg_()
    else:
        job.noise = 20
    job.own = job.weights()
    for _ in range(16):
        job.watched_step(guard, replay)
    guard.close()
    assert differing(job.weights(), job.own) == []
    untried = [line for line in lines(run_dir, action="alert") if "no_trial" in line]
    if untried:
        assert how in NO_CALL_IS_SEEN and not replay and not lines(run_dir, action="rollback")
    else:
        assert any("snapshot_loss" in line for line in lines(run_dir))
        assert len(lines(run_dir, action="rollback")) == ruined


@pytest.mark.parametrize("replay", [False, True])
def test_autocast_keeps_no_copy_of_the_other_weights(trained, run_dir, replay):
    job, guard = trained(45)
    job.ruin()
    for job.step in range(45, 60):
        with torch.autocast("cpu"):
            with torch.no_grad():
                before = job.model(HELD_OUT)
            job.model.eval()(HELD_OUT)
            job.model.train()
            (loss := job.loss()).backward()
            with torch.no_grad():
                assert torch.equal(job.model(HELD_OUT), before)
            guard.step(loss, job.loss if replay else None)
    assert len(lines(run_dir, action="rollback")) == 1


def test_running_statistics_learn_nothing_from_the_snapshot(trained, run_dir):
    job = Classifier()
    job.model[1] = torch.nn.Sequential(torch.nn.BatchNorm1d(32, affine=False), torch.nn.GELU())
    job, guard = trained(45, job=job)
    job.noise = 20
    job.train(guard, 20)
    assert job.model[1][0].num_batches_tracked == job.updates < 65


def test_sharded_weights_with_recomputation_and_accumulation(tmp_path):
    def run(rank, folder, ruined, replay):
        job = Classifier()
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(job.model[0], mesh=mesh)
        fully_shard(job.model, mesh=mesh)
        job.optimizer = torch.optim.AdamW(job.model.parameters(), 3e-2)
        first, activation, last = job.model
        job.model.forward = lambda x: last(activation(checkpoint(first, x, use_reentrant=False)))
        parameters = dict(job.model.named_parameters())

        def look():
            with torch.no_grad():
                output = job.model(HELD_OUT)
            job.model.reshard()
            return {"output": output} | {n: plain_parts(p)[""].clone() for n, p in parameters.items()}

        options = {"run_dir": folder, "expect_fp8": False, "snapshot_every": 5}
        with fp8guard.attach(job.model, job.optimizer, **options) as guard:
            job.train(guard, 23)
            if ruined:
                plain_parts(parameters["2.weight"])[""].neg_()
            else:
                job.noise = 20
            for job.step in range(23, 38):
                own = look()
                for is_last in (False, True):
                    job.model.set_requires_gradient_sync(is_last)
                    (loss := job.loss()).backward()
                    guard.observe(loss)
                    assert differing(look(), own) == []
                decision = guard.step(replay=job.loss if replay else None)
                assert decision.updated or "rollback" in decision.actions or differing(look(), own) == []

    cases = {tmp_path / f"{a}-{b}": (a, b) for a, b in [(False, False), (True, False), (True, True)]}
    run_ranks(2, lambda rank: [run(rank, folder, *case) for folder, case in cases.items()])
    for folder, (ruined, _) in cases.items():
        assert any("snapshot_loss" in line for line in lines(folder))
        assert len(lines(folder, action="rollback")) == ruined
