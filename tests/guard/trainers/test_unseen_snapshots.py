"""During a trial, nothing that a trainer runs between its passes meets a snapshot's weights."""

import lightning
import pytest
import torch
from transformers import TrainerCallback

import fp8guard.trainers
from tests.support.toys import journal
from tests.support.trainers import huggingface
from tests.support.trainers import lightning as lightning_loop
from tests.support.trainers.regression import QUICK, Regression, rows

RUIN_AT, STEPS = 20, 34


class Witness:
    """Ruins the weights once. From then until the rollback, any sound ones are a snapshot's."""

    def __init__(self, net, run_dir):
        self.net, self.run_dir, self.step, self.sights = net, run_dir, 0, []

    def look(self, where):
        self.sights.append((self.step, where, self.net.head.bias.item() > 20))

    def next_step(self):
        self.step += 1
        if self.step == RUIN_AT:
            self.net.head.bias.data += 40

    def check(self, places):
        (rollback,) = (event for event in journal(self.run_dir) if event["action"] == "rollback")
        assert rollback["present_loss"] > 100 > rollback["snapshot_loss"] and rollback["step"] > RUIN_AT + 2
        during = [(where, own) for step, where, own in self.sights if RUIN_AT <= step < rollback["step"]]
        assert all(own for _, own in during) and places <= {where for where, _ in during}


def watching(base, witness):
    hooks = {name: lambda *_, name=name, **__: witness.look(name) for name in dir(base) if name[:3] == "on_"}
    return type("Watching", (base,), hooks)()


def network(compiled):
    torch.manual_seed(0)
    net = Regression()
    if compiled:
        net.forward = torch.compile(net.forward, backend="eager")
    return net


@pytest.mark.parametrize("trainer", ["huggingface"])
@pytest.mark.parametrize("compiled", [False, True])
def test_under_hugging_face(runs, compiled):
    job = runs.job(STEPS, accumulate=2, evaluate_every=1)
    built = huggingface.build(job, network(False), torch_compile_backend="eager" if compiled else None)
    built.train_dataset, built.eval_dataset = [rows(index) for index in range(2 * STEPS)], [rows(999)]
    witness = Witness(built.model, runs.run_dir)
    stepping = type("Stepping", (TrainerCallback,), {"on_step_end": lambda *_, **__: witness.next_step()})
    built.add_callback(watching(TrainerCallback, witness))
    fp8guard.trainers.huggingface.attach(built, replay=False, **QUICK)
    built.add_callback(stepping)
    built.train()

    witness.check({"on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_prediction_step"})


@pytest.mark.parametrize("trainer", ["lightning"])
@pytest.mark.parametrize("how", ["eager", "compiled", "manual"])
def test_under_lightning(runs, how):
    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            loss = self.net(**batch)["loss"]
            if how == "manual":
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch, index):
            self.net(**batch)

        def on_train_batch_end(self, *_):
            witness.next_step()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    job = runs.job(STEPS, guard={"replay": False, **QUICK}, clip=None, evaluate_every=1)
    module = Module()
    module.net, module.automatic_optimization = network(how == "compiled"), how != "manual"
    witness = Witness(module.net, runs.run_dir)
    built = lightning_loop.build(job, [watching(lightning.Callback, witness)])
    built.fit(module, (rows(index) for index in range(STEPS)), torch.utils.data.DataLoader([rows(999)], None))

    places = {
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_validation_batch_end",
    }
    witness.check(places | {"on_train_batch_start"})
