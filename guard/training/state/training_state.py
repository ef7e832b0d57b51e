"""Everything that a rollback restores: where it lives, and how it is copied out and back."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.names import clean, unwrapped
from fp8guard.hooks.storage import plain_parts
from fp8guard.training.optim.optimizers import SCHEDULED, Optimization
from fp8guard.training.progress import Position
from fp8guard.training.state import rng
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.integrity import Integrity

MODEL, BUFFER, OPTIMIZER, FP8, EXTRA = "model/", "buffer/", "optimizer/", "fp8/", "state/"
_NOT_STATE = SCHEDULED | {"params", "param_names"}


@dataclass
class Snapshot:
    host: HostBuffers = field(default_factory=HostBuffers)
    values: dict[str, Any] = field(default_factory=dict)  # all that is no tensor
    position: Position = field(default_factory=Position)
    guard_state: dict[str, Any] = field(default_factory=dict)  # as plain data
    in_place: Mapping[str, torch.Tensor] | None = None  # the live tensors, where no copy fits
    lent: bool = False  # a checkpoint is being written from it

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self.host.tensors if self.in_place is None else self.in_place


def flat(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name + suffix: part for name, t in tensors.items() for suffix, part in plain_parts(t).items()}


def _has_extra_state(module: torch.nn.Module) -> bool:
    own = type(module).get_extra_state is not torch.nn.Module.get_extra_state
    return own and not type(module).get_extra_state.__module__.startswith("transformer_engine")


class TrainingState:
    def __init__(
        self, model: torch.nn.Module, optimization: Optimization, watch: Fp8Layers, extras: Mapping[str, Any]
    ) -> None:
        self._optimization, self._watch = optimization, watch
        # A module among the extras, such as an EMA, is copied in place like the model.
        self._roots = {"": unwrapped(model)}
        self._roots |= {f"{name}:": m for name, m in extras.items() if isinstance(m, torch.nn.Module)}
        self._objects = {name: o for name, o in extras.items() if not isinstance(o, torch.nn.Module)}
        modules = {p + clean(n): m for p, root in self._roots.items() for n, m in root.named_modules()}
        self._sharded = [m for m in modules.values() if callable(getattr(m, "reshard", None))]
        self._with_extra_state = {name: m for name, m in modules.items() if _has_extra_state(m)}
        self._modules = modules
        self.integrity = Integrity()

    def reshard(self) -> None:
        """After an evaluation FSDP2 keeps gathered weights, which would hide what is restored."""
        for module in self._sharded:
            module.reshard()

    def parameters(self) -> dict[str, torch.Tensor]:
        """The model's by name; those that only an optimizer holds, such as FP32 masters, by position."""
        self.reshard()
        found: dict[str, torch.Tensor] = {
            MODEL + prefix + clean(name): parameter
            for prefix, root in self._roots.items()
            for name, parameter in root.named_parameters()
        }
        named = {id(parameter) for parameter in found.values()}
        others = (p for group in self._optimization.groups for p in group["params"] if id(p) not in named)
        return found | {f"{MODEL}#{index}": parameter for index, parameter in enumerate(others)}

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{BUFFER}{owner}/{name}": buffer
            for owner, module in self._modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None
        }

    def modules(self) -> list[torch.nn.Module]:
        return list(self._modules.values())

    def weights(self) -> dict[str, torch.Tensor]:
        """All that a forward pass depends on, as plain live tensors."""
        scales = {FP8 + name: tensor for name, tensor in self._watch.state().items()}
        return flat(self.parameters() | self.buffers() | scales)

    @torch.no_grad()
    def load_weights(self, saved: Mapping[str, torch.Tensor]) -> None:
        self.restore_weights(saved, self.parameters())
        self._watch.restore({n.removeprefix(FP8): saved[n] for n in saved if n.startswith(FP8)})

    @contextlib.contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Undo what passes inside do to buffers, such as a running mean."""
        slots = [(module._buffers, dict(module._buffers)) for module in self._modules.values()]
        saved = {name: part.clone() for name, part in flat(self.buffers()).items()}
        try:
            yield
        finally:
            for live, before in slots:
                live.update(before)
            for name, buffer in self.buffers().items():
                _overwrite(buffer, name, saved)

    def _slots(self, parameters: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, Any, torch.Tensor]]:
        names = {id(parameter): name.removeprefix(MODEL) for name, parameter in parameters.items()}
        for optimizer in self._optimization.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    yield f"{OPTIMIZER}{names[id(parameter)]}/", optimizer, parameter

    def optimized(self) -> list[str]:
        """The prefix of each parameter's optimizer state."""
        return [prefix for prefix, _, _ in self._slots(self.parameters())]

    def create_optimizer_state(self) -> bool:
        """Have optimizers that have never run make their state, by an update that a restore then undoes."""
        fresh = [optimizer for optimizer in self._optimization.optimizers if not optimizer.state]
        for optimizer in fresh:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            optimizer.step()
            optimizer.zero_grad()
        return bool(fresh)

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

    def optimizer_state(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
        return {prefix: dict(o.state[p]) for prefix, o, p in self._slots(parameters) if p in o.state}

    def live(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The live tensors, not copies and perhaps sharded, and a copy of everything else."""
        tensors = self.parameters()
        moments = self.optimizer_state(tensors)
        tensors |= self.buffers() | {FP8 + name: tensor for name, tensor in self._watch.state().items()}

        def lift(name: str, leaf: Any) -> dict[str, Any]:
            if not isinstance(leaf, torch.Tensor):
                return {"value": copy.deepcopy(leaf)}
            tensors[name] = leaf
            return {"tensor": name, "on_host": leaf.is_cpu}

        def lift_moment(prefix: str, key: str, leaf: Any) -> dict[str, Any]:
            lifted = lift(f"{prefix}{key}", leaf)
            parameter = tensors[MODEL + prefix.removeprefix(OPTIMIZER)[:-1]]
            if isinstance(leaf, torch.Tensor) and type(leaf) is not torch.Tensor:
                local = leaf.to_local() if hasattr(leaf, "to_local") else leaf
                lifted["opaque"] = type(local) is not torch.Tensor or leaf.shape != parameter.shape
            return lifted

        def lift_tree(prefix: str, tree: Any) -> Any:
            return pytree.tree_map_with_path(lambda at, leaf: lift(prefix + pytree.keystr(at), leaf), tree)

        scaler, groups = self._optimization.scaler, self._optimization.groups
        values = {
            "optimizer": {p: {k: lift_moment(p, k, v) for k, v in one.items()} for p, one in moments.items()},
            "optimizers": [type(optimizer).__name__ for optimizer in self._optimization.optimizers],
            # Fused optimizers count their steps in the group.
            "groups": copy.deepcopy([{k: v for k, v in g.items() if k not in _NOT_STATE} for g in groups]),
            "objects": {n: lift_tree(f"{EXTRA}{n}", o.state_dict()) for n, o in self._objects.items()},
            "modules": {n: copy.deepcopy(m.get_extra_state()) for n, m in self._with_extra_state.items()},
            "scaler": None if scaler is None else scaler.state_dict(),
            "schedule": self._optimization.schedule_state(),
            "rng": rng.full_state(),
        }
        return tensors, values

    def size(self) -> int:
        """Bytes in a snapshot, counting two moments a weight for an optimizer that has not run yet."""
        tensors, values = self.live()
        size = sum(part.nbytes for part in flat(tensors).values())
        if not values["optimizer"]:
            optimized = (p for group in self._optimization.groups for p in group["params"] if p.requires_grad)
            size += 2 * sum(part.nbytes for p in optimized for part in plain_parts(p).values())
        return size

    def capture(
        self, into: Snapshot, position: Position, guard_state: dict[str, Any], *, in_place: bool = False
    ) -> dict[str, torch.Tensor]:
        """Fill a snapshot. Returns the live tensors that were copied."""
        tensors, into.values = self.live()
        parts = flat(tensors)
        into.in_place = parts if in_place else None
        if not in_place:
            # Extras and buffers may change before the next update: an EMA, or a running mean.
            into.host.fill(parts, {n for n in parts if n.startswith((MODEL, OPTIMIZER)) and ":" not in n})
        into.position, into.guard_state = position, guard_state
        return tensors

    @torch.no_grad()
    def restore(self, saved: Mapping[str, torch.Tensor], values: dict[str, Any]) -> None:
        """Everything but the schedule, which follows the data. Nothing restored aliases what was saved."""
        self.load_weights(saved)
        parameters = self.parameters()
        for prefix, optimizer, parameter in self._slots(parameters):
            before = optimizer.state.pop(parameter, {})
            if prefix in values["optimizer"]:
                optimizer.state[parameter] = {
                    key: _revive(leaf, saved, before.get(key), parameter)
                    for key, leaf in values["optimizer"][prefix].items()
                }
        for group, kept in zip(self._optimization.groups, values["groups"], strict=False):
            for key in group.keys() - kept.keys() - _NOT_STATE:
                if key == "step":  # the optimizer first ran after the snapshot
                    del group[key]
            group.update(copy.deepcopy(kept))
        self._restore_objects(saved, values, next(iter(parameters.values())))
        if values["scaler"] and self._optimization.scaler is not None:
            self._optimization.scaler.load_state_dict(values["scaler"])
        if values["rng"] is not None:
            rng.restore(values["rng"])

    def restore_weights(self, saved: Mapping[str, torch.Tensor], parameters: dict[str, torch.Tensor]) -> None:
        for name, part in flat(parameters).items():
            if name in saved:
                part.copy_(saved[name])
        for name, buffer in self.buffers().items():
            if name in saved and type(buffer) is torch.Tensor and saved[name].shape != buffer.shape:
                owner, attribute = name.removeprefix(BUFFER).rsplit("/", 1)  # a cache that has grown since
                self._modules[owner]._buffers[attribute] = saved[name].to(buffer.device, copy=True)
            else:
                _overwrite(buffer, name, saved)

    def _restore_objects(self, saved: Mapping[str, Any], values: dict[str, Any], like: torch.Tensor) -> None:
        for name, owner in self._objects.items():
            if name not in values["objects"]:
                continue
            leaves = pytree.tree_flatten_with_path(owner.state_dict())[0]
            now = {f"{EXTRA}{name}{pytree.keystr(at)}": leaf for at, leaf in leaves}

            def revive(leaf: dict[str, Any], now: dict[str, Any] = now) -> Any:
                current = now.get(leaf.get("tensor", ""))
                return _revive(leaf, saved, current.clone() if torch.is_tensor(current) else None, like)

            owner.load_state_dict(pytree.tree_map(revive, values["objects"][name], is_leaf=_is_lifted))
        for name, module in self._with_extra_state.items():
            if name in values["modules"]:
                module.set_extra_state(copy.deepcopy(values["modules"][name]))


def _is_lifted(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    if node.keys() == {"value"}:
        return pytree.tree_structure(node["value"]).is_leaf()  # tree_is_leaf needs torch 2.8
    return node.keys() == {"tensor", "on_host"} and isinstance(node["tensor"], str)


def _overwrite(tensor: torch.Tensor, name: str, saved: Mapping[str, torch.Tensor]) -> bool:
    parts = flat({name: tensor})
    if any(
        n not in saved or (saved[n].shape, saved[n].dtype) != (p.shape, p.dtype) for n, p in parts.items()
    ):
        return False
    for part_name, part in parts.items():
        # An expanded view cannot be written, and holds nothing that training could have changed.
        if part.is_contiguous() or 0 not in part.stride():
            part.copy_(saved[part_name])
    return True


def _revive(leaf: dict[str, Any], saved: Mapping[str, torch.Tensor], current: Any, like: torch.Tensor) -> Any:
    if "value" in leaf:
        return copy.deepcopy(leaf["value"])
    name = leaf["tensor"]
    if isinstance(current, torch.Tensor) and _overwrite(current, name, saved):
        return current
    # As an optimizer would make it: sharded and strided like its parameter.
    if name.startswith(OPTIMIZER) and saved[name].dim() and plain_parts(like).keys() == {""}:
        moment = torch.zeros_like(like, dtype=saved[name].dtype)
        on_device = moment.is_cpu == leaf["on_host"] or hasattr(like, "to_local")
        if on_device and _overwrite(moment, name, saved):
            return moment
    return saved[name].to("cpu" if leaf["on_host"] else like.device, copy=True)
