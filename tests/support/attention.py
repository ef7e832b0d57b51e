"""Attention as different libraries write it, with a reading of its logits that owes nothing to the guard."""

import numpy as np
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from fp8guard.record import RunReader

WIDTH, HEADS, HEAD, LENGTH, VOCABULARY = 64, 4, 16, 16, 32
ANGLES = torch.outer(torch.arange(LENGTH), 100 ** (-torch.arange(HEAD // 2) / (HEAD // 2)))


def rotated(x):
    a, b = x.chunk(2, -1)
    return torch.cat([a * ANGLES.cos() - b * ANGLES.sin(), b * ANGLES.cos() + a * ANGLES.sin()], -1).to(
        x.dtype
    )


class Mixer(nn.Module):
    """No name in it speaks of attention. Each layout gives batch x tokens x heads x width."""

    def __init__(self, layout="fused", linear=nn.Linear, normalised=False):
        super().__init__()
        self.layout, self.normalised, self.sharpness = layout, normalised, 1
        sizes = {"separate": [WIDTH] * 3, "grouped": [WIDTH, WIDTH // 2, WIDTH // 2], "raw": []}
        self.into = nn.ModuleList(linear(WIDTH, size) for size in sizes.get(layout, [3 * WIDTH]))
        if layout == "raw":
            self.matrix = nn.Parameter(torch.randn(WIDTH, 3 * WIDTH) / 16)
        self.back = nn.Linear(WIDTH, WIDTH)

    def project(self, x):
        if self.layout in ("separate", "grouped"):
            parts = [each(x).unflatten(-1, (-1, HEAD)) for each in self.into]
        elif self.layout == "interleaved":
            parts = self.into[0](x).unflatten(-1, (-1, 3, HEAD)).unbind(3)
        else:
            fused = x @ self.matrix if self.layout == "raw" else self.into[0](x)
            parts = fused.unflatten(-1, (3, -1, HEAD)).unbind(2)
        q, k, v = (each.transpose(1, 2) for each in parts)
        if self.normalised:
            q, k = (self.sharpness * F.rms_norm(each, [HEAD]) for each in (q, k))
        return rotated(q), rotated(k), v

    def forward(self, x):
        if self.layout == "folded":  # the batch and the heads are one axis
            heads = attend(*(each.flatten(0, 1) for each in self.project(x)), is_causal=True)
            heads = heads.unflatten(0, (len(x), -1))
        else:
            heads = attend(*self.project(x), is_causal=True, enable_gqa=True)
        return self.back(heads.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mixer, self.drop = nn.LayerNorm(WIDTH), mixer, nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.mixer(self.norm(x)))


class Decoder(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.tokens, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def own(depth=1, **how):
    return Decoder(*(Layer(Mixer(**how)) for _ in range(depth)))


def te_layer(**how):
    sizes = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd", "device": "cpu"}
    return Decoder(te.TransformerLayer(WIDTH, WIDTH, HEADS, **sizes, **how))


def llama(implementation="sdpa", **how):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "vocab_size": VOCABULARY,
    }
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "attention_bias": True}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, attn_implementation=implementation, **how))


def gpt2(implementation="sdpa", **how):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": WIDTH, "n_layer": 1, "n_head": HEADS, "vocab_size": VOCABULARY, "n_positions": LENGTH}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "embd_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **ends, attn_implementation=implementation, **how))


def tokens(index, rows=4):
    steps = torch.randint(1, 9, (rows, LENGTH + 1), generator=torch.Generator().manual_seed(index))
    return torch.where(steps < 7, 1, steps).cumsum(1) % VOCABULARY


def loss_of(model, index, rows=4):
    batch = tokens(index, rows)
    output = model(batch[:, :-1])
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1).float(), batch[:, 1:].flatten())


@torch.no_grad()
def true_logits(model, index=0, layer=0):
    """Each head's largest magnitude, in the first two sequences, for one of `own`'s layers."""
    x, was_training = model.tokens(tokens(index)[:2, :-1]), model.training
    model.eval()
    for earlier in model.layers[:layer]:
        x = earlier(x)
    q, k, _ = model.layers[layer].mixer.project(model.layers[layer].norm(x))
    model.train(was_training)
    logits = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    return logits.tril().abs().amax((0, 2, 3)) / HEAD**0.5


# A rule that is always pending has its layers sampled on every step.
CLIP_FROM_STEP_3 = """
rules:
  - {name: start, when: step == 3, action: clip-attention}
  - {name: look, when: layer_attention_logit > 0, for: 1000, action: alert}
"""


def recorded_logits(run_dir):
    """The largest of each step that has one."""
    series = RunReader(run_dir).tensor_series("layer_attention_logit")
    peaks = np.fmax.reduce(series.values, axis=1)
    return {
        int(step): float(peak) for step, peak in zip(series.steps, peaks, strict=True) if np.isfinite(peak)
    }


def was_clipped(run_dir):
    """Whether the logits were far above the limit up to the clip, and near it on every later look."""
    logits = recorded_logits(run_dir)
    before, after = ([v for step, v in logits.items() if (step > 4) == later] for later in (False, True))
    assert max(before) > 150 and len(after) > 1 and all(25 < value < 80 for value in after), logits
    return True
