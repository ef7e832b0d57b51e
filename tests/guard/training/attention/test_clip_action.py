"""When `clip-attention` starts and stops, and what it tells the user."""

import pytest
import torch
import torch.nn.functional as F

from fp8guard.cli.main import main
from fp8guard.incidents.explanation.banner import key_figures
from fp8guard.record import RunReader
from tests.support import attention
from tests.support.attention import HEAD, true_logits
from tests.support.device_jobs import DeviceJob
from tests.support.simulated_device import WAIT, SimulatedDevice
from tests.support.toys import interventions

STARTED = ("attention-runaway", "clip-attention")


class Job:
    """It learns nothing, and the logits of its second head grow by half on each step from the fifth."""

    def __init__(self, first_head=1.0):
        torch.manual_seed(0)
        self.model, self.step, self.growth = attention.own(layout="separate"), 0, 1.5
        self.model.layers[0].drop.p = 0
        self.queries = self.model.layers[0].mixer.into[0].weight.data
        self.queries[:HEAD] *= first_head
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.0)

    def loss(self):
        return attention.loss_of(self.model, 0)

    def train(self, guard, steps=1):
        for _ in range(steps):
            if self.step > 4 and true_logits(self.model)[1] < 5000:
                self.queries[HEAD : 2 * HEAD] *= self.growth
            (loss := self.loss()).backward()
            guard.step(loss)
            self.step += 1
        return float(true_logits(self.model)[1])

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}


@pytest.fixture
def guarded(attach):
    return lambda job, rules=None, **options: attach(job, rules, expect_fp8=False, sample_every=1, **options)


def acts(run_dir):
    return [each[1:] for each in interventions(run_dir) if each[1] != "attention-logits-rising"]


def test_the_default_pack_starts_it_once_and_then_counts(guarded, run_dir, capsys):
    job = Job(first_head=300)
    first, rows = true_logits(job.model), job.queries[:HEAD].clone()
    job.growth = 2
    guard = guarded(job, "{extends: default, let: {most_weight_ratio: 1000}}")
    job.train(guard, 25)
    job.growth = 1.2
    job.train(guard, 8)
    assert max(job.train(guard) for _ in range(20)) < 50 * 1.2**4
    assert first[0] > 200 and torch.equal(job.queries[:HEAD], rows)  # it was large from the start
    guard.close()
    health = RunReader(run_dir).health()
    assert acts(run_dir) == [STARTED] and health.concerns == () and health.attention_clip["heads"] > 5
    assert "Heads clipped" in [figure["label"] for figure in key_figures(health)]
    main(["status", str(run_dir)])
    assert "heads clipped, on since step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"), [({"mode": "observe"}, [STARTED]), ({"rules": "extends: numerics"}, [])]
)
def test_observing_and_the_numerics_pack_change_no_weight(guarded, run_dir, options, expected):
    job = Job()
    assert job.train(guarded(job, **options), 40) > 2000 and acts(run_dir) == expected


def test_it_outlasts_a_rollback_and_a_restart_and_keeps_the_first_levels(guarded, run_dir):
    job, rules = Job(first_head=300), "rules: [{name: start, when: step == 12, action: clip-attention}]"
    guard, rows = guarded(job, rules, snapshot_every=0), job.queries[:HEAD].clone()
    job.growth = 3
    job.train(guard, 11)
    job.growth = 1
    guard.snapshot()
    assert job.train(guard, 3) == pytest.approx(50)
    guard.rollback()
    assert true_logits(job.model)[1] > 500 and job.train(guard, 2) == pytest.approx(50)

    state = guard.state_dict()
    guard.close()
    job.queries[HEAD : 2 * HEAD] *= 10
    guard = guarded(job, rules, snapshot_every=0)
    guard.load_state_dict(state)
    assert job.train(guard, 3) == pytest.approx(50) and torch.equal(job.queries[:HEAD], rows)


def test_an_operator_starts_it_and_turns_it_off_for_good(guarded, ctl, run_dir):
    job = Job()
    guard, job.growth = guarded(job), 1
    job.train(guard, 3)
    assert ctl(lambda: job.train(guard), "clip-attention") == 0
    job.queries[HEAD : 2 * HEAD] *= 90
    assert job.train(guard, 10) == pytest.approx(50)
    assert ctl(lambda: job.train(guard), "stop-clipping") == 0
    job.growth = 1.5
    assert job.train(guard, 30) > 2000 and acts(run_dir) == [("operator", "clip-attention")]


class NeedsLargeLogits(Job):
    def loss(self):
        loss = super().loss()
        q, k, _ = self.model.layers[0].mixer.project(
            self.model.layers[0].norm(self.model.tokens.weight[None, :16])
        )
        shortfall = F.relu(self.needed - (q @ k.mT)[0, 1].abs().max().log())
        return loss + shortfall


@pytest.mark.parametrize("rules", [None, "rules: [{name: start, when: step == 24, action: clip-attention}]"])
def test_a_clip_that_raises_the_loss_is_undone_and_not_repeated(guarded, run_dir, rules):
    job = NeedsLargeLogits()
    guard, job.needed, job.growth = guarded(job, rules), 0.0, 1
    job.train(guard, 20)
    job.queries[HEAD : 2 * HEAD] *= 1000
    job.needed, before, logit = 7.0, job.weights(), float(true_logits(job.model)[1])
    assert min(job.train(guard) for _ in range(50)) == pytest.approx(50)
    assert job.train(guard) == pytest.approx(logit, rel=1e-3)
    assert all(torch.allclose(job.weights()[name], was, rtol=1e-3) for name, was in before.items())
    done = [action for _, action in acts(run_dir) if action not in ("skip", "alert")]
    assert done == ["clip-attention"] and acts(run_dir).count(("attention-clip", "alert")) == 1


def test_on_a_device_only_the_steps_that_clip_wait_again(attach, run_dir):
    with SimulatedDevice() as device:
        job = DeviceJob(device, "delayed")
        rules = "rules: [{name: start, when: step == 3, action: clip-attention}]"
        guard, waits = attach(job, rules, snapshot_every=0), []
        for step in range(12):
            if step == 2:
                job.model.block.qkv.weight.data.mul_(12)
            device.take()
            job.guarded(guard)
            waits.append(device.take().count(WAIT))
        guard.close()
    assert [step for step in range(1, 12) if waits[step] > 1] == [4, 8]
    assert (
        acts(run_dir) == [("start", "clip-attention")] and RunReader(run_dir).health().attention_clip["heads"]
    )
