"""Snapshots are whole, and take the memory that was planned."""

import gc
import types
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te

import fp8guard
from fp8guard.training.distributed import host_memory
from fp8guard.training.state import host_buffers
from fp8guard.training.state.training_state import Snapshot
from tests.support import optimizers
from tests.support.toys import interventions, journal


def dense(layers, width, inner, kv, vocabulary):
    block = [(width, width)] * 2 + [(width, kv)] * 2 + [(width, inner)] * 3 + [(width, 1)] * 2
    return block * layers + [(vocabulary, width)] * 2


MODELS = {
    "Llama 3 70B": dense(80, 8192, 28672, 1024, 128256),
    "Qwen2.5 7B": dense(28, 3584, 18944, 512, 152064),
    "Qwen2.5 32B": dense(64, 5120, 27648, 1024, 152064),
    "Qwen3 14B": dense(40, 5120, 17408, 1024, 151936),
    "GPT-3": [(12288, 36864), (12288, 12288), (12288, 49152), (12288, 49152)] * 96,
    "DeepSeek-V3 experts": [(7168, 4096), (7168, 2048)] * 256,
}


@pytest.mark.parametrize("ranks", [1, 64])
@pytest.mark.parametrize("name", MODELS)
def test_pinned_memory_is_a_few_blocks_that_torch_need_not_round_up(name, ranks):
    sizes = {str(i): 4 * rows * columns // ranks for i, (rows, columns) in enumerate(3 * MODELS[name])}
    blocks = host_buffers.pack(sizes)
    assert len(blocks) <= 16 and all(size.bit_count() == 1 for size, _ in blocks)
    assert sum(size for size, _ in blocks) <= 1.02 * sum(sizes.values())
    assert sorted(key for _, offsets in blocks for key in offsets) == sorted(sizes)
    for size, offsets in blocks:
        edges = [
            edge
            for key in sorted(offsets, key=offsets.get)
            for edge in (offsets[key], offsets[key] + sizes[key])
        ]
        assert edges == sorted(edges) and edges[-1] <= size


def test_copies_from_a_gpu_share_blocks_and_are_ordered_before_later_writes():
    log, pinned = [], []

    def empty(*args, pin_memory=False, real=torch.empty, **options):
        pinned.extend(args[:pin_memory])
        return real(*args, **options)

    event = types.SimpleNamespace(synchronize=lambda: log.append("host waits"))
    stream = types.SimpleNamespace(record_event=lambda: log.append("queued on the training stream") or event)
    kinds = {"a": ((3, 5), torch.bfloat16), "b": ((), torch.float64), "c": ((0,), torch.int16)}
    sources = {name: (10 * torch.rand(shape)).to(dtype) for name, (shape, dtype) in kinds.items()}
    buffers = host_buffers.HostBuffers()
    with (
        mock.patch("torch.Tensor.is_cuda", True),
        mock.patch("torch.empty", empty),
        mock.patch("torch.cuda.current_stream", lambda _: stream),
    ):
        buffers.fill(sources)
        assert log == ["queued on the training stream"]
        buffers.fill(sources)
    assert pinned == [128]
    assert all(torch.equal(buffers.tensors[name], source) for name, source in sources.items())


class Hoarder(torch.optim.Adam):
    """Its state is three times what the guard expects."""

    def step(self):
        super().step()
        for weight, state in self.state.items():
            state.setdefault("more", torch.zeros(4, *weight.shape))


WEIGHTS = 4 * 128 * 128


@pytest.mark.parametrize(
    ("make", "copies", "planned", "kept"),
    [(Hoarder, 15, 3, 2), (Hoarder, 10, 3, 0), (optimizers.low_bit("AdamW8bit"), 5, 0, 3)],
)
def test_memory_is_planned_again_after_the_first_update(run_dir, monkeypatch, make, copies, planned, kept):
    monkeypatch.setattr(host_memory, "available", lambda: copies * WEIGHTS / 0.8)
    model = torch.nn.Linear(128, 128, bias=False)
    options = {"snapshot_every": 4, "expect_fp8": False}
    before = [each for each in gc.get_objects() if type(each) is Snapshot]
    with (
        optimizers.without_a_gpu(),
        fp8guard.attach(model, make(model.parameters()), None, run_dir, **options) as guard,
    ):
        for _ in range(40):
            (loss := model(torch.ones(128)).sum()).backward()
            guard.step(1.0 + 0 * loss)
        held = [
            each
            for each in gc.get_objects()
            if type(each) is Snapshot and all(each is not old for old in before)
        ]
    assert (f"up to {planned} snapshots" in journal(run_dir)[0]["message"]) == bool(planned)
    assert sum(bool(each.values) for each in held) == kept
    assert [rule for _, rule, _ in interventions(run_dir)] == ["snapshots-do-not-fit"] * (
        0 in (planned, kept)
    )


def test_the_estimate_knows_fused_adams_masters(run_dir):
    model = torch.nn.Linear(128, 128, bias=False).bfloat16()
    with optimizers.without_a_gpu():
        fp8guard.attach(model, optimizers.fused("fp32")(model.parameters()), run_dir=run_dir).close()
    assert journal(run_dir)[0]["snapshot_bytes"] == pytest.approx(14 * 128 * 128, rel=0.01)


def test_the_estimate_knows_what_the_rules_windows_grow_to(run_dir, tmp_path):
    model = torch.nn.ModuleList(te.Linear(16, 16) for _ in range(100))
    rules = "".join(
        f"- {{name: r{i}, when: 'amax > {i} * max(amax, 1024)', action: alert}}\n" for i in (2, 3)
    )
    (tmp_path / "rules.yaml").write_text(f"rules:\n{rules}")
    fp8guard.attach(
        model, torch.optim.SGD(model.parameters()), run_dir=run_dir, rules=tmp_path / "rules.yaml"
    ).close()
    assert journal(run_dir)[0]["snapshot_bytes"] == pytest.approx(2 * 300 * 1024 * 16 / 3, rel=0.15)


class LateGather(torch.optim.SGD):
    """As under Megatron's overlapped gather, half of each update arrives only with the next pass."""

    due = None

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        weight[0] += 1
        self.due = weight[0].clone()

    @torch.no_grad()
    def gather(self, *_):
        if self.due is not None:
            self.param_groups[0]["params"][0][1], self.due = self.due, None


def test_snapshots_checkpoints_and_exports_wait_for_an_overlapped_gather(run_dir, tmp_path):
    def job():
        model = torch.nn.Linear(1, 2, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = LateGather(model.parameters())
        model.register_forward_pre_hook(optimizer.gather)
        gather = mock.Mock(side_effect=optimizer.gather)
        options = {"snapshot_every": 10, "checkpoint_every": 100, "expect_fp8": False}
        return (
            model,
            gather,
            fp8guard.attach(model, optimizer, None, run_dir, gather_weights=gather, **options),
        )

    def train(steps):
        for _ in range(steps):
            model(torch.ones(1)).sum().backward()
            guard.step(1.0)

    model, gather, guard = job()
    train(3)
    assert gather.call_count == 0  # not on a plain step, nor for the snapshot before the first update
    train(16)
    guard.export(tmp_path / "weights.pt")
    assert torch.load(tmp_path / "weights.pt")["weight"].tolist() == [[19], [19]]
    train(1)
    guard.rollback()
    model(torch.ones(1))
    assert model.weight.tolist() == [[10], [10]]
    train(5)
    guard.close()
    model, _, guard = job()
    with guard:
        guard.resume()
    assert model.weight.tolist() == [[15], [15]]
