"""The questions that may crash or hang whoever asks them. They run in a child process."""

import importlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import Any

_RECIPE_CHECKS = {
    "delayed and current scaling": "check_fp8_support",
    "block scaling": "check_fp8_block_scaling_support",
    "MXFP8": "check_mxfp8_support",
    "NVFP4": "check_nvfp4_support",
}


def _torch() -> dict[str, Any]:
    import torch

    gpus = [
        {"model": torch.cuda.get_device_name(i), "capability": torch.cuda.get_device_capability(i)}
        for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "gpus": gpus,
    }


def _transformer_engine() -> dict[str, Any]:
    import torch

    from fp8guard.hooks import reference

    bare = reference.install()
    importlib.import_module("transformer_engine.pytorch")
    from fp8guard.hooks.te import private

    private.check_fit([])
    recipes = {}
    if not bare and torch.cuda.is_available():
        name = "transformer_engine.pytorch.quantization"  # called fp8 in older releases
        module = importlib.import_module(
            name if importlib.util.find_spec(name) else "transformer_engine.pytorch.fp8"
        )
        checks = {recipe: getattr(module, check, None) for recipe, check in _RECIPE_CHECKS.items()}
        recipes = {recipe: bool(check()[0]) for recipe, check in checks.items() if check}
    return {"version": private.version(), "tested": [private.OLDEST, private.NEWEST], "recipes": recipes}


def _torchao() -> dict[str, Any]:
    importlib.import_module("torchao.float8")
    return {}


def _nvml() -> dict[str, Any]:
    from fp8guard.daemon.nvml import NoDriver, Nvml

    try:
        return {"gpus": [vars(gpu) for gpu in Nvml().read()]}
    except NoDriver as error:
        return {"absent": str(error)}


PROBES: dict[str, Callable[[], dict[str, Any]]] = {
    "torch": _torch,
    "transformer_engine": _transformer_engine,
    "torchao": _torchao,
    "nvml": _nvml,
}


def answer(names: Sequence[str], path: str) -> None:
    """Append a line for each probe as it ends, so that a crash loses only its own."""
    for name in names:
        try:
            result = PROBES[name]()
        except (Exception, SystemExit) as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(result) + "\n")
