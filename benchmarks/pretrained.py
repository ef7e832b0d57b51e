"""A pretrained language model with FP8 layers, and real text for it that ships with Python."""

import argparse
import configparser
import inspect
import json
import logging
import re
import tarfile
from pydoc_data.topics import topics

import torch

from fp8guard import demo

KERNELS = demo.prepare()

import transformer_engine.pytorch as te  # noqa: E402
import transformers  # noqa: E402
from transformer_engine.common.recipe import DelayedScaling  # noqa: E402

NAME = "distilbert/distilgpt2"
FP8_LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_proj")
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_FP8_LAYERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj")


def save_model(folder):
    """Save the model and its tokenizer without the tokens that our texts never use.

    The output layer would otherwise take over half of a step. The texts split into the same tokens as before.
    """
    full = transformers.AutoTokenizer.from_pretrained(NAME, model_max_length=10**9)
    bpe = json.loads(full.backend_tokenizer.to_str())["model"]
    needed = {full.eos_token, *full.tokenize(code()), *full.tokenize(prose())}
    for left, right in reversed(bpe["merges"]):
        if left + right in needed:
            needed |= {left, right}
    kept = sorted(
        (index, token) for token, index in bpe["vocab"].items() if token in needed or len(token) == 1
    )
    tokenizer = type(full)(
        vocab={token: index for index, (_, token) in enumerate(kept)},
        merges=[(left, right) for left, right in bpe["merges"] if left + right in needed],
        pad_token=full.eos_token,
    )
    if tokenizer.tokenize(prose()) != full.tokenize(prose()):
        raise RuntimeError("the smaller vocabulary splits the text differently")
    model = load_model(NAME)
    embeddings = model.get_input_embeddings().weight[[index for index, _ in kept]].detach()
    model.resize_token_embeddings(len(kept)).weight.data.copy_(embeddings)
    for config in (model.config, model.generation_config):
        config.bos_token_id = config.eos_token_id = config.pad_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def load_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def load_model(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def load_fp8_model(source, *, all_train=False):
    """Only the last block has FP8 layers, and by default only it trains, so that one core is quick enough."""
    model = load_model(source).requires_grad_(all_train)
    is_gpt2 = hasattr(model.base_model, "h")
    block = (model.base_model.h if is_gpt2 else model.base_model.layers)[-1].requires_grad_(True)
    for name in FP8_LAYERS if is_gpt2 else LLAMA_FP8_LAYERS:
        old = block.get_submodule(name)
        weight = old.weight.T if is_gpt2 else old.weight  # GPT-2 stores its matrices transposed
        new = te.Linear(*weight.T.shape, bias=old.bias is not None, params_dtype=torch.float32)
        with torch.no_grad():
            new.weight.copy_(weight)
            if old.bias is not None:
                new.bias.copy_(old.bias)
        block.set_submodule(name, new)
    forward, recipe = model.base_model.forward, DelayedScaling()

    def fp8_forward(*args, **kwargs):
        # Generation feeds one token a row, which FP8's shape rules do not allow.
        generating = kwargs.get("past_key_values") is not None
        with te.autocast(enabled=model.training and not generating, recipe=recipe):
            return forward(*args, **kwargs)

    model.base_model.forward = fp8_forward
    return model


@torch.no_grad()
def ruin(model):
    """Shuffle the rows of the matrices that train. Each keeps its values, and so its amax and its norm."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim == 2:
            weight.copy_(weight[torch.randperm(len(weight), generator=generator)])


def code():
    return "\n".join(inspect.getsource(module) for module in (argparse, configparser, logging, tarfile))


def prose():
    """The paragraphs of the language reference that are plain sentences, each of them once."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    plain = (" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z][a-z ]", part))
    return " ".join(dict.fromkeys(part for part in plain if len(part) > 120 and part.endswith(".")))


def rows(tokenizer, text, length, seed):
    """The text as shuffled rows of tokens that do not overlap."""
    tokens = torch.tensor(tokenizer(text)["input_ids"]).unfold(0, length, length)
    return tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(seed))]


def next_token_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model, tokens):
    return float(next_token_loss(model.eval(), tokens))
