"""Plain weights, under the names of the model's own `state_dict`, in a file that needs no fp8guard."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.storage import plain_parts
from fp8guard.training.checkpoint import folder
from fp8guard.training.checkpoint.job import Job, JobQueue, Stages, describe_failure
from fp8guard.training.checkpoint.planning import WritePlanner
from fp8guard.training.checkpoint.reader import Stored
from fp8guard.training.checkpoint.sharding import shard_places
from fp8guard.training.checkpoint.writer import Contents, write
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.state.training_state import MODEL, TrainingState


def newest_checkpoint(source: Path, warn: Callable[[str], None]) -> Stored:
    """`source` is a run directory, or one checkpoint."""
    if not source.is_dir():
        raise GuardError(f"{source} is not a directory. Give a run directory, or one of its checkpoints.")
    single = (source / folder.MANIFEST).exists()
    saved = source / folder.FOLDER
    paths = [source] if single else [saved / name for _, name in folder.published(saved)]
    for path in paths:
        try:
            folder.verify(path)
            return Stored(path)
        except folder.Damaged as error:
            warn(f"checkpoint {path.name} is damaged and passed over: {error}")
    if paths:
        raise GuardError(f"{source} has no checkpoint that is whole.")
    raise GuardError(f"{source} has no checkpoint. Train with attach(..., checkpoint_every=N).")


def read_weights(stored: Stored, rank: int | None = None) -> dict[str, torch.Tensor]:
    """The whole model's, or only those that `rank` held."""
    if rank is not None and not 0 <= rank < stored.world_size:
        raise GuardError(f"There is no rank {rank}: the checkpoint was saved by {stored.world_size}.")
    keys: dict[str, str] = {}
    for saved_rank in range(stored.world_size) if rank is None else [rank]:
        values = stored.values(saved_rank)
        for public, name in values["weights"].items():
            if name not in stored.variants:
                raise GuardError(
                    f"{public} is stored in a form, such as FP8 with its scale, that only its library can "
                    "read. Resume the run and call guard.export(path)."
                )
            key = values["keys"].get(name, name)
            # Buffers such as running means may differ between replicas. The first rank's are taken.
            if keys.setdefault(public, key) != key and name.startswith(MODEL):
                raise GuardError(
                    f"{public} differs between ranks and is no DTensor, so its parts cannot be joined. "
                    "Export each rank's with `fp8guard export DIR --rank N`."
                )
    return {public: stored.read(key) for public, key in keys.items()}


def write_weights(weights: dict[str, torch.Tensor], output: Path) -> None:
    """As safetensors if the name ends so, and else for `torch.load`. An old file is replaced in one step."""
    draft = output.with_name(f".{output.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            if output.suffix == ".safetensors":
                from safetensors.torch import save_file

                save_file(weights, str(draft), metadata={"format": "pt"})
            else:
                torch.save(weights, file)
        draft.replace(output)
    except ImportError as error:
        raise GuardError("Install safetensors to write this file, or end its name in .pt.") from error
    except Exception as error:
        raise GuardError(f"Cannot write {output}: {describe_failure(error)}.") from error
    finally:
        if os.path.exists(draft):
            draft.unlink()


def export_live(state: TrainingState, ranks: Ranks, scratch: Path, output: Path) -> None:
    """Collective. Shards and stages meet in a temporary checkpoint, which the lead rank converts."""
    state.complete_update()
    names = state.weight_names()
    everything = state.parameters() | state.buffers()
    live = {name: everything[name].detach() for name in names.values()}
    tensors = {name: _as_numbers(tensor) for name, tensor in live.items()}
    places = {name: place for name, t in live.items() for place in shard_places({name: t}).values()}
    draft = scratch / f"export-step-{ranks.all_gather_object(uuid.uuid4().hex[:8])[0]}{folder.DRAFT}"

    def stages() -> Stages:
        yield from write(
            draft, Contents(tensors, places, {"weights": names}, {}), WritePlanner(), ranks.rank, ranks.size
        )
        if ranks.is_rank0:
            write_weights(read_weights(Stored(draft)), output)

    worker = JobQueue()
    try:
        job = Job(stages(), ranks, worker)
        job.start()
        job.finish()
    finally:
        worker.wait(None)
        shutil.rmtree(draft, ignore_errors=True)
    if job.failure:
        raise GuardError(f"The weights were not exported: {job.failure}")


def _as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    parts = plain_parts(local)
    if hasattr(local, "dequantize") and type(local).dequantize is not torch.Tensor.dequantize:
        return local.dequantize()
    return next(part for part in parts.values() if part.shape == local.shape)
