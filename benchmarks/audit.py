"""Does an audit choose better layers than the rule of thumb, and what does it cost?

ranking  Pretrained models with NVFP4 layers. The plan competes with "first and last block" at the same FLOPs,
         by the KL divergence from the exact model on text that the audit did not see.
fp8      The same models in per-tensor FP8, where the audit should recommend nothing.
head     A small model whose NVFP4 head trains badly. The audit runs before the first step.
cost     The CPU time of an audit in training steps, as the model gets deeper.

The exit code is 1 on a miss. The models take 1.2 GB, which is downloaded once.
"""

import argparse
import functools
import itertools
import logging
import math
import re
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from faults import in_child
from pretrained import KERNELS, code, load_model, load_tokenizer, prose, rows, te, transformers
from transformer_engine.common import recipe as recipes

import fp8guard
from fp8guard.hooks.layers import Fp8Layers

# The most that the plan's divergence may be, relative to that of the rule of thumb.
MODELS = {
    "distilbert/distilgpt2": 0.9,
    "openai-community/gpt2": 0.9,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 1.0,
}
TOKENS, AUDITED_ROWS, JUDGED_ROWS = 128, 4, 4
MOST_STEPS = 10
BYTES = torch.tensor(list("".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")))
TRAINING, VALIDATION = BYTES.tensor_split([len(BYTES) * 9 // 10])
WIDTH, CONTEXT, SYMBOLS = 64, 32, 128
STEPS, WARMUP, PEAK_RATE = 320, 20, 1e-2


def timed(function, *args):
    started = time.process_time()
    return function(*args), time.process_time() - started


def verdict(passed):
    return "pass" if passed else "FAIL"


def with_te_layers(model):
    """Every linear but the head."""
    for name, old in list(model.base_model.named_modules()):
        if isinstance(old, torch.nn.Linear | transformers.pytorch_utils.Conv1D):
            weight = old.weight if isinstance(old, torch.nn.Linear) else old.weight.T
            new = te.Linear(*weight.shape[::-1], bias=old.bias is not None, params_dtype=torch.float32)
            new.weight.data.copy_(weight)
            if old.bias is not None:
                new.bias.data.copy_(old.bias)
            model.base_model.set_submodule(name, new)
    return model


def logits(model, recipe, tokens):
    with te.autocast(recipe=recipe):
        return model(tokens[:, :-1], use_cache=False).logits


def text_loss(model, recipe, tokens):
    return F.cross_entropy(logits(model, recipe, tokens).flatten(0, 1), tokens[:, 1:].flatten())


def fp8_case(name, recipe, seed):
    tokens = rows(load_tokenizer(name), prose(), TOKENS + 1, seed)[:AUDITED_ROWS]
    model = with_te_layers(load_model(name)).eval()
    return fp8guard.audit(model, functools.partial(text_loss, model, getattr(recipes, recipe)(), tokens))


def fp8(args):
    print(f"\n{'':6}{'model':<23}{'recipe':<22}{'loss gap':>15}  cast error  verdict")
    for name, recipe in itertools.product(args.models, ("DelayedScaling", "Float8CurrentScaling")):
        plan = in_child(fp8_case, name, recipe, args.seeds[0])
        print(
            f"{verdict(not plan.keep):<6}{name.split('/')[1]:<23}{recipe:<22}{plan.before.loss:+.3f} +- "
            f"{plan.before.loss_error:.3f}{plan.cast_error:>12.1%}  {plan.verdict}",
            flush=True,
        )
        yield not plan.keep


def ranking_case(name, seed):
    model, tokenizer = with_te_layers(load_model(name)).eval(), load_tokenizer(name)
    texts = [rows(tokenizer, text, TOKENS + 1, seed) for text in (prose(), code())]
    seen = texts[0][:AUDITED_ROWS]
    unseen = torch.cat([text[AUDITED_ROWS : AUDITED_ROWS + JUDGED_ROWS] for text in texts])
    recipe = recipes.NVFP4BlockScaling()
    loss = functools.partial(text_loss, model, recipe, seen)
    sizes = {key: module.weight.numel() for key, module in model.named_modules() if type(module) is te.Linear}
    blocks = {key: int(re.search(r"\.(\d+)\.", key)[1]) for key in sizes}
    ends = [key for key in sizes if blocks[key] in (0, max(blocks.values()))]
    budget = sum(sizes[key] for key in ends) / sum(sizes.values())
    plan, seconds = timed(fp8guard.audit, model, loss, budget)
    assert sum(sizes[key] for key in plan.keep) <= sum(sizes[key] for key in ends)
    steps = seconds / timed(lambda: loss().backward())[1]
    layers = Fp8Layers(model, print)

    @torch.no_grad()
    def predictions(high):
        with layers.outside_fp8(high):
            return logits(model, recipe, unseen).log_softmax(-1)

    exact = predictions(sizes)

    def divergences(high):
        by_token = F.kl_div(predictions(high), exact, reduction="none", log_target=True).sum(-1)
        return by_token.view(len(texts), -1).mean(1).tolist()

    return budget, steps, [divergences(high) for high in ((), ends, plan.keep)]


def ranking(args):
    print(
        f"\n{'':6}{'model':<23}seed  budget  text   all NVFP4  first and last   audit  change  cost in steps"
    )
    for name in args.models:
        for seed in args.seeds:
            budget, steps, found = in_child(ranking_case, name, seed)
            for text, (none, ends, plan) in zip(("prose", "code"), zip(*found, strict=True), strict=True):
                # The audit sees prose. Code only shows how far its choice carries.
                passed = text == "code" or (plan <= MODELS[name] * ends and steps <= MOST_STEPS)
                print(
                    f"{'' if text == 'code' else verdict(passed):<6}{name.split('/')[1]:<23}{seed:>4}"
                    f"{budget:>8.1%}  {text:<5}{none:>11.3f}{ends:>16.3f}{plan:>8.3f}{plan / ends - 1:>+8.0%}"
                    f"{steps:>15.1f}",
                    flush=True,
                )
                yield passed


def linear(inputs, outputs):
    initialize = functools.partial(torch.nn.init.normal_, std=0.5 / math.sqrt(inputs))
    return te.Linear(inputs, outputs, bias=False, init_method=initialize)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
        self.up, self.down = linear(WIDTH, 4 * WIDTH), linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class ByteModel(torch.nn.Module):
    def __init__(self, seed, recipe, *, low_head=True, depth=1):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.recipe, self.low_head = seed, recipe, low_head
        self.symbols = torch.nn.Parameter(0.1 * torch.randn(SYMBOLS, WIDTH))
        self.places = torch.nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(depth)))
        self.norm, self.head = torch.nn.LayerNorm(WIDTH), linear(WIDTH, SYMBOLS)

    def forward(self, tokens):
        x = self.norm(self.blocks(F.embedding(tokens, self.symbols) + self.places))
        return self.head(x) if self.low_head else F.linear(x, self.head.weight)

    def loss(self, index, text=TRAINING, count=8):
        generator = torch.Generator().manual_seed(100_003 * self.seed + index)
        starts = torch.randint(len(text) - CONTEXT - 1, (count, 1), generator=generator)
        tokens = text[starts + torch.arange(CONTEXT + 1)]
        with te.autocast(recipe=self.recipe):
            return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def rate(step):
    decay = 0.55 + 0.45 * math.cos(math.pi * max(0, step - WARMUP) / (STEPS - WARMUP))
    return PEAK_RATE * min((step + 1) / WARMUP, decay)


def head_case(seed, kind):
    """Round-to-nearest drops the small values of the softmax's gradient, which biases an NVFP4 head."""
    bad, keep = kind != "good", None
    recipe = recipes.NVFP4BlockScaling(disable_stochastic_rounding=bad, disable_rht=bad)
    model = ByteModel(seed, recipe, low_head=bad)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    with tempfile.TemporaryDirectory() as folder:
        rules = "default"
        if kind == "planned":
            plan = fp8guard.audit(model, lambda: model.loss(0), budget=0.2)
            keep, rules = (plan.layers[0].name, plan.keep), Path(folder, "rules.yaml")
            rules.write_text(plan.rule_file())
        mode = "enforce" if kind == "planned" else "observe"
        with fp8guard.attach(
            model, optimizer, rules, Path(folder, "run"), mode=mode, clip_grad_norm=1
        ) as guard:
            for step in range(STEPS):
                optimizer.param_groups[0]["lr"] = rate(step)
                (loss := model.loss(step)).backward()
                guard.step(loss, replay=functools.partial(model.loss, step))
            with torch.no_grad():
                return float(model.loss(-1, VALIDATION, 128)), keep


def head(args):
    print(f"\n{'':6}seed  good recipe  NVFP4 head  with the plan  ranked first  plan")
    losses = []
    for seed in args.seeds:
        (good, _), (bad, _), (planned, (first, keep)) = (
            in_child(head_case, seed, kind) for kind in ("good", "bad", "planned")
        )
        losses.append((good, bad, planned))
        print(
            f"{verdict(first == 'head'):<6}{seed:>4}{good:>13.3f}{bad:>12.3f}{planned:>15.3f}  {first:<14}"
            + " ".join(keep),
            flush=True,
        )
        yield first == "head"
    good, bad, planned = np.mean(losses, 0)
    closed = (bad - planned) / (bad - good)
    print(f"{verdict(closed >= 0.5):<6}mean{good:>13.3f}{bad:>12.3f}{planned:>15.3f}  closes {closed:.0%}")
    yield closed >= 0.5


def cost_case(recipe, depth):
    """The model is new, so delayed scaling pays for its first scales. A step here has no optimizer."""
    model = ByteModel(0, recipe(), depth=1)
    fp8guard.audit(model, lambda: model.loss(0))  # for the imports
    model = ByteModel(0, recipe(), depth=depth)
    seconds = timed(fp8guard.audit, model, lambda: model.loss(0))[1]
    return seconds / np.median([timed(lambda: model.loss(0).backward())[1] for _ in range(3)])


def cost(_):
    depths = (1, 4, 16, 64)
    print(f"\n{'':6}{'steps for one batch':<22}" + "".join(f"{4 * depth + 1:>5} layers" for depth in depths))
    for name in ("NVFP4BlockScaling", "MXFP8BlockScaling", "Float8CurrentScaling", "DelayedScaling"):
        steps = [in_child(cost_case, getattr(recipes, name), depth) for depth in depths]
        figures = "".join(f"{each:>12.1f}" for each in steps)
        print(f"{verdict(max(steps) <= MOST_STEPS):<6}{name:<22}{figures}", flush=True)
        yield max(steps) <= MOST_STEPS


def main():
    parts = {part.__name__: part for part in (cost, head, fp8, ranking)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    logging.getLogger("fp8guard").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"On the {KERNELS}.")
    misses = sum(not passed for part in args.parts for passed in parts[part](args))
    print(f"\n{misses} misses.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
