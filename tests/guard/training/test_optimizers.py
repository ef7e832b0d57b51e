"""Optimizers whose state is quantized, scaled, offloaded or kept outside `optimizer.state`."""

import math

import pytest
import torch

import fp8guard
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.options import Options
from tests.support import optimizers
from tests.support.optimizers import FUSED, fused, low_bit
from tests.support.toys import differing, interventions


@pytest.fixture(autouse=True)
def _kernels():
    with optimizers.without_a_gpu():
        yield


class Job:
    def __init__(self, make, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 16)).to(dtype)
        self.optimizer, self.dtype = make(self.model.parameters()), dtype

    def backward(self, gain=1.0):
        loss = self.model(torch.randn(8, 64).to(self.dtype)).float().sub(1).square().mean()
        (gain * loss).backward()
        return loss

    def plain(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            self.optimizer.step()

    def attach(self, run_dir, **options):
        options = {"expect_fp8": False, "mode": "observe", **options}
        return fp8guard.attach(self.model, self.optimizer, run_dir=run_dir, **options)

    def train(self, guard, steps, gain=1.0):
        for _ in range(steps):
            guard.step(self.backward(gain))
        return {name: weight.clone() for name, weight in self.model.state_dict().items()}

    def slot(self):
        return Optimization(self.model, self.optimizer, Options()).slots()[0]


AT = torch.arange(0, 4096, 7)


@pytest.mark.parametrize("kind", FUSED)
def test_a_slot_reads_what_fused_adam_itself_would(kind):
    job = Job(fused(kind))
    slot = job.slot()
    assert slot.first_moment(AT) is None and slot.master(AT) is None
    job.plain(3)
    first, second, master = (
        job.optimizer.get_unscaled_state(slot.parameter, name)
        for name in ("exp_avg", "exp_avg_sq", "master_param")
    )
    master = optimizers.joined(slot.parameter.data, master) if kind == "remainders" else master
    assert torch.equal(slot.first_moment(AT), first.take(AT))
    assert torch.equal(slot.second_moment(AT), second.take(AT))
    assert torch.equal(slot.master(AT), master.take(AT))
    assert 0 < (slot.master(AT) - slot.weight(AT)).abs().max() < 1e-3
    assert slot.steps == 3 and torch.equal(slot.gradient(AT), slot.parameter.grad.take(AT).float())


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_slot_decodes_torchaos_moments(name):
    job = Job(low_bit(name))
    job.plain(3)
    slot = job.slot()
    state = job.optimizer.state[slot.parameter]
    assert torch.equal(slot.first_moment(AT), state["exp_avg"].dequantize().take(AT))
    assert torch.equal(slot.second_moment(AT), state["exp_avg_sq"].dequantize().take(AT))
    assert slot.master(AT) is None


def test_a_slot_has_no_moment_where_the_optimizer_keeps_none_for_each_weight():
    job = Job(torch.optim.Adafactor, torch.float32)
    job.plain(2)
    assert job.slot().first_moment(AT) is None and job.slot().second_moment(AT) is None


class Lookahead(torch.optim.Optimizer):
    """A wrapper with state of its own, and a counter in an attribute, as third-party ones have."""

    def __init__(self, parameters):
        self.optimizer = torch.optim.Adam(parameters, lr=1e-2)
        super().__init__(self.optimizer.param_groups, {})
        self.period, self.calls = 3, 0

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.calls += 1
        self.state["pulls"] = self.state.get("pulls", 1) + 1
        for weight in self.param_groups[0]["params"] if self.calls % self.period == 0 else ():
            slow = self.state[weight].setdefault("slow", weight.clone())
            weight.copy_(slow.lerp_(weight, 1 / self.state["pulls"]))


OPTIMIZERS = {
    **{f"FusedAdam, {kind}": fused(kind) for kind in FUSED},
    **{name: low_bit(name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8")},
    "torchao's offload": optimizers.torchao_offload,
    "Megatron's offload": optimizers.megatron_offload,
    "a wrapper": Lookahead,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_bit_for_bit_after_a_rollback_and_a_resume(tmp_path, name):
    plain = Job(OPTIMIZERS[name])
    plain.plain(9)
    expected = plain.model.state_dict()

    job = Job(OPTIMIZERS[name])
    with job.attach(tmp_path / "rolled") as guard:
        for steps in (4, 5):  # the first time, to before the optimizer had any state
            guard.snapshot()
            job.train(guard, 4, gain=1000.0)
            guard.rollback()
            weights = job.train(guard, steps)
    assert differing(weights, expected) == []

    for until in (4, 9):
        job = Job(OPTIMIZERS[name])
        with job.attach(tmp_path / "resumed", checkpoint_every=100) as guard:
            weights = job.train(guard, until - guard.resume())
    assert guard.steps == 9 and differing(weights, expected) == []


def test_a_rollback_can_return_to_quantized_state_that_an_earlier_one_removed(run_dir):
    job = Job(fused("fp8 moments"))
    with job.attach(run_dir, snapshot_every=100) as guard:
        job.train(guard, 2)
        guard.snapshot()
        expected = job.train(guard, 2)
        job.optimizer.state.clear()
        guard.rollback()
        assert differing(job.train(guard, 2), expected) == []


@pytest.mark.parametrize(("kind", "alerts"), [("bf16 moments", []), ("fp16 moments", ["resume-incomplete"])])
def test_a_checkpoint_from_before_the_scales_were_saved_still_resumes(run_dir, monkeypatch, kind, alerts):
    from fp8guard.training.state.optimizer_state import OptimizerState

    def as_released(self, prefixes, tensors, describe=OptimizerState.describe):
        with monkeypatch.context() as patch:
            patch.setattr(job.optimizer, "_scales", {})
            return {key: v for key, v in describe(self, prefixes, tensors).items() if key != "counters"}

    job = Job(fused(kind))
    with monkeypatch.context() as patch, job.attach(run_dir, checkpoint_every=100) as guard:
        patch.setattr(OptimizerState, "describe", as_released)
        job.train(guard, 4)
    job = Job(fused(kind))
    with job.attach(run_dir, checkpoint_every=100) as guard:
        assert guard.resume() == 4
        job.train(guard, 1)
    assert [rule for _, rule, _ in interventions(run_dir)] == alerts


def test_a_resumed_script_may_change_a_setting_of_its_optimizer(run_dir):
    for period in (3, 5):
        job = Job(Lookahead)
        job.optimizer.period = period
        with job.attach(run_dir, checkpoint_every=100) as guard:
            guard.resume()
            job.train(guard, 4)
    assert (job.optimizer.period, job.optimizer.calls) == (5, 8)


def test_offloaded_gradients_count_once_and_outlast_a_rerun(run_dir, tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{name: r, when: step == 1, action: skip}]")
    plain = Job(optimizers.torchao_offload)
    plain.plain(3)
    job, reruns = Job(optimizers.torchao_offload), []
    with job.attach(run_dir, rules=tmp_path / "rules.yaml") as guard:
        for _ in range(3):
            loss = job.backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in job.model.parameters()])
            decision = guard.step(loss * math.nan, replay=lambda: reruns.append(job.backward(-5.0)) or 1.0)
            assert decision.signals["grad_norm"] == norm
    assert reruns
    assert differing(job.model.state_dict(), plain.model.state_dict()) == []


def test_the_transposed_copy_of_an_fp8_weight_follows_a_rollback(run_dir):
    import transformer_engine.pytorch as te

    with te.quantized_model_init():
        model = te.Linear(32, 32, bias=False)
    weight = model.weight
    with fp8guard.attach(model, torch.optim.SGD([weight], lr=1.0), run_dir=run_dir) as guard:
        weight._transpose.zero_()
        weight._reset_caches()  # as after Megatron's update, which writes the bytes alone
        guard.snapshot()
        with torch.no_grad():
            weight.quantize_(torch.randn(32, 32))
        weight.update_usage(columnwise_usage=True)
        guard.rollback()
    assert not weight._transpose_invalid and torch.equal(weight._transpose, weight._data.T)
