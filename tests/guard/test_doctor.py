"""The doctor, on this environment and on small packages that stand in for broken or GPU-bound ones."""

import json
import subprocess
import sys
import textwrap

import pytest

from fp8guard.cli.main import main
from fp8guard.doctor import examine, findings
from fp8guard.doctor.child import ask
from fp8guard.hooks import reference
from tests.support.nvml import build_fake_nvml

TORCH = """
    from types import SimpleNamespace as _
    __version__, version = "2.8.0", _(cuda="12.8", hip=None)
    cuda = _(
        is_available=lambda: {count} > 0,
        device_count=lambda: {count},
        get_device_name=lambda index: "Fake",
        get_device_capability=lambda index: {capability},
    )
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Put modules ahead of the real ones. The doctor's children take this process's path."""

    def install(torch, transformer_engine="raise OSError('libcudnn.so.9 not found')", torchao="1 / 0"):
        modules = {"torch": torch, "transformer_engine": transformer_engine, "torchao": torchao}
        for name, source in {**modules, "transformer_engine_torch": ""}.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    return install


def checks():
    return {check.name: check for check in examine(timeout=120).checks}


def test_this_environment_without_loading_torch():
    code = "import sys; from fp8guard.cli.main import main; main(); assert 'torch' not in sys.modules"
    output = subprocess.run([sys.executable, "-c", code, "doctor", "--json"], capture_output=True, check=True)
    report = json.loads(output.stdout)
    found = {check["name"]: check for check in report["checks"]}
    assert {"fp8guard", "python", "torch", "transformer-engine", "plotly"} <= report["versions"].keys()
    assert found["torch"]["status"] == "ok" and found["transformer-engine"]["status"] != "broken"
    assert ("without its compiled part" in found["transformer-engine"]["detail"]) == reference.active()


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("print('noise'); raise ImportError('libtorch.so')", "ImportError: libtorch.so"),
        ("import os; print('last words', flush=True); os._exit(3)", "(exit code 3): last words"),
    ],
)
def test_broken_torch(site, capsys, source, detail):
    site(source)
    assert main(["doctor"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "torch broken" in printed and detail in printed and "attach and demo will not work" in printed


def test_hanging_torch(site):
    site("import time; time.sleep(600)")
    assert "no answer within 0.5 s" in ask(["torch"], 0.5)["torch"]["error"]


def test_a_crash_in_one_library_leaves_the_others_examined(site):
    site(TORCH.format(count=2, capability=(9, 0)), transformer_engine="import os; os.kill(os.getpid(), 9)")
    found = checks()
    assert (found["fp8"].status, found["fp8"].detail) == ("ok", "2 x Fake (compute capability 9.0)")
    assert found["transformer-engine"].status == "broken" and "Killed" in found["transformer-engine"].detail
    assert "ZeroDivisionError" in found["torchao"].detail


def test_gpu_too_old_for_fp8(site):
    site(TORCH.format(count=1, capability=(8, 0)))
    found = checks()
    assert found["fp8"].status == "warning" and "8.9" in found["fp8"].consequence
    assert "libcudnn.so.9" in found["transformer-engine"].detail


def test_driver_has_gpus_that_torch_does_not_see(site, tmp_path, monkeypatch):
    fake = build_fake_nvml(tmp_path)
    fake.set(1, uncorrected=2)
    for name in ("LD_LIBRARY_PATH", "FAKE_NVML"):
        monkeypatch.setenv(name, fake.env[name])
    site(TORCH.format(count=0, capability=None))
    found = checks()
    assert "CUDA_VISIBLE_DEVICES" in found["fp8"].consequence
    assert found["nvml"].detail.startswith("2 x ") and "GPU 1 has uncorrected" in found["nvml"].consequence


def test_nothing_installed_but_an_outdated_numpy(tmp_path, monkeypatch):
    (folder := tmp_path / "numpy-1.9.3.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: numpy\nVersion: 1.9.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch", "transformer_engine", "torchao"):
        monkeypatch.setitem(sys.modules, name, None)
    found = checks()
    assert {found[name].status for name in ("torch", "fp8", "transformer-engine", "torchao")} == {"absent"}
    assert "pip install torch" in found["torch"].consequence
    assert "1.24 or later" in found["numpy"].consequence


def test_untested_transformer_engine_and_its_recipes(monkeypatch):
    engine = {
        "version": [3, 0],
        "tested": [[2, 5], [2, 21]],
        "recipes": {"MXFP8": False, "block scaling": True},
    }
    torch = {"version": "2.8.0", "cuda": "12.8", "hip": None, "gpus": []}
    answers = {"transformer_engine": engine, "torch": torch}
    monkeypatch.setattr(findings, "ask", lambda names, _: {name: answers.get(name, {}) for name in names})
    check = checks()["transformer-engine"]
    assert check.status == "warning" and "untested" in check.consequence
    assert "newer than the tested 2.5 to 2.21; can run block scaling; cannot run MXFP8" in check.detail


def test_timeout_must_be_positive(capsys):
    assert main(["doctor", "--timeout", "nan"]) == 2
    assert "positive number" in capsys.readouterr().err
