"""Write the weights of a run's newest checkpoint to a plain file, without optimizer or guard state."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

from fp8guard.errors import GuardError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="DIR", type=Path, help="a run directory, or one of its checkpoints")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, required=True, help="a .safetensors or .pt file"
    )
    parser.add_argument("--rank", type=int, metavar="N", help="only the weights that this rank held")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise GuardError("Reading a checkpoint needs torch. Install it; a CPU build is enough.")
    from fp8guard.training.checkpoint import export

    stored = export.newest_checkpoint(args.source, lambda text: print(f"warning: {text}", file=sys.stderr))
    weights = export.read_weights(stored, args.rank)
    export.write_weights(weights, args.output)
    step = stored.manifest["step"]
    result = {
        "output": str(args.output),
        "checkpoint": str(stored.path),
        "step": step,
        "tensors": len(weights),
    }
    print(
        json.dumps(result) if args.json else f"Wrote {len(weights)} tensors of step {step} to {args.output}"
    )
    return 0
