"""The jobs that gpu.py times: Llama-shaped models in real FP8, and Megatron-LM's unedited pretrain_gpt.py.

A job takes `steps`, which makes an iterator from a function that attaches a guard. It draws from that before
each step, and ends with it. It calls `wait_for_turn` once it has done what it can in little GPU memory.
"""

import contextlib
import dataclasses
import functools
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import fp8guard
from fp8guard.hooks import reference

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HEAD = 64


class CannotRun(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Size:
    width: int = 2048
    depth: int = 16
    batch: int = 4
    length: int = 2048
    vocabulary: int = 8192
    experts: int = 32
    expert_width: int = 512

    def here(self):
        return self if GPU else Size(128, 2, 1, 128, 128, 2, 128)


class Attention(nn.Module):
    def __init__(self, linear, size):
        super().__init__()
        self.qkv, self.out = linear(size.width, 3 * size.width), linear(size.width, size.width)
        angles = torch.outer(torch.arange(size.length), 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).to(x.dtype)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


class Mlp(nn.Module):
    def __init__(self, linear, size):
        super().__init__()
        self.up, self.down = linear(size.width, 8 * size.width), linear(4 * size.width, size.width)

    def forward(self, x):
        return self.down(swiglu(self.up(x)))


class Experts(nn.Module):
    """Each expert chooses as many tokens as the others, so the loop itself never waits for the router."""

    def __init__(self, grouped, size):
        super().__init__()
        self.router = nn.Linear(size.width, size.experts, bias=False)
        self.up = grouped(size.experts, size.width, 2 * size.expert_width)
        self.down = grouped(size.experts, size.expert_width, size.width)

    def forward(self, x):
        tokens, count = x.flatten(0, 1), self.router.out_features
        weights, chosen = self.router(tokens).softmax(-1).T.topk(2 * len(tokens) // count)
        sizes, chosen = [weights.shape[1]] * count, chosen.flatten()
        outputs = self.down(swiglu(self.up(tokens[chosen], sizes)), sizes) * weights.reshape(-1, 1)
        return torch.zeros_like(tokens).index_add(0, chosen, outputs.to(x.dtype)).view_as(x)


class Block(nn.Module):
    def __init__(self, attention, mlp, size):
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(size.width), attention
        self.norm2, self.mlp = nn.RMSNorm(size.width), mlp

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, size, **block_arguments):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(size.vocabulary, size.width), nn.ModuleList()
        self.norm, self.head = nn.RMSNorm(size.width), nn.Linear(size.width, size.vocabulary, bias=False)
        self.block_arguments = block_arguments

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, **self.block_arguments)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())


def train(steps, wait_for_turn, size, block, context=contextlib.nullcontext, after=lambda: None, **arguments):
    """A loop of one's own. Two blocks are enough to compile and load every kernel, so the rest come later."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = Model(size, **arguments)
        rows = (size.vocabulary * torch.rand(256, size.batch, size.length + 1) ** 4).long()

    def grow(depth):
        with torch.device(DEVICE):
            model.blocks.extend(block(index) for index in range(len(model.blocks), depth))
        for weight in (weight for weight in model.parameters() if weight.ndim == 2):
            nn.init.normal_(weight, std=0.02)

    def passes(tokens):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(DEVICE, torch.bfloat16), context():
            loss = model(tokens)
        loss.backward()
        return loss.detach()

    grow(2)
    for tokens in rows[:2]:
        passes(tokens)
        model.zero_grad()
    wait_for_turn()
    grow(size.depth)
    print(f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.0f}M parameters", flush=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 100, 1))
    attach = functools.partial(fp8guard.attach, model, optimizer, scheduler=scheduler, clip_grad_norm=1.0)
    for number, (guard, reads_loss) in enumerate(steps(attach)):
        loss = passes(rows[number % len(rows)])
        if guard:
            guard.step(loss)
            continue
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        after()
        if reads_loss:
            loss.item()


def transformer_engine(recipe_name):
    """TE, and the context that a forward pass needs."""
    if reference.install() and GPU:
        raise CannotRun("it needs a compiled Transformer Engine, since the reference kernels are slow")
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe

    return te, functools.partial(te.autocast, recipe=getattr(recipe, recipe_name)())


def te_layers(recipe_name, steps, wait_for_turn, *, logging=False):
    te, context = transformer_engine(recipe_name)
    size, options = Size().here(), {}
    if GPU:
        options["rotary_pos_emb"] = te.RotaryPositionEmbedding(HEAD)(size.length).to(DEVICE)
    if logging:
        from overhead import start_te_logging

        options["after"] = start_te_logging(1, tempfile.mkdtemp())

    def block(index):
        return te.TransformerLayer(
            *(size.width, 4 * size.width, size.width // HEAD),
            **{"hidden_dropout": 0, "attention_dropout": 0, "bias": False, "layer_number": index + 1},
            **{"normalization": "RMSNorm", "activation": "swiglu", "fuse_qkv_params": True},
            **{"attn_input_format": "bshd", "device": DEVICE},
        )

    train(steps, wait_for_turn, size, block, context, **options)


def te_experts(steps, wait_for_turn):
    te, context = transformer_engine("Float8BlockScaling")
    size = Size(depth=8).here()
    linear, grouped = (
        functools.partial(kind, bias=False, device=DEVICE) for kind in (te.Linear, te.GroupedLinear)
    )
    train(
        steps,
        wait_for_turn,
        size,
        lambda _: Block(Attention(linear, size), Experts(grouped, size), size),
        context,
    )


def compiled_torchao(recipe_name, steps, wait_for_turn, *, graphs=False):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe_name), emulate=not GPU)
    size = (Size(width=768, depth=12, batch=16, length=1024) if graphs else Size()).here()
    linear = functools.partial(nn.Linear, bias=False)

    def block(_):
        made = convert_to_float8_training(
            Block(Attention(linear, size), Mlp(linear, size), size), config=config
        )
        made.compile(**({"mode": "reduce-overhead" if graphs else None} if GPU else {"backend": "aot_eager"}))
        return made

    train(steps, wait_for_turn, size, block)


_MEGATRON = """
--num-layers {depth} --hidden-size {width} --num-attention-heads {heads} --seq-length {length}
--max-position-embeddings {length} --micro-batch-size {batch} --global-batch-size {batch}
--ffn-hidden-size {inner} --swiglu --normalization RMSNorm --position-embedding-type rope
--disable-bias-linear --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --bf16
--use-distributed-optimizer --lr 1e-4 --lr-decay-style constant --lr-warmup-iters 100 --train-iters 2000
--eval-interval 2000 --eval-iters 1 --mock-data --tokenizer-type NullTokenizer --vocab-size {vocabulary}
--split 98,1,1 --num-workers 0 --no-create-attention-mask-in-dataloader --log-interval 100 --no-one-logger
--no-gradient-accumulation-fusion --no-masked-softmax-fusion
"""
_DENSE = "--fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max"
_EXPERTS = """
--fp8-format e4m3 --fp8-recipe blockwise --num-experts {experts} --moe-ffn-hidden-size {expert_width}
--moe-router-topk 2 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-router-dtype fp32
"""
_ON_A_CPU = "--distributed-backend gloo --attention-backend unfused --no-rope-fusion"


class _Finished(BaseException):
    pass


def megatron(steps, wait_for_turn, *, experts=False, shallow=False):
    """Megatron's own loop draws the steps, so its logging and its checks count as they do in a real job."""
    checkout, size = os.environ["MEGATRON_LM"], Size(depth=1 if shallow else 8 if experts else 16).here()
    flags = f"{_MEGATRON} {_EXPERTS if experts else _DENSE} {'' if GPU else _ON_A_CPU}"
    flags = flags.format(**vars(size), heads=size.width // HEAD, inner=4 * size.width)
    sys.argv = [f"{checkout}/pretrain_gpt.py", *flags.split()]
    sys.path[:0] = [checkout, str(Path(__file__).parents[1] / "examples/without_gpu")]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with contextlib.ExitStack() as stack:
        if not GPU:
            from pretrain import pretraining_on_cpu

            stack.enter_context(pretraining_on_cpu())
        from megatron.training import training

        from fp8guard.trainers.megatron import attach

        set_up, train_step, drawn = training.setup_model_and_optimizer, training.train_step, []

        def set_up_in_turn(*args, **kwargs):
            wait_for_turn()
            model, optimizer, scheduler = set_up(*args, **kwargs)
            drawn.append(steps(functools.partial(attach, model, optimizer, scheduler=scheduler)))
            return model, optimizer, scheduler

        def drawn_step(*args, **kwargs):
            if next(drawn[0], None) is None:
                raise _Finished
            return train_step(*args, **kwargs)

        stack.enter_context(mock.patch.object(training, "setup_model_and_optimizer", set_up_in_turn))
        stack.enter_context(mock.patch.object(training, "train_step", drawn_step))
        stack.enter_context(contextlib.suppress(_Finished))
        runpy.run_path(sys.argv[0], run_name="__main__")


JOBS = {
    "te-delayed": functools.partial(te_layers, "DelayedScaling"),
    "te-current": functools.partial(te_layers, "Float8CurrentScaling"),
    "te-block": functools.partial(te_layers, "Float8BlockScaling"),
    "te-experts": te_experts,
    "torchao-tensorwise": functools.partial(compiled_torchao, "tensorwise"),
    "torchao-rowwise": functools.partial(compiled_torchao, "rowwise"),
    "torchao-graphs": functools.partial(compiled_torchao, "tensorwise", graphs=True),
    "megatron-dense": megatron,
    "megatron-experts": functools.partial(megatron, experts=True),
    "te-logging": functools.partial(te_layers, "DelayedScaling", logging=True),
}
