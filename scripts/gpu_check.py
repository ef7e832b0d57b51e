"""Check fp8guard on a GPU, in stages. The first four end within five minutes, and the longer ones follow.

  training          no harm, rollbacks, reruns, trials, the audit and checkpoints
  step-time         guarded against plain FP8, on one job of benchmarks/gpu.py
  nccl, nccl-alone  DDP and FSDP2 on up to four GPUs or on two ranks that share one, and on one rank
  megatron-MODE     unedited pretrain_gpt.py takes every action under that kind of CUDA graph
  failures          runs that fail by themselves must end near a sound one
  the rest          the other tests marked `gpu`, every job's step time, and the injected faults

Without a compiled Transformer Engine, the reference kernels run on CUDA tensors and only torchao is timed.
The machine needs torch, numpy and PyYAML, and no installation of fp8guard. If it has no network or lacks
other packages, run `--prepare` elsewhere first and copy the bundle along. The `megatron-` stages need
a checkout of Megatron-LM in MEGATRON_LM.

Exit code: 0 if something passed and nothing failed, 1 if not, 2 if the check cannot start.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

from gpu import bundle
from gpu.stages import ROOT, Stage, run_all, tests

MOST_RANKS = 4
QUICK = ("training", "step-time", "nccl", "nccl-alone")
MEGATRON_GRAPHS = ("transformer_engine", "full_iteration", "local")


def plan(gpus: int) -> list[Stage]:
    """The most valuable first. With no GPU, sizes are cut for a rehearsal."""
    faults = ["benchmarks/faults.py", "--only-guarded", "--no-healthy", "--seeds", "0"]
    on_ranks = tests("tests/gpu/on_ranks.py", "--exitfirst")  # after a failure the ranks are out of step
    # Other test files may import what this machine lacks, so they are not even collected.
    marked = [
        path.relative_to(ROOT)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if "pytest.mark.gpu" in path.read_text("utf-8") and path.name != "test_device_paths.py"
    ]
    return [
        Stage("training", 110, tests("tests/guard/training/test_device_paths.py")),
        Stage("step-time", 90, ["benchmarks/gpu.py", "te-delayed"]),
        Stage("nccl", 60, on_ranks, ranks=min(max(gpus, 2), MOST_RANKS)),
        Stage("nccl-alone", 40, on_ranks, ranks=1),
        *(
            Stage(f"megatron-{mode}", 240, tests("tests/gpu/megatron_graphs.py", "-k", mode))
            for mode in MEGATRON_GRAPHS
        ),
        *(Stage(path.stem.removeprefix("test_"), 300, tests(str(path), "-m", "gpu")) for path in marked),
        Stage("failures", 600, ["benchmarks/failures.py", *(() if gpus else ("--tiny",))]),
        Stage("comparison", 600, ["benchmarks/gpu.py"]),
        Stage("faults", 540, faults if gpus else [*faults, "--faults", "weight-flip"]),
    ]


def count_gpus() -> int:
    """Also prints what the stages will run on."""
    try:
        import torch
    except ImportError:
        print("torch is not installed.")
        return 0
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        print(f"{gpus} x {torch.cuda.get_device_name()}, compute capability {capability}")
    return gpus


def environment(view: Path) -> dict[str, str]:
    # cuBLAS is deterministic only with this workspace. All ranks are on this machine.
    defaults = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    path = os.pathsep.join(filter(None, [str(view), os.environ.get("PYTHONPATH")]))
    ours = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return {**defaults, "OMP_NUM_THREADS": "1", **os.environ, **ours}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, names = parser.add_argument, [stage.name for stage in plan(1)]
    add("--stages", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--quick", dest="stages", action="store_const", const=QUICK, help="only the first four stages")
    add("--tests-only", action="store_true", help="skip the benchmarks")
    add("--patience", type=float, default=1.0, help="multiplies every time limit")
    add("--rehearse", action="store_true", help="on the CPU, with gloo and a tiny model")
    add("--prepare", action="store_true", help="fill the bundle; needs a network and no GPU")
    add("--bundle", type=Path, default=ROOT / "build/gpu-check", help="default: build/gpu-check")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if args.prepare:
        bundle.prepare(args.bundle)
        print(f"Copy {args.bundle} to the GPU machine together with this checkout.")
        return 0
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not (gpus := count_gpus()) and not args.rehearse:
        print("No GPU check ran: there is no CUDA device. --rehearse runs it on the CPU.", file=sys.stderr)
        return 2
    stages = [
        dataclasses.replace(stage, seconds=args.patience * stage.seconds)
        for stage in plan(gpus)
        if stage.name in args.stages and not (args.tests_only and stage.script[0].startswith("benchmarks"))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        bundle.link_checkout(view := Path(scratch))
        lent, missing = bundle.lend(args.bundle, view)
        print(f"From the bundle: {', '.join(lent) or 'nothing'}")
        if missing:
            print(f"Missing, so stages may fail: {', '.join(missing)}. Install them, or see --prepare.")
        return 0 if run_all(stages, environment(view)) else 1


if __name__ == "__main__":
    sys.exit(main())
