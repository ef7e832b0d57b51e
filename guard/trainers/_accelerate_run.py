"""The models that one loss trains in an Accelerate loop, and the guard that is open while they train."""

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.rules.catalog import DROPPING
from fp8guard.trainers import _accelerate_shared as shared
from fp8guard.trainers import settings
from fp8guard.trainers.averages import Averages, with_averages
from fp8guard.trainers.micro_batches import offer_rest
from fp8guard.trainers.patches import Patches
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.waiting import REPLAY

# Its training counts as over once other models have taken as many steps as it has, within these limits.
_LEAST_IDLE, _MOST_IDLE = 16, 1000
_OUT_OF_STEP = "its optimizers do not all step together"


@dataclass(eq=False)
class Loss:
    value: torch.Tensor
    reached: set[Any]  # the optimizers whose gradients it changed, if that is known
    used: bool = False


class Run:
    def __init__(
        self, accelerator: Any, optimizers: list[Any], given: dict[str, Any], find: Callable[["Run"], Any]
    ) -> None:
        """`find` returns the averages that belong to a run."""
        self._accelerator, self._find = accelerator, find
        self.optimizers, self.given = optimizers, given
        self.trained: list[torch.nn.Module] = []
        self.others: list[torch.nn.Module] = []  # prepared with no optimizer: teachers and averages
        self.averages: dict[str, Any] = {}  # those that came later, or are no modules
        self.options: dict[str, Any] | None = None  # made of those given, as its guard first opens
        self.replay: LossClosure | None = None
        self.guard: TrainerGuard | None = None
        self.handle: TrainerGuard | None = None  # what `attach` returned
        self.state: dict[str, Any] | None = None  # of a guard that is closed for now
        self.on_end: Callable[[], None] | None = None
        self.ended = False
        self.losses: list[Loss] = []
        self.stepped: set[Any] = set()
        self.in_step = True  # all its optimizers have so far stepped on every verdict
        self._allowed = True
        self._steps = self._idle = self._turns = 0
        self._hooks = Patches()
        self.find_models()

    @property
    def given_in_project(self) -> dict[str, Any]:
        """The options that were given, with the accelerator's folder as the default for the run's."""
        return {"run_dir": settings.run_dir_under(self._accelerator.project_dir), **self.given}

    def find_models(self) -> None:
        weights = shared.weights(self.optimizers)
        known = dict.fromkeys([*self.trained, *self._accelerator._models])
        self.trained = [model for model in known if not weights.isdisjoint(map(id, model.parameters()))]
        self._size = sum(each.numel() for model in self.trained for each in model.parameters())

    def covers(self, weights: set[int]) -> bool:
        own = {id(parameter) for model in self.trained for parameter in model.parameters()}
        return not (weights.isdisjoint(own) and weights.isdisjoint(shared.weights(self.optimizers)))

    def sharing_models(self, optimizers: Iterable[Any]) -> list[Any]:
        """These, and those of its other optimizers that train a part of the same models."""
        found = set(optimizers)
        for model in (*self.trained, *self.trained):
            weights = set(map(id, model.parameters()))
            own = {each for each in self.optimizers if weights & shared.weights([each])}
            found |= own if own & found else set()
        return [each for each in self.optimizers if each in found]

    def wait(self, start: Callable[["Run"], Any]) -> None:
        """Call `start` at its next training pass. Its models must not keep the optimizers alive."""
        run, method = weakref.ref(self), weakref.WeakMethod(start)

        def on_forward(model: Any, _inputs: Any) -> None:
            if model.training and torch.is_grad_enabled() and (call := method()) and (waiting := run()):
                call(waiting)

        self._hooks.undo()
        self._hooks = Patches()
        for model in self.trained:
            self._hooks.on_undo(model.register_forward_pre_hook(untraced(on_forward, Tracing())).remove)

    def open(self) -> None:
        assert self.options is not None
        self._hooks.undo()
        accelerator, own = self._accelerator, set(self.optimizers)
        models = self.trained + self.others
        models.sort(key=lambda model: (accelerator._models + models).index(model))
        if not self.trained:  # the script has prepared only the optimizer
            models.append(torch.nn.ParameterList(shared.parameters(self.optimizers)))
        schedulers = [each for each in accelerator._schedulers if own.intersection(each.optimizers)]
        averages = Averages(self.trained, functools.partial(self._find, self), self.others)
        options = with_averages({"scheduler": schedulers, **self.options}, averages=averages)
        waits = None if self.replay is None else REPLAY
        self.guard = guard = shared.start(accelerator, models, self.optimizers, options, waits=waits)
        self.options["run_dir"], self._idle = guard.run_dir, 0
        guard.patches.on_undo(self._closed)
        if self.handle is not None:
            self.handle.__dict__ = guard.__dict__  # the script goes on using the object that it has
        if (state := self.state) is not None:
            self.state = None
            guard.load_state_dict(state)

    def close(self, *, keep_state: bool = True) -> None:
        """For now. The FP8 scales stay in the model, where passes may go on changing them."""
        self._hooks.undo()
        if (guard := self.guard) is not None:
            guard.catch_up(together=sys.exc_info()[1] is None)  # the next guard knows nothing of its step
            self.state = {key: value for key, value in guard.state_dict().items() if key != "fp8"}
            self.guard = None
            guard.close()
        if not keep_state:
            self.state = None

    def _closed(self) -> None:
        if self.guard is not None:  # by the script, or by `stop`
            self.guard, self.ended = None, True
            if self.on_end is not None:
                self.on_end()

    def end(self) -> None:
        self._hooks.undo()
        self.ended, self.on_end = True, None
        if self.guard is not None:
            self.guard.close()

    def count_idle_step(self, stepping: "Run") -> bool:
        """Another model has taken a step. Returns whether this one's training seems to be over."""
        self._idle += 1
        steps = _MOST_IDLE if self._size > stepping._size else self._steps  # it may be waiting for its probe
        waited = self._idle > min(max(steps, _LEAST_IDLE), _MOST_IDLE)
        return waited and self.guard is not None and self.handle is None

    def has_verdict(self, optimizer: Any) -> bool:
        """Whether the last verdict is on the gradients that this optimizer is about to use."""
        return bool(self.stepped) and optimizer not in self.stepped and not self.losses

    def judge(self, optimizer: Any) -> bool:
        assert self.guard is not None
        if not self.has_verdict(optimizer):
            self._turns = self._turns + 1 if self.stepped and optimizer not in self.stepped else 0
            if self._turns > 1:
                raise GuardError(
                    "Two optimizers take turns on one prepared model, as in a GAN, and a guard judges one "
                    "loss a step. Prepare each part as a model of its own, and each gets its own guard."
                )
            self.guard.settle()
            for loss in self.losses:
                self.guard.observe(loss.value)
                loss.used = True
            offer_rest(self.guard, [loss.value for loss in self.losses])
            self.losses, self.stepped, self._steps, self._idle = [], set(), self._steps + 1, 0
            if not self.in_step:  # the step ends with the first update, and a bad gradient would stay
                self.guard.wait_from_now_on(_OUT_OF_STEP)
            self._allowed = self.guard.judge(replay=self.replay)
        self.stepped.add(optimizer)
        return self._allowed

    def end_step(self) -> None:
        """Before all its optimizers have stepped. The loop will not clear the gradients of the others."""
        assert self.guard is not None
        guard, decision = self.guard, self.guard.pending
        guard.settle()
        if decision is not None and not DROPPING.isdisjoint(decision.actions):  # which waits for a late step
            guard.zero_gradients()

    def after_update(self) -> None:
        if self.guard is not None and (not self.in_step or self.stepped.issuperset(self.optimizers)):
            self.guard.settle()

    def apart_from(self, optimizer: Any) -> bool:
        """Whether some loss of this step has nothing to do with what that optimizer trains."""
        reached = [loss.reached for loss in self.losses if loss.reached]
        if len({frozenset(each) for each in reached}) < 2:
            return False
        joined = set(self.joined_to(optimizer))
        return any(joined.isdisjoint(each) for each in reached)

    def joined_to(self, optimizer: Any) -> list[Any]:
        joined = self.sharing_models([optimizer])
        for loss in (*self.losses, *self.losses):
            if not loss.reached.isdisjoint(joined):
                joined = self.sharing_models([*joined, *loss.reached])
        return joined

    def keep(self, optimizers: Collection[Any]) -> None:
        self.optimizers = list(optimizers)
        self.losses = [each for each in self.losses if not each.reached or each.reached & set(optimizers)]
        self.find_models()
