"""Everything that a rollback restores: where it lives, and how it is copied out and back."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.names import clean, unwrapped
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.storage import assigned, flat, refresh_caches
from fp8guard.training.distributed.topology import StateSize
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.progress import Position
from fp8guard.training.state import rng
from fp8guard.training.state.frozen import Comparison, FrozenWeights
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.integrity import Integrity
from fp8guard.training.state.leaves import is_lifted, lift, overwrite, revive
from fp8guard.training.state.optimizer_state import OptimizerState
from fp8guard.training.state.weight_copies import WeightCopies

MODEL, BUFFER, OPTIMIZER, FP8, EXTRA = "model/", "buffer/", "optimizer/", "fp8/", "state/"


@dataclass
class Snapshot:
    host: HostBuffers = field(default_factory=HostBuffers)
    frozen: Mapping[str, HostBuffers] = field(default_factory=dict)  # where it shares each frozen weight
    values: dict[str, Any] = field(default_factory=dict)  # all that is no tensor
    position: Position = field(default_factory=Position)
    guard_state: dict[str, Any] = field(default_factory=dict)  # as plain data
    in_place: Mapping[str, torch.Tensor] | None = None  # the live tensors, where no copy fits
    lent: bool = False  # a checkpoint is being written from it

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        if self.in_place is not None:
            return self.in_place
        return {name: host.tensors[name] for name, host in self.frozen.items()} | self.host.tensors


def _has_extra_state(module: torch.nn.Module) -> bool:
    own = type(module).get_extra_state is not torch.nn.Module.get_extra_state
    return own and not type(module).get_extra_state.__module__.startswith("transformer_engine")


def _buffers(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
    return {
        f"{BUFFER}{owner}/{name}": buffer
        for owner, module in modules.items()
        for name, buffer in module._buffers.items()
        if buffer is not None
    }


def _leaves(prefix: str, owner: Any) -> dict[str, Any]:
    leaves = pytree.tree_flatten_with_path(owner.state_dict())[0]
    return {prefix + pytree.keystr(at): leaf for at, leaf in leaves}


def _move_back(loaded: Any, before: Any) -> None:
    """An object's `load_state_dict` may take a new tensor, while a graph holds the old one's address."""
    plain = is_plain(loaded) and is_plain(before)
    if plain and len({(each.shape, each.dtype, each.device) for each in (loaded, before)}) == 1:
        loaded.data = assigned(before, loaded).data


@contextlib.contextmanager
def buffers_kept(modules: Mapping[str, torch.nn.Module]) -> Iterator[None]:
    """Undo what passes inside do to buffers, such as a running mean."""
    slots = [(module._buffers, dict(module._buffers)) for module in modules.values()]
    saved = {name: part.clone() for name, part in flat(_buffers(modules)).items()}
    try:
        yield
    finally:
        for live, before in slots:
            live.update(before)
        for name, buffer in _buffers(modules).items():
            overwrite(buffer, name, saved)


class TrainingState:
    def __init__(
        self,
        model: torch.nn.Module,
        optimization: Optimization,
        fp8: Fp8Layers,
        extras: Mapping[str, Any],
        gather_weights: Callable[[], Any] | None = None,
    ) -> None:
        self._optimization, self._fp8 = optimization, fp8
        self.copies = (
            gather_weights if isinstance(gather_weights, WeightCopies) else WeightCopies(gather_weights)
        )
        self.optimizer_state = OptimizerState(optimization)
        # A module among the extras, such as an EMA, is copied in place like the model.
        self._roots = {"": unwrapped(model)}
        self._roots |= {f"{name}:": m for name, m in extras.items() if isinstance(m, torch.nn.Module)}
        self._objects = {name: o for name, o in extras.items() if not isinstance(o, torch.nn.Module)}
        modules = {p + clean(n): m for p, root in self._roots.items() for n, m in root.named_modules()}
        self._sharded = [m for m in modules.values() if callable(getattr(m, "reshard", None))]
        self._with_extra_state = {name: m for name, m in modules.items() if _has_extra_state(m)}
        self._modules = modules
        self._displaced: dict[tuple[str, torch.Size], torch.Tensor] = {}  # buffers that a graph may hold
        self._first_storages: dict[str, StorageWeakRef] = {}
        self.integrity = Integrity()
        self.frozen = FrozenWeights()
        self.rule_bytes = 0
        """What the rules' windows can add to a snapshot."""

    def reshard(self) -> None:
        """After an evaluation FSDP2 keeps gathered weights, which would hide what is restored."""
        for module in self._sharded:
            module.reshard()
        self.copies.reshard()

    def complete_update(self) -> None:
        """Collective, and between steps only. Some trainers send an update's result during the next pass."""
        self.copies()

    @torch.no_grad()
    def weights_changed(self) -> None:
        """Collective. Call after writing weights and masters in place, to update what is derived from them.

        Call `complete_update` before writing, or the result of the last update may still arrive afterwards.
        """
        for parameter in self.parameters().values():
            refresh_caches(parameter)
        self.copies.refresh()
        self._fp8.refresh_weights()

    def parameters(self) -> dict[str, torch.Tensor]:
        """The model's by name; those that only an optimizer holds, such as FP32 masters, by position."""
        self.reshard()
        found: dict[str, torch.Tensor] = {
            MODEL + prefix + clean(name): parameter
            for prefix, root in self._roots.items()
            for name, parameter in root.named_parameters()
        }
        named = {id(parameter) for parameter in found.values()}
        others = (p for p in self.optimizer_state.parameters() if id(p) not in named)
        return found | {f"{MODEL}#{index}": parameter for index, parameter in enumerate(others)}

    def buffers(self) -> dict[str, torch.Tensor]:
        return _buffers(self._modules)

    def modules(self) -> list[torch.nn.Module]:
        return list(self._modules.values())

    def weights(self) -> dict[str, torch.Tensor]:
        """All that a forward pass depends on, as plain live tensors."""
        scales = {FP8 + name: tensor for name, tensor in self._fp8.state().items()}
        return flat(self.parameters() | self.buffers() | scales)

    @torch.no_grad()
    def load_weights(self, saved: Mapping[str, torch.Tensor]) -> None:
        self.restore_weights(saved, self.parameters())
        self._fp8.restore({n.removeprefix(FP8): saved[n] for n in saved if n.startswith(FP8)})

    def buffers_kept(self) -> contextlib.AbstractContextManager[None]:
        return buffers_kept(self._modules)

    @contextlib.contextmanager
    def addresses_kept(self) -> Iterator[None]:
        """Enclose a load by other code, which gives the optimizer new tensors."""
        before = self.live()[0]
        yield
        with torch.no_grad():
            for name, loaded in self.live()[0].items():
                if name.startswith(OPTIMIZER) and loaded is not before.get(name):
                    _move_back(loaded, before.get(name))

    def _prefixes(self, parameters: Mapping[str, torch.Tensor]) -> dict[int, str]:
        return {id(p): f"{OPTIMIZER}{name.removeprefix(MODEL)}/" for name, p in parameters.items()}

    def optimized(self) -> list[str]:
        """The prefix of each parameter's optimizer state."""
        prefixes = self._prefixes(self.parameters())
        return [prefixes[id(parameter)] for parameter in self.optimizer_state.parameters()]

    def create_optimizer_state(self, values: Mapping[str, Any]) -> bool:
        """Only on the way to `restore`. Whether there was any that these values need and we cannot make."""
        return self.optimizer_state.create(self._prefixes(self.parameters()), values)

    def weight_names(self) -> dict[str, str]:
        """Our name for each tensor in the model's own `state_dict`."""
        self.reshard()
        root, names = self._roots[""], {}
        first = {id(parameter): clean(name) for name, parameter in root.named_parameters()}
        for name, parameter in root.named_parameters(remove_duplicate=False):
            names[clean(name)] = MODEL + first[id(parameter)]
        owners = {id(module): clean(name) for name, module in root.named_modules()}
        for path, module in root.named_modules(remove_duplicate=False):
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    names[clean(f"{path}.{name}").lstrip(".")] = f"{BUFFER}{owners[id(module)]}/{name}"
        return names

    def _model_and_optimizer(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tensors = self.parameters()
        prefixes = self._prefixes(tensors)
        tensors |= self.buffers() | {FP8 + name: tensor for name, tensor in self._fp8.state().items()}
        return tensors, self.optimizer_state.describe(prefixes, tensors)

    def live(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The live tensors, not copies and perhaps sharded, and a copy of everything else."""
        tensors, values = self._model_and_optimizer()

        def lift_tree(prefix: str, tree: Any) -> Any:
            return pytree.tree_map_with_path(lambda at, v: lift(prefix + pytree.keystr(at), v, tensors), tree)

        scaler = self._optimization.scaler
        values |= {
            "objects": {n: lift_tree(f"{EXTRA}{n}", o.state_dict()) for n, o in self._objects.items()},
            "modules": {n: copy.deepcopy(m.get_extra_state()) for n, m in self._with_extra_state.items()},
            "scaler": None if scaler is None else scaler.state_dict(),
            "schedule": self._optimization.schedule_state(),
            "rng": rng.full_state(),
        }
        for key in filter(lambda key: key.startswith(EXTRA), tensors):
            self._has_stayed(key, tensors[key])
        return tensors, values

    def _frozen_parts(self) -> dict[str, torch.Tensor]:
        """Only the model's own. An average among the extras needs no gradient either, but always changes."""
        self.reshard()
        named = self._roots[""].named_parameters()
        return self.frozen.shareable(flat({MODEL + clean(n): p for n, p in named if not p.requires_grad}))

    def frozen_bytes(self) -> int:
        return sum(part.nbytes for part in self._frozen_parts().values())

    def compare_frozen(self) -> Comparison:
        return self.frozen.compare(self._frozen_parts())

    def size(self) -> StateSize:
        """With an estimate for an optimizer that has not run yet."""
        held = sum(part.nbytes for part in flat(self.live()[0]).values())
        rules = self.rule_bytes if self.rule_bytes > 1e6 else 0  # less is lost among Python's own objects
        frozen = self.frozen_bytes()
        return StateSize(held - frozen + self.optimizer_state.bytes_to_come() + rules, frozen)

    def prepare(self, snapshot: Snapshot) -> None:
        """Begin to get the host memory that `capture` would otherwise wait for.

        One rank may call this alone, so it leaves out the objects, whose `state_dict` may be collective.
        """
        frozen = self._frozen_parts()
        if snapshot.position.step and snapshot.frozen.keys() == frozen.keys():
            return  # it has held a trained state of this kind
        self.frozen.prepare(frozen)
        parts = flat(self._model_and_optimizer()[0])
        snapshot.host.prepare({name: part for name, part in parts.items() if name not in frozen})

    def capture(
        self,
        into: Snapshot,
        position: Position,
        guard_state: dict[str, Any],
        *,
        in_place: bool = False,
        compared: bool = False,
    ) -> dict[str, torch.Tensor]:
        """Fill a snapshot. Returns the live tensors that were copied.

        It waits to learn which frozen weights have changed. A caller that has `compared` them itself must
        discard the snapshot if one turns out to have.
        """
        tensors, into.values = self.live()
        parts = flat(tensors)
        into.in_place = parts if in_place else None
        if not in_place:
            if not compared:
                self.compare_frozen().found_change()
            into.frozen = self.frozen.share(self._frozen_parts())
            into.host.fill({n: part for n, part in parts.items() if n not in into.frozen}, staged=True)
        into.position, into.guard_state = position, guard_state
        return tensors

    @torch.no_grad()
    def restore(self, saved: Mapping[str, torch.Tensor], values: dict[str, Any]) -> None:
        """Everything but the schedule, which follows the data. Nothing restored aliases what was saved."""
        self.complete_update()  # or a gather in flight would land on the restored weights
        self.create_optimizer_state(values)
        self.load_weights(saved)
        parameters = self.parameters()
        self.optimizer_state.restore(self._prefixes(parameters), saved, values)
        self.weights_changed()
        self._restore_objects(saved, values, next(iter(parameters.values())))
        if values["scaler"] and self._optimization.scaler is not None:
            self._optimization.scaler.load_state_dict(values["scaler"])
        if values["rng"] is not None:
            rng.restore(values["rng"])

    def restore_weights(self, saved: Mapping[str, torch.Tensor], parameters: dict[str, torch.Tensor]) -> None:
        """Collective. `weights_changed` must follow."""
        self.copies.wait()
        for name, part in flat(parameters).items():
            if name in saved:
                part.copy_(saved[name])
        for name, buffer in self.buffers().items():
            if name in saved and type(buffer) is torch.Tensor and saved[name].shape != buffer.shape:
                owner, attribute = name.removeprefix(BUFFER).rsplit("/", 1)  # a cache that has grown since
                self._displaced[name, buffer.shape] = buffer
                known = self._displaced.get((name, saved[name].shape))
                self._modules[owner]._buffers[attribute] = assigned(
                    known, saved[name].to(buffer.device, copy=True)
                )
            else:
                overwrite(buffer, name, saved)

    def _has_stayed(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether an object still has its first tensor, as a graph needs. A later one may be borrowed."""
        if not is_plain(tensor):
            return False
        storage = StorageWeakRef(tensor.untyped_storage())
        return bool(self._first_storages.setdefault(key, storage) == storage)

    def _restore_objects(self, saved: Mapping[str, Any], values: dict[str, Any], like: torch.Tensor) -> None:
        for name, owner in self._objects.items():
            if name not in values["objects"]:
                continue
            now = _leaves(f"{EXTRA}{name}", owner)

            if not getattr(owner, "restored_in_place", False):
                tensors = {key: leaf for key, leaf in now.items() if torch.is_tensor(leaf)}
                now = {key: t if self._has_stayed(key, t) else t.clone() for key, t in tensors.items()}

            def put_back(leaf: dict[str, Any], now: dict[str, Any] = now) -> Any:
                return revive(leaf, saved, now.get(leaf.get("tensor", "")), like)

            owner.load_state_dict(pytree.tree_map(put_back, values["objects"][name], is_leaf=is_lifted))
            for key, loaded in _leaves(f"{EXTRA}{name}", owner).items():
                _move_back(loaded, now.get(key))
        for name, module in self._with_extra_state.items():
            if name in values["modules"]:
                module.set_extra_state(copy.deepcopy(values["modules"][name]))
