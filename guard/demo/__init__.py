"""A small FP8 training run with injectable faults, shared by the demo, the benchmarks and the tests.

Call `prepare()` before importing the other modules: they import Transformer Engine.
"""

from fp8guard.errors import GuardError


def prepare() -> str:
    """Load the compiled Transformer Engine, or else the reference kernels, and say which."""
    from fp8guard.hooks import reference

    try:
        if reference.install():
            return "reference kernels"
        import torch
        import transformer_engine.pytorch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise GuardError(f"the demo cannot load Transformer Engine: {error}") from error
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        raise GuardError(
            "the compiled Transformer Engine needs a GPU with FP8 (compute capability 8.9 or later). "
            "To use the reference kernels, run in a separate environment: pip install 'fp8guard[demo]'"
        )
    return "compiled Transformer Engine"
