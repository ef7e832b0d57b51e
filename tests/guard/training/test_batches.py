"""What becomes of the data in a rollback and a restart."""

import itertools

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import fp8guard
from tests.support.toys import differing, journal

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROLLBACK = "rules:\n  - {name: r, when: nonfinite or corrupt_state, action: rollback, %s}"


class Run:
    """Each batch is one number, and `bad` ones, by how many came before them, give a NaN."""

    def __init__(self, size=12, kind=StatefulDataLoader, **loading):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.loader = kind(range(size), **loading)
        self.seen = []

    def attach(self, attach, rules=ROLLBACK % "", **options):
        self.guard = attach(self, rules, scheduler=self.scheduler, expect_fp8=False, **options)
        return self

    def loss(self, batch, bad=()):
        self.seen.append(int(batch))
        loss = (self.model(batch.float() / 10) - 1).square().sum()
        return loss * float("nan") if int(batch) in bad else loss

    def train(self, batches=None, bad=(), accumulate=1):
        for count, batch in enumerate(self.guard.batches(self.loader) if batches is None else batches, 1):
            (loss := self.loss(batch, bad)).backward()
            self.guard.observe(loss)
            if count % accumulate == 0:
                self.guard.step()

    def plain(self, batches):
        for batch in batches:
            self.loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self.model.state_dict()


def rollbacks(run_dir, *fields):
    return [tuple(e.get(field) for field in fields) for e in journal(run_dir) if e["action"] == "rollback"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rollback_equals_a_run_without_the_bad_batch(attach, run_dir, workers):
    run = Run(num_workers=workers).attach(attach)
    run.train(bad={9})
    assert run.seen == [*range(10), 5, 6, 7, 8, 10, 11]
    assert rollbacks(run_dir, "batches", "batches_dropped", "data_rewound") == [([9], 1, True)]
    other = Run(num_workers=workers)
    assert differing(other.plain(b for b in other.loader if b != 9), run.model.state_dict()) == []


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_rollback_returns_into_the_epoch_before_with_the_same_order(attach, own_generator):
    def start():
        return Run(6, shuffle=True, generator=torch.Generator().manual_seed(1) if own_generator else None)

    other = start()
    other.plain(itertools.chain.from_iterable([other.loader] * 3))
    run = start().attach(attach)
    run.train()
    run.train(bad={other.seen[9]})
    run.train()
    assert run.seen == other.seen[:10] + other.seen[5:9] + other.seen[10:] and run.guard.epoch == 3


def test_a_sampler_is_told_the_epoch_that_is_being_repeated(attach):
    run = Run(sampler=(sampler := torch.utils.data.DistributedSampler(range(6), 1, 0))).attach(attach)
    order = [index for epoch in range(2) for index in sampler.set_epoch(epoch) or sampler]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        run.train(bad={order[9]} if epoch else ())
    assert run.seen == order[:10] + order[5:9] + order[10:]


def test_all_batches_of_an_accumulated_step_are_left_out(attach, run_dir):
    run = Run(24).attach(attach)
    run.train(bad={19}, accumulate=2)
    assert run.seen[20:] == [*range(10, 18), *range(20, 24)] and run.scheduler.last_epoch == 11
    assert rollbacks(run_dir, "batches", "batches_dropped") == [([18, 19], 2)]


def test_skipped_batches_stay_out_and_the_good_ones_between_them_return(attach):
    rules = (
        "rules:\n  - {name: r, when: nonfinite, action: skip, escalate: {after: 1, within: 9, to: rollback}}"
    )
    run = Run(14).attach(attach, rules)
    run.train(bad={8, 10})
    assert run.seen[11:] == [5, 6, 7, 9, 11, 12, 13]


def test_damaged_weights_cost_no_batch(attach, run_dir):
    run = Run().attach(attach)
    batches = run.guard.batches(run.loader)
    run.train(itertools.islice(batches, 9))
    run.model[0].weight.data[0] = float("nan")
    run.train(batches)
    assert run.seen == [*range(10), *range(5, 12)] and rollbacks(run_dir, "batches_dropped") == [(0,)]


def test_a_batch_whose_update_does_the_damage_is_left_out_the_second_time(attach):
    run = Run().attach(attach)
    for batch in run.guard.batches(run.loader):
        (loss := run.loss(batch)).backward()
        run.guard.step(loss)
        if batch == 8:
            run.model[0].weight.data[0] = float("nan")
    assert run.seen == [*range(10), *range(5, 10), 6, 7, 10, 11]  # a snapshot was taken after batch 5


def test_palms_remedy_goes_far_back_and_leaves_out_a_stretch(attach, run_dir):
    rules = ROLLBACK % "rollback: {min_steps_back: 20, drop_batches: 30}"
    run = Run(50).attach(attach, rules, checkpoint_every=10)
    run.train(bad={36})
    assert run.seen == [*range(37), *range(40, 50)] and run.scheduler.last_epoch == 20
    assert rollbacks(run_dir, "restored_step", "batches_dropped") == [(10, 30)]


def test_a_loader_that_cannot_rewind_goes_on_and_so_does_the_schedule(attach, run_dir):
    run = Run(kind=torch.utils.data.DataLoader).attach(attach)
    run.train(bad={9})
    assert run.seen == list(range(12)) and run.scheduler.last_epoch == 12
    assert rollbacks(run_dir, "batches_dropped", "data_rewound") == [(5, False)]


def test_a_loader_whose_state_fails_is_one_that_cannot_rewind(attach, run_dir, capsys):
    run = Run().attach(attach)
    run.loader.state_dict = lambda: 1 / 0
    run.train(bad={9})
    assert run.seen == list(range(12)) and capsys.readouterr().err.count("cannot be rewound") == 1


def test_a_snapshot_from_before_the_first_batch_repeats_exactly(attach):
    run, ends = Run(5, shuffle=True).attach(attach), []
    run.guard.snapshot()
    batches = run.guard.batches(run.loader)
    for _ in range(3):
        run.train(itertools.islice(batches, 4))
        ends.append({name: tensor.clone() for name, tensor in run.model.state_dict().items()})
        run.guard.rollback()
    assert run.seen == run.seen[:4] * 3 and differing(ends[0], ends[1]) == differing(ends[0], ends[2]) == []


@pytest.mark.parametrize("how", ["checkpoint_every", "action"])
def test_left_out_batches_stay_out_after_a_restart(attach, how):
    options = {"checkpoint_every": 100} if how == "checkpoint_every" else {}
    rules = ROLLBACK % "" + "\n  - {name: c, when: step == 10, action: checkpoint}"
    run = Run().attach(attach, rules, **options)
    run.train(itertools.islice(run.guard.batches(run.loader), 11), bad={9})
    run.guard.close()
    run = Run().attach(attach)
    start = 6 if how == "checkpoint_every" else 5  # which also saves the final weights
    assert run.guard.resume() == start
    run.train(bad={9})
    assert run.seen == [*range(start, 9), 10, 11]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("steps", "to_the_end"), [(4, False), (6, False), (6, True), (8, False)])
def test_a_restart_continues_the_epochs(attach, steps, to_the_end, workers):
    other = Run(6, shuffle=True, num_workers=workers)
    expected = other.plain(itertools.chain.from_iterable([other.loader] * 3))
    run = Run(6, shuffle=True, num_workers=workers).attach(attach, checkpoint_every=100)
    run.train(None if to_the_end else itertools.islice(run.guard.batches(run.loader, epochs=3), steps))
    run.guard.close()
    run = Run(6, shuffle=True, num_workers=workers).attach(attach)
    assert (run.guard.resume(), run.guard.epoch) == (steps, steps // 6)
    for _ in range(run.guard.epoch, 3):
        run.train()
    assert run.seen == other.seen[steps:] and differing(expected, run.model.state_dict()) == []


def test_a_restart_with_a_loader_that_cannot_continue_says_so(attach, capsys):
    run = Run().attach(attach, checkpoint_every=100)
    run.train(itertools.islice(run.guard.batches(run.loader), 3))
    run.guard.close()
    run = Run(num_workers=1).attach(attach)
    run.guard.resume()
    with pytest.raises(fp8guard.GuardError, match="same dataset and num_workers"):
        run.train()
    run.train(run.guard.batches(torch.utils.data.DataLoader(range(2))))
    assert run.seen == [0, 1] and "position in epoch 0 cannot be restored" in capsys.readouterr().err


def test_the_journal_names_the_position_of_a_bad_batch(attach, run_dir):
    run = Run(40).attach(attach, "rules:\n  - {name: r, when: nonfinite, action: skip}")
    for pair in zip(*[run.guard.batches(run.loader)] * 2, strict=True):
        (loss := (replay := lambda pair=pair: sum(run.loss(batch, {30}) for batch in pair))()).backward()
        run.guard.step(loss, replay=replay)
    (event,) = (event for event in journal(run_dir) if event["action"])
    assert (event["step"], event["cause"], event["batch"]) == (15, "data", 30)


def test_wrong_arguments_are_explained(attach):
    run = Run().attach(attach)
    with pytest.raises(fp8guard.GuardError, match="takes a data loader, not a int"):
        run.guard.batches(3)
    with pytest.raises(fp8guard.GuardError, match="epochs must be a whole number"):
        run.guard.batches(run.loader, epochs=1.5)


def test_on_another_number_of_ranks_the_epoch_goes_on_where_it_was(attach):
    def run_as_first_of(ranks):
        sampler = torch.utils.data.DistributedSampler(range(24), ranks, rank=0, shuffle=False)
        return Run(24, sampler=sampler).attach(attach)

    before = run_as_first_of(2)
    before.train(itertools.islice(before.guard.batches(before.loader), 4))
    state = before.guard.state_dict() | {"world_size": 2}
    before.guard.close()
    after = run_as_first_of(1)
    after.guard.load_state_dict(state)
    after.train(after.guard.batches(after.loader, epochs=2))
    assert before.seen == [0, 2, 4, 6] and after.seen == [*range(8, 24), *range(24)]
