"""The user's optimizers, schedulers and loss scaler, driven as their own loop would drive them."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from fp8guard.hooks.capture import GraphedModules
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.storage import update_in_place
from fp8guard.training.distributed.wrappers import Wrappers
from fp8guard.training.optim.nesting import every_optimizer, host_copies, innermost
from fp8guard.training.optim.refusals import refuse_capture, refuse_unguardable
from fp8guard.training.optim.slots import Slot
from fp8guard.training.options import Options, listed

# These follow the schedule, and so the data, rather than the weights.
SCHEDULED = frozenset({"lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "weight_decay"})


class Optimization:
    def __init__(
        self, model: torch.nn.Module, optimizer: Any, options: Options, graphs: GraphedModules | None = None
    ) -> None:
        self.wrappers, self.graphs = Wrappers(model), graphs or GraphedModules(model)
        self.outer = listed(optimizer) or [None]
        self.optimizers = [inner for outer in self.outer for inner in innermost(outer)]
        # Their gradients repeat the model's, so they must not count towards the norm.
        self.host_copies = [twin for each in self.every_optimizer() for twin in host_copies(each).values()]
        self._schedulers = listed(options.scheduler)
        self.scaler = options.scaler if options.scaler is not None and options.scaler.is_enabled() else None
        self.wrappers.reshard()
        self._own = list(model.parameters())
        self._known = -1
        self._parameters: list[torch.Tensor] = []
        refuse_unguardable(self._own, self.every_optimizer(), options)

    @contextlib.contextmanager
    def capture_refused(self) -> Iterator[None]:
        """Only a `capturable` optimizer can be captured, so no other gets a hook."""
        with contextlib.ExitStack() as hooks:
            for optimizer in self.optimizers:
                if getattr(optimizer, "capturable", False) or getattr(optimizer, "defaults", {}).get(
                    "capturable"
                ):
                    hooks.enter_context(optimizer.register_step_pre_hook(untraced(refuse_capture, Tracing())))
            yield

    def require_control(self) -> None:
        """Raise on a step that the guard could not see through, for reasons that attach could not know."""
        refuse_capture()
        self.wrappers.refuse_join()

    def host_gradients(self) -> list[torch.Tensor]:
        """Those that an offloading optimizer has copied during the backward pass."""
        if self.host_copies and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return [twin.grad for twin in self.host_copies if twin.grad is not None]

    def every_optimizer(self) -> list[Any]:
        """All that may hold state: wrappers too, and the parts of one that offloads."""
        return every_optimizer([*self.optimizers, *self.outer])

    def held(self) -> list[torch.Tensor]:
        """All that an optimizer lists. A wrapper that shards the state lists the other ranks' too."""
        groups = (group for each in self.every_optimizer() for group in getattr(each, "param_groups", ()))
        return [parameter for group in groups for parameter in group["params"]]

    def slots(self) -> list[Slot]:
        """Each parameter that is updated where it trains. Keep the list: it takes a pass over them all."""
        offloaded = set(map(id, self.host_copies))
        return [
            Slot(optimizer, index, parameter)
            for optimizer in self.optimizers
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if id(parameter) not in offloaded
        ]

    @property
    def hookable(self) -> list[Any]:
        """A trainer's own optimizer class may never have called torch's constructor."""
        return [each for each in self.optimizers if hasattr(each, "_optimizer_step_post_hooks")]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[torch.Tensor]:
        """The model's first, in its order, so that the norm equals `clip_grad_norm_`'s bit for bit."""
        if (count := sum(len(group["params"]) for group in self.groups)) != self._known:
            self._known = count
            optimized = [slot.parameter for slot in self.slots()]
            self._parameters = list({id(p): p for p in (*self._own, *optimized)}.values())
        return self._parameters

    def learning_rate(self) -> float | torch.Tensor | None:
        rates = [group["lr"] for group in self.groups if group.get("lr") is not None]
        if not rates:
            return None
        rate: float | torch.Tensor = rates[0] if isinstance(rates[0], torch.Tensor) else max(rates)
        return rate

    def unscale(self) -> None:
        if self.scaler is None:
            return
        for optimizer in self.outer:
            try:
                self.scaler.unscale_(optimizer)
            except RuntimeError as error:
                if "already been called" not in str(error):
                    raise

    def share_overflow(self) -> None:
        """Have the scaler skip and back off, for an overflow that it has not seen itself."""
        if self.scaler is not None:
            for optimizer in self.outer:
                for found in self.scaler._found_inf_per_device(optimizer).values():
                    found.fill_(1)

    def update(self) -> None:
        for optimizer in self.outer:
            if self.scaler is None:
                optimizer.step()
            else:
                self.scaler.step(optimizer)

    def advance(self) -> None:
        """What follows every step, dropped or not."""
        if self.scaler is not None:
            self.scaler.update()
        for optimizer in self.outer:
            optimizer._opt_called = True  # or the scheduler warns of a wrong order after a first skip
        for scheduler in self._schedulers:
            if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):  # needs a metric
                scheduler.step()
        self.zero_gradients()

    def zero_gradients(self) -> None:
        if self.graphs.whole:  # a replay writes to the gradients that it was captured with, and sets none
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.zero_()
            return
        for optimizer in self.outer:
            optimizer.zero_grad()

    def drop_stray_gradients(self) -> None:
        """No `zero_grad` reaches a parameter outside the optimizers, so a NaN would stay there for ever."""
        optimized = {id(parameter) for group in self.groups for parameter in group["params"]}
        for parameter in self._own:
            if id(parameter) not in optimized and not self.graphs.whole:
                parameter.grad = None

    def schedule_state(self) -> dict[str, Any]:
        return copy.deepcopy(
            {
                "schedulers": [s.state_dict() for s in self._schedulers if hasattr(s, "state_dict")],
                "groups": [{key: group[key] for key in SCHEDULED & group.keys()} for group in self.groups],
            }
        )

    def load_schedule_state(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        stateful = [scheduler for scheduler in self._schedulers if hasattr(scheduler, "state_dict")]
        for scheduler, saved in zip(stateful, state["schedulers"], strict=False):
            scheduler.load_state_dict(saved)
        for group, saved in zip(self.groups, state["groups"], strict=False):
            update_in_place(group, saved)  # a scheduler's own state leaves the current rate as it is
