"""One line of attachment for each trainer. A trainer's library is imported only when its module is used."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fp8guard.trainers import accelerate as accelerate
    from fp8guard.trainers import huggingface as huggingface
    from fp8guard.trainers import lightning as lightning
    from fp8guard.trainers import megatron as megatron
    from fp8guard.trainers import megatron_bridge as megatron_bridge
    from fp8guard.trainers import megatron_lm as megatron_lm
    from fp8guard.trainers import torchtitan as torchtitan

_MODULES = (
    "accelerate",
    "huggingface",
    "lightning",
    "megatron",
    "megatron_bridge",
    "megatron_lm",
    "torchtitan",
)


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"fp8guard.trainers has no {name!r}. It has {', '.join(_MODULES)}.")
    return importlib.import_module(f"{__name__}.{name}")
