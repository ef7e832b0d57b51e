"""Installing changes a whole process, so most of these tests start one."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8guard.hooks import reference

pytestmark = pytest.mark.skipif(not reference.install(), reason="Transformer Engine is compiled")


def python(code, *path):
    path = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    prelude = "import os, sys\nfrom fp8guard.hooks import reference\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + code], env=environment, capture_output=True, text=True
    )


@pytest.mark.te
def test_it_recovers_from_a_bare_import_says_so_once_and_needs_no_compiled_package():
    result = python("""
assert not reference.active()
try:
    import transformer_engine
except (RuntimeError, OSError):
    print("bare import failed")
sys.modules.update(pydantic=None, onnx=None, onnxscript=None)
assert reference.install() and reference.install() and reference.active()
assert "NVTE_PROJECT_BUILDING" not in os.environ
from fp8guard.demo.training import ClipAndSkip, Run
run = Run()
run.train(2, ClipAndSkip(run))
assert run.model.blocks[0].mlp.up.fp8
""")
    assert result.returncode == 0, result.stderr
    assert result.stdout == "bare import failed\n"
    assert result.stderr.count("reference kernels active") == 1


@pytest.mark.parametrize(
    "library",
    [
        "transformer_engine/wheel_lib/transformer_engine_torch.cpython-312-x86_64-linux-gnu.so",
        "transformer_engine/libtransformer_engine.so",
        "libtransformer_engine.so",
    ],
)
def test_it_never_shadows_a_compiled_build(tmp_path, library):
    for path in (tmp_path / "transformer_engine/__init__.py", tmp_path / library):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    result = python("print(reference.install(), reference.active(), 'torch' in sys.modules)", tmp_path)
    assert (result.stdout, result.stderr) == ("False False False\n", "")


def test_a_missing_wheel_names_the_install_command():
    result = python("sys.modules['transformer_engine'] = None\nreference.install()")
    assert "ImportError" in result.stderr and "pip install 'fp8guard[demo]'" in result.stderr


def test_a_kernel_that_is_not_included_fails_by_name():
    import transformer_engine_torch as tex

    with pytest.raises(NotImplementedError, match="fused_attn_fwd"):
        tex.fused_attn_fwd()


@pytest.mark.te
def test_transformer_engines_files_are_the_ones_that_run():
    import transformer_engine.pytorch as te

    wheel = Path(importlib.util.find_spec("transformer_engine").origin).parent
    assert Path(te.Linear.__init__.__code__.co_filename) == wheel / "pytorch/module/linear.py"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
def test_other_code_sees_no_gpu():
    x = torch.ones(1)
    assert not x.is_cuda and not torch.cuda.is_available()
    for ask in (x.cuda, lambda: x.to("cuda"), lambda: torch.ones(1, device="cuda")):
        with pytest.raises((AssertionError, RuntimeError)):
            ask()


def test_the_patched_tensor_methods_compile_without_a_graph_break():
    def function(x):
        return torch.Tensor.to(x.to(torch.float64), torch.bfloat16) + (1 if x.is_cuda else 2)

    x = torch.ones(2)
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))
