"""Import Transformer Engine's unmodified Python on top of the reference kernels.

Each of its modules gets a private `__import__`, which hands out stand-ins. No other library sees them.
"""

import builtins
import dataclasses
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

PACKAGE = "transformer_engine"
EXTENSION = "transformer_engine_torch"


def loaded() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def compiled() -> bool:
    """Whether a compiled part lies in any place where Transformer Engine looks, working or not."""
    spec = importlib.util.find_spec(PACKAGE)
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    return importlib.util.find_spec(EXTENSION) is not None or any(
        library.suffix in (".so", ".dylib", ".dll", ".pyd")
        for folder in folders
        for place in (folder, folder.parent, folder / "wheel_lib")
        for library in place.glob(f"*{PACKAGE}*")
    )


def load() -> str:
    """Import Transformer Engine, and say which version runs where."""
    import torch

    from fp8guard.hooks.reference import device, extension, formats

    version = ".".join(map(str, formats.TE_VERSION))
    if formats.TE_VERSION < (2, 5):
        raise ImportError(f"the reference kernels need transformer-engine 2.5 or later, not {version}")
    _forget()  # a failed bare import leaves submodules behind
    finder = _Finder(
        {**_absent_libraries(torch.cuda.is_available()), "torch": device.torch_for_te()}, device.adapt
    )
    sys.meta_path.insert(0, finder)
    sys.modules[EXTENSION] = extension.build()
    # TE's own switches to load no CUDA library at import.
    switches = {"NVTE_PROJECT_BUILDING": "1", "NVTE_RELEASE_BUILD": "0"}
    before = {name: os.environ.get(name) for name in switches}
    os.environ.update(switches)
    # These are read later too. They choose TE's plain-torch paths, which need no kernel.
    for name in ("NVTE_TORCH_COMPILE", "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_MASKED_SOFTMAX_FUSION"):
        os.environ.setdefault(name, "0")
    try:
        _import_package()
    except BaseException:
        sys.meta_path.remove(finder)
        _forget()
        raise
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
    return f"Transformer Engine {version} on the {'GPU' if torch.cuda.is_available() else 'CPU'}"


def _forget() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in (PACKAGE, EXTENSION)]:
        del sys.modules[name]


def _import_package() -> None:
    # The top-level __init__ imports .pytorch at once and hides its errors, so it runs last.
    spec = importlib.util.find_spec(PACKAGE)
    assert spec is not None and spec.loader is not None
    package = sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    common: Any = importlib.import_module(f"{PACKAGE}.common")
    common.load_framework_extension = _load_extension
    importlib.import_module(f"{PACKAGE}.pytorch")
    spec.loader.exec_module(package)


def _load_extension(framework: str) -> None:
    if framework != "torch":
        raise ImportError(f"there are no reference kernels for {framework}")


def _absent_libraries(gpu: bool) -> dict[str, Any]:
    """Stand-ins for what TE imports but does not need in order to train."""
    from unittest import mock

    def absent(name: str) -> bool:
        return importlib.util.find_spec(name) is None

    stand_ins: dict[str, Any] = {}
    if not gpu or absent("triton"):  # without a driver, a real triton can fail while TE defines its kernels
        triton = stand_ins["triton"] = mock.MagicMock(__version__="3.5.0")
        triton.jit = lambda kernel=None, **_: _TritonKernel(kernel) if kernel else _TritonKernel
        triton.autotune = triton.heuristics = lambda *_, **__: lambda kernel: kernel
    if absent("onnx") or absent("onnxscript"):  # for ONNX export only
        stand_ins.update(onnx=mock.MagicMock(), onnxscript=mock.MagicMock())
    if absent("pydantic"):  # recipes are then plain dataclasses, without type validation
        stand_ins["pydantic"] = SimpleNamespace(dataclasses=dataclasses)
    return stand_ins


class _TritonKernel:
    """Fails at launch, where a mock would leave the output unwritten in silence."""

    def __init__(self, kernel: Any) -> None:
        self.name = kernel.__name__

    def __getitem__(self, grid: object) -> None:
        raise NotImplementedError(f"the reference kernels do not include the Triton kernel {self.name}")


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, stand_ins: Mapping[str, Any], adapt: Callable[[ModuleType], None]) -> None:
        self.stand_ins, self.adapt = stand_ins, adapt
        self.builtins = {**vars(builtins), "__import__": self._import}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith(f"{PACKAGE}."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is not None and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _Loader(fullname, spec.origin, self)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top, *rest = name.split(".")
        if level or top not in self.stand_ins:
            return __import__(name, globals, locals, fromlist, level)
        if top == "torch":
            real = __import__(name, globals, locals, fromlist, level)
            if fromlist and name not in ("torch", "torch.cuda"):
                return real
        module = self.stand_ins[top]
        for part in rest if fromlist else ():
            module = getattr(module, part)
        return module


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, fullname: str, path: str, finder: _Finder) -> None:
        super().__init__(fullname, path)
        self.finder = finder

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.finder.builtins
        super().exec_module(module)
        self.finder.adapt(module)
