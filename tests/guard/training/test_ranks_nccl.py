"""Real ranks on the simulated device, over process groups that refuse what NCCL refuses."""

import math
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp8guard.training.distributed import channel
from fp8guard.training.distributed.comm import RankLost, Ranks
from tests.support.nccl_like import NcclLike, Refused
from tests.support.parallel import DataParallel, Pipeline
from tests.support.processes import run_ranks
from tests.support.simulated_device import LAUNCH, TO_DEVICE, TO_HOST, WAIT, SimulatedDevice
from tests.support.toys import differing, journal


def test_the_group_refuses_what_nccl_refuses():
    def main(rank):
        def off_thread():
            thread = threading.Thread(target=pytest.raises, args=(Refused, dist.all_reduce, torch.ones(1)))
            thread.start()
            thread.join()

        with pytest.raises(pytest.fail.Exception), SimulatedDevice(), NcclLike() as nccl:
            with mock.patch.object(channel, "_device", return_value=None), pytest.raises(RankLost):
                Ranks().all_gather([1.0])
            for call in (
                lambda: dist.all_reduce(torch.ones(1, dtype=torch.int16)),
                lambda: dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR),
                lambda: dist.all_reduce(torch.ones(4)[::2]),
                lambda: dist.all_reduce(torch.ones(1 + rank)),
                lambda: dist.broadcast(torch.ones(1), 0) if rank else dist.all_reduce(torch.ones(1)),
                lambda: dist.new_group(backend="gloo"),
            ):
                with pytest.raises(Refused):
                    call()
            off_thread()
        return nccl.refusals

    expected = ("host", "int16", "bit by bit", "contiguous", "different", "different", "gloo", "thread")
    for refusals in run_ranks(2, main):
        assert all(word in refusal for word, refusal in zip(expected, refusals, strict=True))


@pytest.mark.parametrize("layout", [DataParallel, Pipeline])
def test_a_job_trains_recovers_saves_and_resumes_without_gloo(layout, tmp_path):
    options = {"snapshot_every": 2, "checkpoint_every": 6, "clip_grad_norm": 0.5}

    def main(rank):
        with SimulatedDevice() as device, NcclLike() as nccl:
            trainer = layout(rank).placed(device)
            with trainer.attach(tmp_path, **options) as guard:
                decisions = trainer.guarded(guard, 6, replay=True)
                for kind in ("nan", "bit"):
                    with trainer.fault(kind):
                        decisions += trainer.guarded(guard, 1, replay=True)
                    decisions += trainer.guarded(guard, 3, replay=True)
                guard.export(tmp_path / "weights.pt")
            saved = trainer.weights()
            for parameter in trainer.model.parameters():
                parameter.data.zero_()
            with trainer.attach(tmp_path, **options) as guard:
                guard.resume()
                changed = differing(saved, trainer.weights())
                decisions += trainer.guarded(guard, 1)
        return repr([(d.step, d.actions, d.signals["loss"]) for d in decisions]), changed, nccl.take()

    (decisions, changed, calls), other = run_ranks(2, main)
    assert (decisions, [], calls) == other and changed == [] and "(14, (), " in decisions
    assert {call.name for call in calls} == {"allreduce_"}  # no gather, which connects one rank to all
    acted = {(e["step"], e["action"]): e["rank"] for e in journal(tmp_path) if e["action"]}
    assert acted[6, "skip"] == acted[10, "rollback"] == layout.bad_rank
    assert "head.weight" in torch.load(tmp_path / "weights.pt")


def test_a_healthy_vote_is_one_collective_one_wait_and_a_copy_each_way(tmp_path):
    def main(rank):
        with SimulatedDevice() as device, NcclLike() as nccl:
            trainer, steps = DataParallel(rank).placed(device), []
            with trainer.attach(tmp_path, snapshot_every=0) as guard:
                for _ in range(4):
                    trainer.guarded(guard, 1)
                    step = device.take()
                    voting = [
                        sum(times for line, times in step.lines(kind).items() if "channel.py" in line)
                        for kind in (WAIT, TO_HOST, TO_DEVICE, LAUNCH)
                    ]
                    steps.append((len(nccl.take()), step.count(WAIT), voting))
        return steps[1:]

    # No kernel runs but the all-reduce. The other wait is that for the rank's own measurements.
    assert run_ranks(2, main) == [[(1, 2, [1, 1, 1, 0])] * 3] * 2


@pytest.mark.parametrize(
    ("backends", "model_on_device", "copies"),
    [("cpu:gloo,cuda:nccl", True, 1), ("cpu:gloo,cuda:nccl", False, 0), ("cpu:gloo,cuda:gloo", True, 0)],
)
def test_a_group_with_a_host_backend_votes_where_the_model_trains(backends, model_on_device, copies):
    def main(rank):
        model = torch.nn.Linear(2, 2)
        with SimulatedDevice() as device, NcclLike(backends):
            ranks = Ranks(None, [device.place(model) if model_on_device else model])
            return ranks.all_gather([rank]).tolist(), device.take().count(TO_DEVICE)

    assert run_ranks(2, main) == [([[0], [1]], copies)] * 2


def test_the_device_is_the_groups_own_or_else_the_models_or_else_the_current_one():
    def chosen(bound, *held, backends="cuda:nccl", mesh=None):
        parameters = [mock.Mock(["device"], device=torch.device(each)) for each in held]
        for each in parameters:
            each.is_cpu, each.is_meta = each.device.type == "cpu", each.device.type == "meta"
            if mesh:
                each.device_mesh = mock.Mock(device_type=mesh)
        with (
            mock.patch.object(dist, "get_backend_config", return_value=backends),
            mock.patch.object(torch.cuda, "current_device", return_value=7),
        ):
            return str(channel._device(mock.Mock(bound_device_id=bound), parameters))

    assert chosen(torch.device("cuda:1"), "cuda:2") == "cuda:1"
    assert chosen(None, "cpu", "cuda:2", "cuda:2") == "cuda:2"
    assert chosen(None, "cuda:6", "cuda:7") == chosen(None, "meta") == chosen(None) == "cuda:7"
    assert chosen(None, "cpu", backends="cpu:gloo,cuda:nccl", mesh="cuda") == "cuda:7"  # FSDP2's offload


def test_messages_of_any_length_pass_through_the_buffer_of_attach_and_arrive_bit_for_bit():
    def letter(rank, times):
        return bytes(range(rank, 37)) * times * rank

    def main(rank):
        with SimulatedDevice() as device, NcclLike() as nccl, mock.patch.object(channel, "ROUND_WORDS", 8):
            ranks = Ranks(None, [device.place(torch.nn.Linear(2, 2))])
            with mock.patch.object(torch, "empty", side_effect=torch.OutOfMemoryError):
                rows = ranks.all_gather([rank, math.nan, -0.0, -math.inf, 5e-324] * 2).tolist()
                objects = ranks.all_gather_object({"odd": letter(rank % 2, 3)})
                mail = {0: b"first", 1: letter(1, 5), 2: letter(2, 1)} if rank == 0 else {0: letter(rank, 2)}
                received = ranks.exchange_with_first(mail)
            assert max(call.nbytes for call in nccl.take()) == 64
        return repr(rows), objects, received

    rows, objects, received = zip(*run_ranks(3, main), strict=True)
    assert set(rows) == {repr([[float(rank), math.nan, -0.0, -math.inf, 5e-324] * 2 for rank in range(3)])}
    assert all(each == [{"odd": letter(rank % 2, 3)} for rank in range(3)] for each in objects)
    assert received == ({0: b"first", 1: letter(1, 2), 2: letter(2, 2)}, {0: letter(1, 5)}, {0: letter(2, 1)})


def test_a_collective_that_nccl_aborts_without_an_error_is_not_believed():
    def main(rank):
        with mock.patch.object(dist, "all_reduce"), pytest.raises(RankLost, match="has lost touch") as error:
            Ranks().all_gather([1.0])
        return "without the parts of all 2 ranks" in str(error.value)

    assert run_ranks(2, main) == [True, True]
