"""A CUDA graph holds addresses, so no remedy may free or move a tensor, or leave a stale cast in one."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
import transformer_engine.pytorch as te
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8guard
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.wrapping import wrap_forward
from fp8guard.rules.catalog import ACTIONS
from fp8guard.training.consensus.nan_origin import NanTracer
from tests.support.addresses import Addresses
from tests.support.recipes import TE_RECIPES, TORCHAO, Stack, converted, fp8_weights, te_recipe
from tests.support.toys import WIDTH, Toy, autocast, differing, journal

# Each return follows its departure, and the clip gets a step to act in. A new action joins by itself.
_FIRST = ["rollback", "skip", "rescale", "lr", "bf16", "fp8", "recipe", "restore-recipe", "clip-attention"]
_ORDER = [*_FIRST, "alert", *sorted(set(ACTIONS) - {*_FIRST, "alert", "stop"}), "stop"]
SCHEDULE = dict(enumerate(_ORDER, start=6))
RULES = "rules:\n" + "".join(
    f"- {{name: r{step}, when: step == {step}, action: {action}}}\n" for step, action in SCHEDULE.items()
)


class Caching(torch.nn.Module):
    """Every kind of TE module that caches its weights."""

    def __init__(self, split=("a", "b")):
        super().__init__()
        self.split = te.Linear(WIDTH, 2 * WIDTH, parameters_split=split)
        self.normed = te.LayerNormLinear(2 * WIDTH, WIDTH)
        self.mlp = te.LayerNormMLP(WIDTH, 2 * WIDTH)
        self.experts = te.GroupedLinear(2, WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, 8)
        self.first_microbatch = True

    def forward(self, x):
        first = {"is_first_microbatch": self.first_microbatch}
        x = self.mlp(self.normed(self.split(x, **first), **first), **first)
        return self.head(self.experts(x, [len(x) // 2] * 2, **first))


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = te.MultiheadAttention(WIDTH, 2, attention_dropout=0, fuse_qkv_params=True)
        self.head = torch.nn.Linear(WIDTH, 8)
        self.first_microbatch = True

    def forward(self, x):
        mixed = self.attention(x.view(16, 4, WIDTH), is_first_microbatch=self.first_microbatch)
        return self.head(x + mixed.view(x.shape))


class Average:
    """Its `load_state_dict` takes a new tensor, as many do."""

    def __init__(self):
        self.value = torch.zeros(4)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"].clone()


def ops():
    both = te.ops.Sequential(te.ops.Linear(WIDTH, WIDTH), te.ops.GELU(), te.ops.Linear(WIDTH, WIDTH))
    return torch.nn.Sequential(both, te.ops.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 8))


def job_of(kind, name):
    if kind == "torchao":
        toy = Toy(model=lambda: converted(Stack(depth=1), name))
    elif kind == "stored":
        with fp8_weights(recipe := te_recipe(name)):
            toy = Toy(recipe=recipe, model=lambda: Caching(split=None))
    else:
        toy = Toy(recipe=te_recipe(name), model={"ops": ops, "attention": Attending}.get(kind, Caching))
    if name == "nvfp4":
        toy.model.bfloat16()
        toy.model.register_forward_pre_hook(lambda _, args: (args[0].bfloat16(),))
    toy.optimizer = torch.optim.AdamW(toy.model.parameters(), torch.tensor(3e-3), foreach=False)
    return toy


def cache_is_fresh(toy):
    """Whether a pass that reads the cached weights gives what one that casts them again gives."""
    outputs = []
    with autocast(toy.recipe):  # one for both, or the scales would change in between
        for toy.model.first_microbatch in (False, True):
            outputs.append(toy.model(toy.batch(0)[0]))
    return torch.equal(*outputs)


JOBS = [
    ("attention", "current"),
    *(("modules", name) for name in TE_RECIPES),
    *(("ops", name) for name in ("delayed", "mxfp8")),
    *(("stored", name) for name in ("delayed", "mxfp8")),
    *(("torchao", name) for name in TORCHAO),
]


@pytest.mark.te
@pytest.mark.parametrize(
    ("kind", "name", "told"), [*((*job, False) for job in JOBS), ("modules", "delayed", True)]
)
def test_no_action_frees_or_moves_a_tensor_or_leaves_a_stale_cast(attach, run_dir, kind, name, told):
    toy, average = job_of(kind, name), Average()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(toy.optimizer, 0.99)
    options = {"state": {"average": average}, "scheduler": scheduler, "cuda_graphs": told}
    guard = attach(toy, RULES, snapshot_every=2, **options)
    first = actions = None
    for step in range(max(SCHEDULE) + 1):
        if (kind, SCHEDULE.get(step)) == ("attention", "clip-attention"):
            grown = toy.model.attention.qkv.weight.data.mul_(100).norm()
        loss = toy.backward(step)
        average.value += 1
        now = Addresses(gradients=told, model=toy.model, optimizer=toy.optimizer, average=average)
        first = now if step == min(SCHEDULE) else first
        with contextlib.suppress(fp8guard.TrainingStopped):
            actions = guard.step(loss, replay=None if told else lambda step=step: toy.loss(step)).actions
        if first is not None:
            assert now.freed() == now.moved() == first.freed() == [], SCHEDULE[step]
        if (kind, SCHEDULE.get(step - 1)) == ("attention", "clip-attention"):
            assert toy.model.attention.qkv.weight.norm() < 0.9 * grown and cache_is_fresh(toy)
        # Any other update leaves the cache stale without the guard too, and the loop answers for that.
        if kind == "modules" and {"rollback", "rescale", "fp8", "restore-recipe"} & set(actions):
            assert cache_is_fresh(toy), actions
    assert first.moved() == []
    taken = {event["action"] for event in journal(run_dir)}
    if (kind, name, told) == ("modules", "delayed", False):
        assert taken >= set(ACTIONS) - {"clip-attention"}  # which the job with attention takes
    assert taken >= {"rollback", "skip", "lr", "checkpoint", "stop"}


@pytest.fixture
def watched():
    def watched(name):
        toy = job_of("modules", name)
        toy.plain(2)
        return toy, stack.enter_context(contextlib.closing(Fp8Layers(toy.model, pytest.fail)))

    with contextlib.ExitStack() as stack:
        yield watched


def cached_bytes(model):
    caches = {name: getattr(module, "_fp8_workspaces", {}) for name, module in model.named_modules()}
    return {
        f"{name}.{key}.{part}": value.clone()
        for name, cache in caches.items()
        for key, cached in cache.items()
        for part, value in vars(cached).items()
        if torch.is_tensor(value)
    }


@pytest.mark.te
@pytest.mark.parametrize("name", TE_RECIPES)
def test_a_refresh_casts_the_live_weights_and_changes_nothing_else(watched, name):
    toy, watch = watched(name)
    loss = toy.loss()
    for parameter in toy.model.parameters():
        parameter.data.mul_(0.5)
    before, addresses = toy.state(), Addresses(model=toy.model)
    watch.refresh_weights()
    assert differing(before, toy.state()) == [] and addresses.freed() == addresses.moved() == []
    loss.backward()
    assert cache_is_fresh(toy)


@pytest.mark.te
def test_a_rerun_reads_fresh_casts_and_leaves_the_old_ones_even_in_another_recipe(watched):
    toy, watch = watched("current")
    before, addresses = cached_bytes(toy.model), Addresses(caches=[toy.model.mlp._fp8_workspaces])
    with watch.rerun(as_used=False):
        assert cache_is_fresh(toy)
        toy.recipe = te_recipe("block")
        with pytest.warns(UserWarning, match="Recipe type changed"):
            toy.backward()
    assert before and differing(before, cached_bytes(toy.model)) == []
    assert addresses.freed() == addresses.moved() == []


@pytest.mark.te
def test_a_weight_that_is_sharded_between_passes_is_cast_once_it_is_whole(watched):
    toy, watch = watched("current")
    weight = toy.model.normed.weight
    whole, weight.data = weight.data * 2, torch.empty(0)
    watch.refresh_weights()
    weight.data = whole
    assert cache_is_fresh(toy) and "forward" not in vars(toy.model.normed)


@pytest.mark.te
def test_a_buffer_that_has_grown_outlives_a_rollback(attach):
    toy = job_of("modules", "delayed")
    toy.model.register_buffer("table", torch.arange(4.0))
    guard = attach(toy, "rules:\n- {name: back, when: step == 2, action: rollback}\n", snapshot_every=100)
    toy.guarded(guard, 2)
    toy.model.table = torch.arange(8.0)
    addresses = Addresses(model=toy.model)
    toy.guarded(guard, 1)
    assert addresses.freed() == [] and addresses.moved() == [".model._buffers.table"]
    assert len(toy.model.table) == 4


def test_wrappers_nest_in_order_and_do_not_follow_a_module_into_its_copies():
    module, x = torch.nn.Identity(), torch.ones(1)
    undo = [
        wrap_forward(module, lambda forward, x: forward(x) + 1, outermost=True),
        wrap_forward(module, lambda forward, x: forward(x) * 3),
    ]
    assert module(x) == 4 and list(inspect.signature(module.forward).parameters) == ["input"]
    assert copy.deepcopy(module)(x) == pickle.loads(pickle.dumps(module))(x) == 1
    for each in undo:
        each()
    assert "forward" not in vars(module)


def test_selective_checkpointing_never_replays_a_sum_of_the_nan_tracer():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.randn(8, 4)

    def gradient():
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.sum.default])

        loss = checkpoint(lambda x: model(x).sum().square(), x, use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(loss, model[0].weight)[0]

    plain = gradient()
    with contextlib.closing(NanTracer(model, [("0", "input", "")], 0, always=True)):
        assert torch.equal(gradient(), plain)


def test_a_tensor_that_an_object_has_borrowed_is_not_overwritten(attach):
    toy, average = job_of("torchao", "tensorwise"), Average()
    rules = "rules:\n- {name: back, when: step == 2, action: rollback}\n"
    guard = attach(toy, rules, snapshot_every=100, state={"average": average})
    toy.guarded(guard, 2)
    average.value = borrowed = torch.ones(4)
    toy.guarded(guard, 1)
    assert borrowed.all() and not average.value.any()


@pytest.mark.te
@pytest.mark.parametrize("replay", [False, True])
def test_a_trial_frees_and_moves_nothing(attach, run_dir, replay):
    toy = job_of("modules", "delayed")
    guard = attach(
        toy,
        "rules:\n- {name: try, when: step == 8, action: rollback, rollback: {trial: true}}\n",
        snapshot_every=2,
    )
    toy.guarded(guard, 8)
    addresses = Addresses(model=toy.model, optimizer=toy.optimizer)
    for _ in range(8):
        toy.guarded(guard, 1, replay=replay)
        assert addresses.freed() == addresses.moved() == []
    assert "trial" in {event.get("kind") for event in journal(run_dir)}
