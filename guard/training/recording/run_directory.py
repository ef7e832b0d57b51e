"""Open the run directory on every rank that writes to it."""

import contextlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fp8guard
from fp8guard.errors import GuardError
from fp8guard.incidents.reader import RunReader
from fp8guard.record import Recorder
from fp8guard.record.directory import JOURNAL
from fp8guard.record.journal import unwritten_folds
from fp8guard.record.jsonfiles import LineFollower
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.options import Options


def _versions() -> dict[str, str]:
    found = {"fp8guard": fp8guard.__version__, "torch": str(torch.__version__)}
    for name in ("transformer_engine", "torchao"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def open_recorder(
    run_dir: Path, options: Options, ranks: Ranks, topology: Topology, warn: Callable[[str], None]
) -> Recorder | None:
    """Collective. The first rank opens it first. If any rank cannot, all fail together."""
    recorder, tensors = None, topology.recorded_tensors
    info = {
        "name": options.name,
        "mode": options.mode,
        "rules": os.fspath(options.rules or "default"),
        "world_size": ranks.size,
        "ranks": topology.describe(),
        "versions": _versions(),
    }
    with contextlib.ExitStack() as undo:
        for my_turn in (ranks.is_rank0, not ranks.is_rank0 and bool(tensors)):
            problem = None
            try:
                if my_turn:
                    recorder = Recorder(
                        run_dir, info=info, tensors=tensors, rank=ranks.rank, lead=ranks.is_rank0, warn=warn
                    )
                    undo.callback(recorder.close, "failed")
            except GuardError as error:
                problem = str(error)
            if problem := ranks.first_problem(problem):
                raise GuardError(problem)
        undo.pop_all()
    return recorder


def lasting_cuts(run_dir: Path, ranks: Ranks) -> list[dict[str, Any]]:
    """Collective. The journal's lines, from earlier jobs, that cut the rate for good or undo that."""
    lines: list[dict[str, Any]] = []
    if ranks.is_rank0:  # the other lines grow with the run, and are not worth parsing
        lines = LineFollower(run_dir / JOURNAL, having=b'"lasting_cut"').read()
        lines += unwritten_folds(RunReader(run_dir).state(), lines)
    return ranks.all_gather_object([line for line in lines if "lasting_cut" in line])[0]
