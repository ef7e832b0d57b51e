"""Step times of a model of about 1B parameters on a GPU: in BF16, in real FP8, and in guarded FP8.

FP8 comes from a compiled Transformer Engine if there is one, and from torchao otherwise. The exit code
is 1 if the guard adds 1% or more. It has never run on a GPU; with small sizes it runs on a CPU.
"""

import argparse
import contextlib
import gc
import sys
import tempfile
import time

import torch
import torch.nn.functional as F

import fp8guard
from fp8guard.hooks import reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HEAD_WIDTH, WARM_UP, TARGET = 1024, 64, 10, 1.01


class Block(torch.nn.Module):
    def __init__(self, linear, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.out = linear(width, 3 * width, bias=False), linear(width, width, bias=False)
        self.up, self.down = linear(width, 4 * width, bias=False), linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def build(library, args):
    """The model, and the context that its forward pass needs."""
    linear, context = torch.nn.Linear, contextlib.nullcontext
    if library == "te":
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling

        linear, recipe = te.Linear, DelayedScaling()

        def context():
            return (
                te.autocast(recipe=recipe)
                if hasattr(te, "autocast")
                else te.fp8_autocast(True, False, recipe)
            )

    torch.manual_seed(0)
    with torch.device(DEVICE):
        blocks = torch.nn.Sequential(*(Block(linear, args.width) for _ in range(args.depth)))
        head = torch.nn.Sequential(torch.nn.LayerNorm(args.width), torch.nn.Linear(args.width, VOCABULARY))
        model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, args.width), blocks, head)
    if library == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(blocks, config=Float8LinearConfig(emulate=DEVICE == "cpu"))
    return model, context


def seconds_a_step(library, args, *, guarded=False):
    """After a warm-up, which also allocates the first snapshot."""
    model, context = build(library, args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    with tempfile.TemporaryDirectory() as run_dir, contextlib.ExitStack() as stack:
        if guarded:
            guard = stack.enter_context(
                fp8guard.attach(model, optimizer, run_dir=run_dir, clip_grad_norm=1.0)
            )
        for step in range(WARM_UP + args.steps):
            if step == WARM_UP:
                torch.get_device_module(DEVICE).synchronize()
                started = time.perf_counter()
            tokens = torch.randint(VOCABULARY, (args.batch, args.length + 1), device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16), context():
                loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            if guarded:
                guard.step(loss)
                continue
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - started) / args.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 2048, "depth": 20, "batch": 4, "length": 2048, "steps": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    try:
        # The reference kernels only emulate FP8, and their speed would flatter the guard.
        library = "torchao" if reference.install() else "te"
    except ImportError:
        library = "torchao"
    size = 12 * args.width**2 * args.depth / 1e9
    print(f"{size:.2f}B parameters, {args.batch * args.length} tokens a step, {library} on {DEVICE}\n")
    times = {}
    for name, kind in {"BF16": None, "FP8": library, "guarded FP8": library, "FP8 again": library}.items():
        times[name] = seconds_a_step(kind, args, guarded=name == "guarded FP8")
        gc.collect()
        print(f"{name:<12}{1e3 * times[name]:9.1f} ms", flush=True)
    ratio = 2 * times["guarded FP8"] / (times["FP8"] + times["FP8 again"])
    print(f"\nguarded / plain FP8: {ratio:.4f} (target: under {TARGET})")
    return int(ratio >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
