"""Run a function as soon as the script has imported a module."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from fp8guard.trainers.patches import Patches

Hook = Callable[[ModuleType], None]


def after_import(hooks: Mapping[str, Hook]) -> None:
    """Each hook runs before any other module can copy a name out of the one that it is for."""
    sys.meta_path.insert(0, _Finder(hooks))
    for name, hook in hooks.items():
        if name in sys.modules:
            hook(sys.modules[name])


class _Finder:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks
        self._searching: set[str] = set()  # another finder may ask all the others in turn, too

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = next(filter(None, (each.find_spec(name, path, target) for each in sys.meta_path)), None)
        finally:
            self._searching.remove(name)

        def execute(original: Hook, module: ModuleType) -> None:
            original(module)
            if module.__name__ == name:  # an archive's modules share one loader
                self._hooks[name](module)

        if spec is not None and spec.loader is not None:
            Patches().wrap(spec.loader, "exec_module", execute)
        return spec
