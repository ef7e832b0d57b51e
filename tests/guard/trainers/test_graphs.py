"""Passes that run from a CUDA graph, as torchtitan's do by default. The graph is emulated."""

import math
from unittest import mock

import pytest
import torch

from tests.support.trainers import megatron, torchtitan

# isort: split
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from torchtitan import training_engine
from torchtitan.distributed import cuda_graph

import fp8guard
from tests.support.processes import run_ranks
from tests.support.toys import differing, interventions
from tests.support.trainers.graphs import Capturable, Graph, graphs_on_cpu
from tests.support.trainers.task import ROWS, batch


def faulty(index):
    return batch(index) | ({"x": batch(index)["x"] * math.nan} if index == 6 else {})


def train_titan(job, *, graphed=True, faults=False):
    made = []

    def task(_):
        made.append(Capturable())
        return made[0]

    def data(index):
        if faults and index == 20:
            made[0].head.weight.data.mul_(-40)
        made[0].weights[index] = made[0].head.weight.detach().clone()  # between two steps
        return faulty(index) if faults else batch(index)

    def train(_):
        with (
            graphs_on_cpu(),
            mock.patch.multiple(torchtitan, Task=task, batch=data),
            mock.patch.multiple(cuda_graph, cuda_graphs_supported=lambda: True, get_kernel_annotations=dict),
            mock.patch.object(training_engine, "cuda_graphs_supported", lambda: graphed),
            mock.patch.object(
                Capturable, "forward", autospec=True, side_effect=Capturable.forward
            ) as forward,
        ):
            return torchtitan.train_here(job), forward.call_count

    return run_ranks(1, train)[0]


@pytest.mark.parametrize("trainer", ["torchtitan"])
def test_torchtitans_default_graph_is_guarded_and_what_is_lost_is_said_once(runs, capfd):
    eager, _ = train_titan(runs.job(8, guard=False), graphed=False)
    healthy, passes = train_titan(runs.job(8))
    assert passes == 3 and differing(eager.state, healthy.state) == [] and interventions(runs.run_dir) == []

    capfd.readouterr()
    rules = "extends: default\nrules:\n  - {name: out, when: step == 9, action: bf16, layers: ['*first']}\n"
    run, _ = train_titan(runs.job(36, rules), faults=True)
    done = [(step, action) for step, _, action in interventions(runs.run_dir) if action != "alert"]

    assert done[0] == (6, "skip") and [action for _, action in done].count("rollback") == 1
    assert "bf16" not in dict(done).values() and "hooks-silent" not in str(interventions(runs.run_dir))
    back = next(step for step, action in done if action == "rollback")
    assert back > 22 and all(run.weights[step].abs().max() > 4 for step in range(20, back + 1))
    assert runs.series("loss")[20] > 10 > 2.5 > runs.series("loss")[-1]
    assert all(tensor.isfinite().all() for tensor in run.state.values())
    assert capfd.readouterr().err.count("where no hook runs") == 1


@pytest.mark.parametrize("trainer", ["megatron"])
def test_megatrons_full_iteration_graph_still_gives_the_loss_and_a_captured_optimizer_is_refused(runs):
    job = runs.job(8)

    def train(_):
        with megatron.on_cpu(), mock.patch.object(megatron, "Task", Capturable):
            model, optimizer, _ = megatron.build(job, dtype=torch.float32)
            model.config.cuda_graph_impl, model.config.finalize_model_grads_func = "local", None
            optimizer.config.optimizer_cuda_graph = True
            with pytest.raises(fp8guard.GuardError, match="--optimizer-cuda-graph"):
                fp8guard.trainers.megatron.attach(model, optimizer)
            optimizer.config.optimizer_cuda_graph = False
            graph, inputs, losses = Graph(), batch(0), []
            with fp8guard.trainers.megatron.attach(model, optimizer, **job.guard):
                with graph.capture():
                    megatron.get_forward_backward_func()(
                        forward_step_func=megatron.forward_step,
                        data_iterator=iter([inputs]),
                        model=[model],
                        num_microbatches=1,
                        seq_length=ROWS,
                        micro_batch_size=1,
                    )
                for step in range(job.steps):
                    model.zero_grad_buffer()
                    optimizer.zero_grad()
                    for name, value in faulty(step).items():
                        inputs[name].copy_(value)
                    with torch.no_grad():
                        losses.append(model.module.task(**inputs)["loss"].item())
                    graph.replay()
                    optimizer.step()
        return losses

    (losses,) = run_ranks(1, train)
    assert runs.series("loss") == pytest.approx(losses, nan_ok=True) and losses[7] < losses[0]
    assert interventions(runs.run_dir) == [(6, "nonfinite", "skip")]


@pytest.mark.parametrize("trainer", ["megatron"])
@pytest.mark.parametrize("captured_at", [3, 24], ids=["replayed", "captured-in-the-trial"])
def test_a_trial_is_held_around_megatrons_full_iteration_graph(runs, captured_at):
    job = runs.job(36)

    def train(_):
        with megatron.on_cpu(), graphs_on_cpu(), mock.patch.object(megatron, "Task", Capturable):
            model, optimizer, _ = megatron.build(job, dtype=torch.float32)
            initialize_rng_tracker()
            model.config.cuda_graph_impl, head = "local", model.module.task.head.weight
            model.config.finalize_model_grads_func = lambda *_, **__: None
            schedule = FullCudaGraphWrapper(megatron.get_forward_backward_func(), captured_at)
            with fp8guard.trainers.megatron.attach(model, optimizer, **job.guard):
                for step in range(job.steps):
                    if step == 21:
                        head.data.mul_(-400)
                    model.zero_grad_buffer()
                    optimizer.zero_grad()
                    own = head.detach().clone()
                    schedule(
                        forward_step_func=megatron.forward_step,
                        data_iterator=iter([batch(step)]),
                        model=[model],
                        num_microbatches=1,
                        seq_length=ROWS,
                        micro_batch_size=1,
                        forward_only=False,
                    )
                    assert head.equal(own)
                    optimizer.step()
            assert FullCudaGraphWrapper.cuda_graph["training"] is not None

    run_ranks(1, train)
    done = [(step, action) for step, _, action in interventions(runs.run_dir) if action != "alert"]
    lent, losses = [step for step, action in done if action == "skip"], runs.series("loss")
    assert 24 in lent and done[-1][1] == "rollback"
    assert losses[lent[-1] + 1] > 10 > 2.5 > max(losses[step] for step in (*lent, -1))
