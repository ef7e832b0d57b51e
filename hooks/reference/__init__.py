"""Pure-torch kernels that let Transformer Engine's own Python run without its CUDA build.

    from fp8guard.hooks import reference

    reference.install()
    import transformer_engine.pytorch as te

They round as the real kernels do and are far slower: use them for tests, demos and trying rules.
"""

import importlib.util
import sys

from fp8guard.hooks.reference import loader

__all__ = ["active", "install"]


def install() -> bool:
    """Put the reference kernels under Transformer Engine, for the rest of this process.

    Returns whether they are active. Beside a compiled Transformer Engine this does nothing and returns
    False. Raises ImportError if torch or Transformer Engine's wheel is missing.
    """
    if active():
        return True
    if loader.EXTENSION in sys.modules:
        return False
    for package in ("torch", loader.PACKAGE):
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"the reference kernels need {package}, which is not installed. Outside a GPU training "
                "environment, run: pip install 'fp8guard[demo]'",
                name=package,
            )
    if loader.compiled():
        return False
    print(f"fp8guard: reference kernels active ({loader.load()}); not for real training", file=sys.stderr)
    return True


def active() -> bool:
    """Whether Transformer Engine runs on the reference kernels in this process."""
    return loader.loaded()
