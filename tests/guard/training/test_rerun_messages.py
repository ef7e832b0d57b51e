"""A rerun that fails on one rank strands no other, whichever way the ranks communicate."""

import itertools
import math
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from torch.nn.functional import cross_entropy

from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.rerun.gate import Gate
from tests.support.parallel import Pipeline
from tests.support.processes import run_ranks
from tests.support.toys import differing, journal


@pytest.mark.parametrize("interleaving", [False, True])
def test_a_stage_that_fails_anywhere_in_a_rerun_leaves_the_pipeline_as_it_was(interleaving, tmp_path):
    places = list(itertools.product((0, 1), ("forward", "backward"), (0, 1)))

    def train(rank, reruns):
        trainer, calls = Pipeline(rank), {}
        if interleaving:  # such a schedule posts its receives ahead
            trainer.schedule = ScheduleInterleaved1F1B([trainer.schedule._stage], 2, loss_fn=cross_entropy)

        def count(where):
            if (rank, where, next(calls.get(where, iter([None])))) == place:
                raise MemoryError("no room")

        def on_forward(_module, _inputs, output):
            count("forward")
            output.register_hook(lambda _: count("backward"))

        def replay():
            calls.update(forward=itertools.count(), backward=itertools.count())
            try:
                return trainer.run(trainer.step - 1)
            finally:
                calls.clear()

        causes, place = [], None
        next(iter(trainer.net.values())).register_forward_hook(on_forward)
        with trainer.attach(tmp_path / str(reruns), rerun_seconds=1e6) as guard:
            for place in [*places, None]:  # noqa: B007
                trainer.guarded(guard, 2)
                trainer.backward()
                causes.append(guard.step(math.nan, replay=replay if reruns else None).cause)
        return causes, trainer.weights()

    found = run_ranks(2, lambda rank: [train(rank, reruns) for reruns in (True, False)], group_timeout=20)
    for (causes, weights), (_, expected) in found:
        assert causes == ["unknown"] * len(places) + ["transient"] and differing(weights, expected) == []
    assert "on rank 1" in str(journal(tmp_path / "True"))


def exchange(rank, value, check=lambda: None):
    """Around a ring of three: blocking, in a batch, and with tags in crossed order. Returns what arrived."""
    before, after, sent = (rank - 1) % 3, (rank + 1) % 3, torch.full((5,), float(value + rank))
    got = torch.zeros(4, 5)
    calls = [lambda: dist.send(sent, after), lambda: dist.recv(got[0], before)]
    for call in calls[:: -1 if rank else 1]:
        check()
        call()
    check()
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, sent, before), dist.P2POp(dist.irecv, got[1], after)]
    )
    for tag in (1, 2):
        check()
        works += [dist.isend(sent, after, tag=tag), dist.irecv(got[4 - tag], before, tag=3 - tag)]
    for work in works:
        check()
        work.wait()
    check()
    dist.all_reduce(torch.ones(1))
    return (got[:, 0] - value).tolist()


def gated(ranks, token, function):
    """Returns what each rank raised."""
    gate, problem = Gate(ranks, token), None
    try:
        with gate.up():
            function()
    except Exception as error:
        problem = "followed" if gate.turned_back else str(error)
    if any(problems := ranks.all_gather_object(problem)):
        gate.drain()
    return problems


def test_no_message_is_left_over_wherever_one_or_two_ranks_give_up():
    failures = [{rank: at} for rank in range(3) for at in range(12)]
    failures += [{0: first, 1: second} for first in range(0, 12, 3) for second in range(1, 12, 3)]

    def main(rank):
        ranks = Ranks(None, [])
        for value, failure in enumerate([*failures, {}]):

            def check(calls=itertools.count(), failure=failure):  # noqa: B008
                if next(calls) == failure.get(rank):
                    raise MemoryError("no room")

            problems = gated(ranks, str(value), lambda check=check: exchange(rank, -1, check))
            assert ("no room" in problems) == bool(failure) == any(problems)
            assert exchange(rank, value) == [(rank + offset) % 3 for offset in (-1, 1, -1, -1)]

    run_ranks(3, main, group_timeout=20)


@pytest.mark.parametrize("returns", ["at once", "after the other has posted"])
def test_a_closure_that_leaves_out_a_send_fails_the_rerun(returns):
    def main(rank):
        store = dist.distributed_c10d._get_default_store()

        def receive():
            work = dist.irecv(torch.ones(2), 0)
            store.set("posted", "")
            work.wait()

        def send_nothing():
            if returns != "at once":
                store.get("posted")

        return gated(Ranks(None, []), "token", receive if rank else send_nothing)

    assert all(map(any, run_ranks(2, main, group_timeout=20)))


def test_symmetric_memory_waits_at_the_gate_and_what_cannot_is_refused():
    def main(rank):
        ranks, entered, library = Ranks(None, []), [], torch.library.Library("symm_mem", "IMPL")
        library.impl("one_shot_all_reduce", lambda tensor, *_: entered.append(1) or tensor, "CPU")

        def reduce(fails):
            if fails:
                raise MemoryError("no room")
            torch.ops.symm_mem.one_shot_all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name)

        assert gated(ranks, "a", lambda: reduce(rank == 1)) == ["followed", "no room"] and not entered
        assert gated(ranks, "b", lambda: reduce(False)) == [None, None] and entered == [1]
        problems = gated(ranks, "c", lambda: torch.ops.symm_mem.nvshmem_put(torch.ones(1), 1 - rank))
        assert all("the job uses symm_mem::nvshmem_put" in problem for problem in problems)
        sys.modules["deep_ep"] = types.SimpleNamespace(Buffer=object)  # in a forked rank
        assert all("DeepEP" in problem for problem in gated(ranks, "d", lambda: reduce(False)))
        assert entered == [1]

    run_ranks(2, main, group_timeout=20)
