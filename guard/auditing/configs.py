"""The files that keep a list of layers in BF16."""

import glob
import re
from collections.abc import Sequence

import yaml

# Megatron matches names inside one model chunk, without its DDP and half-precision wrappers.
_AROUND_CHUNK = re.compile(r"^(\d+\.(?=module\.|decoder\.|mtp\.))?(module\.)*")
_ONCE = 10**9  # a cooldown that outlasts any run


def rule_file(layers: Sequence[str], extends: str) -> str:
    rule = {
        "name": "audit-plan",
        "when": "step >= 0",
        "layers": [glob.escape(name) for name in layers],
        "action": "bf16",
        "bf16": {"steps": "never"},
        "cooldown": _ONCE,
    }
    # A rule with no layers would switch them all.
    return yaml.safe_dump({"extends": extends, "rules": [rule] if layers else []}, sort_keys=False)


def megatron_file(layers: Sequence[str]) -> str:
    # To Megatron a recipe that names no format is BF16, and a module that nothing matches stays as it is.
    bf16 = {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": {}}
    matchers = {
        name: {"config": "bf16", "type": "glob", "pattern": glob.escape(name), "enabled": True}
        for name in (_AROUND_CHUNK.sub("", layer) for layer in layers)
    }
    return yaml.safe_dump({"configs": {"bf16": bf16}, "matchers": matchers}, sort_keys=False)
