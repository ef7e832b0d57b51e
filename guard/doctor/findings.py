"""From the probes' answers to what works, what does not, and the remedy."""

import importlib.metadata
import importlib.util
import platform
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import fp8guard
from fp8guard.doctor.child import ask
from fp8guard.hooks.reference import loader

_FP8_CAPABILITY = (8, 9)
_INSTALL_TE = "pip install --no-build-isolation 'transformer-engine[pytorch]'"
_Answer = Mapping[str, Any]


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "absent", "warning", "broken"]
    detail: str
    consequence: str = ""
    """What will not work, and the remedy."""


@dataclass(frozen=True)
class DoctorReport:
    versions: dict[str, str]
    checks: list[Check]


def examine(timeout: float) -> DoctorReport:
    """`timeout` is in seconds, for each child process."""
    installed = [
        name for name in ("torch", "transformer_engine", "torchao") if importlib.util.find_spec(name)
    ]
    answers: dict[str, _Answer] = {**ask(["nvml"], timeout)}
    waiting = installed if "torch" in installed else []
    while waiting and "error" not in answers.get("torch", {}):
        answers.update(ask(waiting, timeout))
        waiting = [name for name in waiting if name not in answers]
    torch = answers.get("torch")
    working = torch is not None and "error" not in torch
    libraries = {
        name: answers[name] if working else {"error": "it needs a working torch"} for name in installed
    }
    versions, outdated = _versions()
    checks = [
        _torch(torch),
        _fp8(torch if working else None, answers["nvml"]),
        _transformer_engine(libraries.get("transformer_engine"), versions.get("transformer-engine", "")),
        _torchao(libraries.get("torchao"), versions.get("torchao", ""), "transformer_engine" in installed),
        _nvml(answers["nvml"]),
    ]
    return DoctorReport(versions, checks + outdated)


def _requirements() -> Iterator[tuple[str, str]]:
    """The name and the oldest supported version of each package that fp8guard or an extra of it needs."""
    for line in importlib.metadata.requires("fp8guard") or ():
        if found := re.match(r"([\w.-]+)(?:\[\w+\])?\s*(?:>=([\d.]+))?", line):
            yield found[1], found[2] or ""


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _versions() -> tuple[dict[str, str], list[Check]]:
    versions = {"fp8guard": fp8guard.__version__, "python": platform.python_version()}
    outdated = []
    for name, oldest in sorted(dict(_requirements()).items()):
        try:
            version = versions[name] = str(importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            continue
        if _release(version) < _release(oldest):
            remedy = f"fp8guard may not work with {name} {version}. Upgrade it to {oldest} or later."
            outdated.append(Check(name, "warning", f"{version} is too old", remedy))
    return versions, outdated


def _torch(answer: _Answer | None) -> Check:
    limit = "attach and demo will not work; the commands that read runs and logs will."
    if answer is None:
        return Check("torch", "absent", "not installed", f"Without torch, {limit} Run: pip install torch")
    if "error" in answer:
        return Check("torch", "broken", answer["error"], f"Until torch is reinstalled, {limit}")
    build = (
        f"CUDA {answer['cuda']}" if answer["cuda"] else f"ROCm {answer['hip']}" if answer["hip"] else "CPU"
    )
    return Check("torch", "ok", f"{answer['version']}, built for {build}")


def _fp8(torch: _Answer | None, nvml: _Answer) -> Check:
    limit = "FP8 matrix multiplies will not run in hardware."
    if torch is None:
        return Check("fp8", "absent", "not known without a working torch")
    if not torch["gpus"]:
        remedy = "The demo emulates them on the CPU."
        if nvml.get("gpus"):
            remedy = "The driver has GPUs: " + (
                "check CUDA_VISIBLE_DEVICES, and that the driver is new enough for torch's CUDA."
                if torch["cuda"]
                else "install a CUDA build of torch."
            )
        return Check("fp8", "absent", "torch sees no GPU", f"{limit} {remedy}")
    kinds = Counter((gpu["model"], tuple(gpu["capability"])) for gpu in torch["gpus"])
    detail = ", ".join(f"{n} x {model} (compute capability {c[0]}.{c[1]})" for (model, c), n in kinds.items())
    if torch["hip"]:
        return Check("fp8", "warning", detail, "fp8guard is untested on ROCm, and reads no AMD GPU's health.")
    if old := [model for model, capability in kinds if capability < _FP8_CAPABILITY]:
        remedy = f"On {', '.join(old)}, {limit} They need compute capability 8.9 (Ada, Hopper) or later."
        return Check("fp8", "warning", detail, remedy)
    return Check("fp8", "ok", detail)


def _transformer_engine(answer: _Answer | None, version: str) -> Check:
    name = "transformer-engine"
    if answer is None:
        remedy = "The demo will not run. Outside a GPU training environment: pip install 'fp8guard[demo]'"
        return Check(name, "absent", "not installed", remedy)
    if "error" in answer:
        remedy = "Transformer Engine models cannot be guarded. Mend the error, or rebuild it for this torch: "
        return Check(name, "broken", answer["error"], remedy + _INSTALL_TE)
    details, consequences = [version], []
    if not loader.compiled():
        details.append("the Python wheel without its compiled part")
        consequences.append(
            "`import transformer_engine` fails, also inside libraries that try it, such as transformers, "
            "unless fp8guard.hooks.reference.install() comes first. The demo does that. For real training, "
            f"run: {_INSTALL_TE}"
        )
    if tuple(answer["version"]) > tuple(answer["tested"][1]):
        details.append(
            "newer than the tested {}.{} to {}.{}".format(*answer["tested"][0], *answer["tested"][1])
        )
        consequences.append(
            'This Transformer Engine is untested: start with mode="observe", or upgrade fp8guard.'
        )
    for wanted, label in ((True, "can run"), (False, "cannot run")):
        if recipes := [recipe for recipe, works in answer["recipes"].items() if works == wanted]:
            details.append(f"{label} {', '.join(recipes)}")
    return Check(name, "warning" if consequences else "ok", "; ".join(details), " ".join(consequences))


def _torchao(answer: _Answer | None, version: str, has_te: bool) -> Check:
    if answer is None:
        limit = "With neither Transformer Engine nor torchao, only the loss and gradients can be guarded."
        return Check("torchao", "absent", "not installed", "" if has_te else limit)
    if "error" in answer:
        remedy = "torchao models cannot be guarded. Install the torchao release made for this torch."
        return Check("torchao", "broken", answer["error"], remedy)
    return Check("torchao", "ok", version)


def _nvml(answer: _Answer) -> Check:
    limit = "There will be no GPU metrics, and rules on gpu_* signals will never fire."
    if "error" in answer:
        return Check("nvml", "broken", answer["error"], f"{limit} Check nvidia-smi and nvidia-ml-py.")
    if not answer.get("gpus"):
        remedy = f"{limit} They need NVIDIA's driver and, in a container, its utility capability."
        return Check("nvml", "absent", answer.get("absent", "the driver shows no GPU"), remedy)
    models = Counter(gpu["model"] or "unknown GPU" for gpu in answer["gpus"])
    detail = ", ".join(f"{count} x {model}" for model, count in models.items())
    faults = [f"GPU {gpu['index']} {fault}." for gpu in answer["gpus"] if (fault := _fault(gpu))]
    remedy = " ".join([*faults, "Have that looked at before a long run."]) if faults else ""
    return Check("nvml", "warning" if faults else "ok", detail, remedy)


def _fault(gpu: _Answer) -> str:
    if gpu["lost"]:
        return "has fallen off the bus"
    if gpu["ecc_errors"].get("uncorrected"):
        return "has uncorrected ECC errors"
    return (
        "has memory rows that await or failed a remap" if gpu["remap_pending"] or gpu["remap_failed"] else ""
    )
