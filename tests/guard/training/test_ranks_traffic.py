"""What travels between ranks, beyond a healthy step's row."""

import math
import time
from unittest import mock

from fp8guard.rules.verdict import Verdict
from fp8guard.training.checkpoint import job
from fp8guard.training.consensus.signal_row import SignalRow
from fp8guard.training.consensus.verdicts import gather_verdicts, one_a_rule
from fp8guard.training.distributed.comm import Ranks
from tests.support.parallel import Collectives
from tests.support.processes import run_ranks


def counted(call):
    """Its result, and the bytes in each of its collectives."""
    with Collectives() as collectives:
        return call(), [size for _, size in collectives.seen]


def test_only_values_that_differ_get_a_column_and_each_costs_a_further_exchange_once():
    def main(rank):
        row, alike = SignalRow(Ranks(), []), {f"same{at}": at for at in range(100)} | {"tokens": 5}
        steps = [alike, alike | {"lr": math.nan if rank else 1.0}, alike | {"lr": rank}, {}]
        found = [counted(lambda own=own: row.receive(row.send(own)).signals()) for own in steps]
        return [(repr(run.get("lr")), run.get("tokens"), run.get("same7"), sizes) for run, sizes in found]

    found, others = run_ranks(2, main)
    assert found == others
    assert [each[:3] for each in found] == [
        ("None", 10, 7),
        ("nan", 10, 7),
        ("1.0", 10, 7),
        ("None", None, None),
    ]
    assert [len(sizes) for *_, sizes in found] == [1, 3, 1, 1]
    assert [sizes[0] for *_, sizes in found] == [8 * (2 * columns + 1) for columns in (1, 1, 2, 2)]


def test_signals_that_no_rule_reads_get_32_columns_and_the_rest_stay_on_their_rank():
    def main(rank):
        row, own = SignalRow(Ranks(), []), {f"own{at:02}": rank for at in range(40)}
        row.carry(["reward"])
        row.receive(row.send(own))
        run, sizes = counted(lambda: row.receive(row.send(own)).signals())
        return run, len(sizes), row.receive(row.send(own | {"reward": rank})).signals()["reward"]

    assert run_ranks(2, main) == [({f"own{at:02}": 0.5 for at in range(32)}, 1, 0.5)] * 2


def test_a_long_report_travels_once_whether_one_rank_gives_it_or_all():
    def main(rank):
        ranks, layers = Ranks(), tuple(f"layers.{at}.mlp.up" for at in range(1000))
        verdicts = [Verdict("overflow", ("skip",), tuple(range(1000)), layers, f"amax {rank}", rank, 0.5)]
        alone, one = counted(lambda: gather_verdicts(ranks, verdicts * (rank == 2), [()] * (rank == 2)))
        together, everyone = counted(lambda: gather_verdicts(ranks, verdicts, [(-rank,)]))
        expected = Verdict("overflow", ("skip",), tuple(range(1000)), layers, "amax 2", 2, 0.5, rank=2)
        return one_a_rule(alone) == one_a_rule(together) == [expected], sum(one), sum(everyone)

    for joined, one, everyone in run_ranks(3, main):
        assert joined and 20_000 < one < 30_000 and everyone < 1000  # each already has what all have


def test_ranks_wait_for_a_slow_disk_in_short_collectives():
    """One long collective would set off NCCL's watchdog."""

    def main(rank):
        ranks, votes = Ranks(), []

        def stages():
            while rank == 0 and len(votes) < 3:
                time.sleep(0.01)
            yield {}

        def vote(row):
            votes.append(row)
            return Ranks.all_gather(ranks, row)

        with mock.patch.object(job, "_SECONDS_A_VOTE", 0.01), mock.patch.object(ranks, "all_gather", vote):
            save = job.Job(stages(), ranks, job.JobQueue())
            save.start()
            return save.finish(), save.failure, len(votes) > 3

    assert run_ranks(2, main) == [(True, None, True)] * 2
