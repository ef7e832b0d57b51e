"""A rollback reaches the averages of the weights that each trainer keeps, in place."""

import copy

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch import callbacks
from transformers import TrainerCallback

import fp8guard.trainers
from tests.support.toys import interventions
from tests.support.trainers import huggingface
from tests.support.trainers.accelerate import fresh_state
from tests.support.trainers.regression import QUICK, Regression, flat, loss_of, rows
from tests.support.trainers.task import Job


def rolled_back(run_dir):
    return [step for step, _, action in interventions(run_dir) if action == "rollback"]


class Module(lightning.LightningModule):
    def __init__(self, ruin_at):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.ruin_at = Regression(), ruin_at

    def training_step(self, batch, index):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        if self.global_step == self.ruin_at:
            self.net.ruin()


def fit(folder, module, epochs, *used):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=list(used), default_root_dir=folder, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([rows(index) for index in range(10)], batch_size=None))


class Addresses(lightning.Callback):
    def __init__(self, average):
        self.read, self.found = lambda: average._average_model.parameters(), set()

    def on_train_batch_start(self, *_):
        self.found.add(tuple(each.data_ptr() for each in self.read()))


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="new in Lightning 2.6")
@pytest.mark.parametrize("guard_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "options", "ruin_at"),
    [
        ("EMAWeightAveraging", {"decay": 0.9}, 33),
        ("WeightAveraging", {}, 33),
        ("EMAWeightAveraging", {"decay": 0.9, "update_starting_at_step": 31}, 33),
        ("StochasticWeightAveraging", {"swa_lrs": 1e-2, "swa_epoch_start": 3}, 40),
        # Its only update is undone, and it must not hand back the untrained weights.
        ("StochasticWeightAveraging", {"swa_lrs": 1e-2, "swa_epoch_start": 5}, 40),
    ],
)
def test_lightning_delivers_a_sound_average(tmp_path, kind, options, ruin_at, guard_first):
    average, guard = getattr(callbacks, kind)(**options), fp8guard.trainers.lightning.GuardCallback(**QUICK)
    module, addresses = Module(ruin_at), Addresses(average)
    untrained = loss_of(module.net)
    fit(tmp_path, module, 5, *([guard, average] if guard_first else [average, guard]), addresses)

    assert len(rolled_back(tmp_path / "fp8guard")) == 1 and len(addresses.found) == 1
    assert flat(module.parameters()).equal(flat(average._average_model.parameters()))
    assert loss_of(module.net) < untrained / 4


def test_swas_last_pass_for_batch_norm_is_left_alone(tmp_path):
    module = Module(ruin_at=None)
    module.net.hidden = torch.nn.Sequential(module.net.hidden, torch.nn.BatchNorm1d(32))
    fit(
        tmp_path,
        module,
        2,
        callbacks.StochasticWeightAveraging(1e-2, 1),
        fp8guard.trainers.lightning.GuardCallback(**QUICK),
    )

    assert interventions(tmp_path / "fp8guard") == []


class AverageLoss(lightning.Callback):
    def __init__(self):
        self.batches, self.losses = torch.zeros(()), []

    def on_train_batch_end(self, _trainer, _module, output, *_):
        self.batches += 1
        self.losses.append(output["loss"].detach())


def test_a_callback_that_averages_losses_does_not_go_back(tmp_path):
    fit(tmp_path, Module(33), 4, meter := AverageLoss(), fp8guard.trainers.lightning.GuardCallback(**QUICK))

    assert len(rolled_back(tmp_path / "fp8guard")) == 1 and meter.batches == len(meter.losses) == 40


class Shadow:
    """Like diffusers' and torch_ema's, it makes new tensors when it loads."""

    def __init__(self, model):
        self.weights, self.updates = [each.detach().clone() for each in model.parameters()], 0

    def step(self, model):
        self.updates += 1
        torch._foreach_lerp_(self.weights, [each.detach() for each in model.parameters()], 0.1)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(copy.deepcopy(state))


class Count(Shadow):
    def __init__(self):
        self.weights, self.updates = [torch.zeros(3)], 0


@pytest.mark.parametrize("made_at", [None, 10, 29, 30])
def test_accelerates_registered_and_prepared_averages_go_back_and_nothing_else_does(tmp_path, made_at):
    fresh_state()
    accelerator, model, count = Accelerator(cpu=True, project_dir=tmp_path), Regression(), Count()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    frozen = Regression()
    original, history = flat(frozen.parameters()), {}

    def make():
        shadow, twin = Shadow(model), copy.deepcopy(model).requires_grad_(False)
        accelerator.register_for_checkpointing(shadow, count)
        return shadow, accelerator.prepare(twin, frozen)[0], [each.data_ptr() for each in shadow.weights]

    shadow, twin, addresses = make() if made_at is None else (None, None, None)
    with fp8guard.trainers.accelerate.attach(accelerator, **QUICK):
        for step in range(34):
            accelerator.backward(model(**rows(step))["loss"])
            optimizer.step()
            optimizer.zero_grad()
            count.updates += 1
            if shadow is not None:
                history[step] = flat(shadow.weights), shadow.updates
            if step == 30:
                model.ruin()
            if step == made_at:
                shadow, twin, addresses = make()
            if shadow is not None:
                shadow.step(model)
                torch._foreach_lerp_(list(twin.parameters()), [p.detach() for p in model.parameters()], 0.1)

    (step,) = rolled_back(tmp_path / "fp8guard")
    assert flat(shadow.weights).isfinite().all() and flat(shadow.weights).equal(flat(twin.parameters()))
    assert addresses == [each.data_ptr() for each in shadow.weights]
    assert count.updates == 34 and flat(frozen.parameters()).equal(original)
    if made_at in (None, 10):
        weights, updates = history[step]
        assert any(weights.equal(w) and updates == u for at, (w, u) in history.items() if at < step)


class SyncRefModelCallback(TrainerCallback):
    """trl's has this name and attribute."""

    def __init__(self, ref_model):
        self.ref_model = ref_model

    def on_step_end(self, args, state, control, model, **_):
        for target, weight in zip(self.ref_model.parameters(), model.parameters(), strict=True):
            target.data.lerp_(weight.data, 0.6)


class Keeping(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.live = list(model.parameters())
        self.ema_weights = {name: each.detach().clone() for name, each in model.named_parameters()}

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 30:
            model.ruin()
        self.kept = [torch.tensor(state.global_step), *map(torch.clone, self.live)]
        torch._foreach_lerp_(list(self.ema_weights.values()), [each.detach() for each in self.live], 0.1)


def test_hugging_faces_synced_reference_and_a_callbacks_average_go_back(tmp_path):
    trainer, keeping = huggingface.build(Job(tmp_path, 32), Regression()), Keeping()
    trainer.train_dataset = [rows(index) for index in range(32)]
    trainer.ref_model = copy.deepcopy(trainer.model)
    trainer.add_callback(SyncRefModelCallback(trainer.ref_model))
    fp8guard.trainers.huggingface.attach(trainer, **QUICK)
    trainer.add_callback(keeping)
    trainer.train()

    assert rolled_back(tmp_path / "_fp8guard") == [31] and keeping.kept[0] == 31
    assert flat([*trainer.ref_model.parameters(), *keeping.ema_weights.values()]).isfinite().all()
