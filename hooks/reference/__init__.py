"""Pure-torch kernels that let Transformer Engine's own Python run without its CUDA build.

    from fp8guard.hooks import reference

    reference.install()
    import transformer_engine.pytorch as te

They round as the real kernels do and are far slower: use them for tests, demos and trying rules.
Products accumulate in FP32, so their last bits differ from a GPU's, by about 0.02%. Run one by one, the norms
and activations gave an H200's values in 99.99% of the elements or more.

`install()` lasts for the life of the process. It gives TE a view of torch that reports an FP8 GPU (see
`device`), and `NVTE_TORCH_COMPILE`, `NVTE_FLASH_ATTN`, `NVTE_FUSED_ATTN` and `NVTE_MASKED_SOFTMAX_FUSION`
then default to 0. FP8 attention needs TE's own emulation, `NVTE_UnfusedDPA_Emulate_FP8=1`. There are no
Triton kernels, no `fullgraph` compile, and no NVFP4 with 4over6, row scales or UE5M3.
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
