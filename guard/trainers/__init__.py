"""One line of attachment for each trainer. A trainer's library is imported only when its module is used."""

import importlib
from types import ModuleType

_MODULES = ("accelerate", "huggingface", "lightning", "megatron", "torchtitan")


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"fp8guard.trainers has no {name!r}. It has {', '.join(_MODULES)}.")
    return importlib.import_module(f"{__name__}.{name}")
