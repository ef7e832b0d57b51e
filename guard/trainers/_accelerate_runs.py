"""Follow an Accelerator, and give each model that it trains a guard.

Optimizers that were prepared together begin under one guard, since one loss may train several models. Those
that turn out to step apart, and those that are prepared for a later model, get a guard of their own.
"""

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fp8guard.trainers import _accelerate_shared as shared
from fp8guard.trainers._accelerate_checkpoints import Checkpoints
from fp8guard.trainers._accelerate_run import Loss, Run
from fp8guard.trainers.averages import distance
from fp8guard.trainers.patches import Patches
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.options import OptionError

# These describe one model, or take something that a process has only once.
_FOR_THE_FIRST = (
    *("state", "scheduler", "gather_weights", "cuda_graphs", "flops_per_token", "peak_flops"),
    *("probe_every", "port", "trackers"),
)


class Family:
    """The accelerators whose guards know of each other: one after `attach`, and all under `fp8guard run`."""

    def __init__(self) -> None:
        self.members: weakref.WeakKeyDictionary[Runs, None] = weakref.WeakKeyDictionary()  # it keeps order
        self._uses: collections.Counter[Path | None] = collections.Counter()  # of each run directory

    @contextlib.contextmanager
    def starting(self) -> Iterator[bool]:
        """Encloses the building of a guard, and says whether there is to be one."""
        yield True

    @property
    def occupied(self) -> bool:
        return any(run.guard is not None for member in self.members for run in member.active)

    def is_anothers(self, run_dir: Path | None) -> bool:
        """Whether another trainer's guard is open there."""
        return False

    def place(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options of one more guard. A later model's run directory is beside the first one's."""
        first = Path(options["run_dir"]).expanduser().absolute() if options["run_dir"] else None
        number = self._uses[first] = max(self._uses[first], self.is_anothers(first)) + 1
        if number > 1:
            name = options.get("name")
            options = {
                **options,
                "run_dir": first and f"{first}-{number}",
                "name": name and f"{name}-{number}",
            }
        if not self.occupied:
            return options
        shared = {name: value for name, value in options.items() if name not in _FOR_THE_FIRST}
        return shared | {"sigterm_grace": 0, "expect_fp8": False}


class Runs:
    def __init__(self, accelerator: Any, options: dict[str, Any], family: Family) -> None:
        self._accelerator, self._options, self._family = accelerator, options, family
        family.members[self] = None
        # Only its optimizers keep a run alive, so a model that the script drops is freed.
        self._all: weakref.WeakKeyDictionary[Run, None] = weakref.WeakKeyDictionary()
        self._step_patches: weakref.WeakSet[Patches] = weakref.WeakSet()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers, and models that have none
        self._patches, self._judging = Patches(), False
        self._checkpoints = Checkpoints(accelerator, self, self._patches)
        for name in ("prepare", "accumulate", "backward", "log", "free_memory", "end_training"):
            self._patches.wrap(accelerator, name, getattr(self, f"_{name}"))
        for name in ("wait_for_everyone", "get_state_dict"):
            self._patches.wrap(accelerator, name, self._before_export)
        shared.follow_clipping(self._patches, accelerator, self._clipping)
        accelerator._fp8guard = self
        self._patches.on_undo(lambda: vars(accelerator).pop("_fp8guard"))
        self.discover()

    @staticmethod
    def of(accelerator: Any) -> "Runs | None":
        found: Runs | None = vars(accelerator).get("_fp8guard")
        return found

    @property
    def attached(self) -> bool:
        return any(run.handle is not None for run in self.active)

    def attach(self, replay: LossClosure | None) -> TrainerGuard:
        """Open the first guard now. Closing that one closes them all."""
        (run,) = self.active
        run.replay = replay
        try:
            self.open(run)
        except BaseException:
            self.close()
            raise
        assert run.guard is not None
        self._options = {**self._options, "clip_grad_norm": None}  # it was not meant for a later model
        run.handle, run.on_end = run.guard, self.close
        return run.handle

    def close(self) -> None:
        self._patches.undo()
        self._family.members.pop(self, None)
        for patches in list(self._step_patches):
            patches.undo()
        with contextlib.ExitStack() as ending:  # each may raise the `stop` of its last step
            for run in reversed(self.active):
                ending.callback(run.end)

    def rest(self) -> None:
        """Close the guards until their models train again, but not one that the script holds."""
        for run in self.active:
            if run.guard is not None and run.handle is None:
                self._rest(run)

    def _rest(self, run: Run) -> None:
        run.close()
        run.wait(self.open)

    @property
    def active(self) -> list[Run]:
        return [run for run in self._all if not run.ended]

    def _add(self, optimizers: list[Any], given: dict[str, Any]) -> Run:
        self._all[run := Run(self._accelerator, optimizers, given, self._averages)] = None
        return run

    def _run_of(self, weights: set[int]) -> Run | None:
        return next((run for run in self.active if run.covers(weights)), None)

    def discover(self) -> None:
        for optimizer in self._accelerator._optimizers:
            if optimizer in self._seen:
                continue
            self._seen.add(optimizer)
            unopened = next((run for run in self.active if run.options is None and not run.state), None)
            run = self._run_of(shared.weights([optimizer])) or unopened or self._add([], self._options)
            if run.options is None:
                run.keep([*run.optimizers, optimizer])
                run.wait(self.open)
            self._follow(optimizer, run)

    def _follow(self, optimizer: Any, run: Run) -> None:
        if "_fp8guard_run" not in vars(optimizer):
            self._step_patches.add(patches := Patches())
            patches.wrap(optimizer, "step", functools.partial(self._step, optimizer))
            patches.on_undo(lambda: vars(optimizer).pop("_fp8guard_run"))
        optimizer._fp8guard_run = run

    def open(self, run: Run) -> TrainerGuard | None:
        if run.guard is not None or run.ended:
            return run.guard
        with self._family.starting() as wanted:
            if not wanted:
                return None
            if run.options is None:
                run.find_models()
                self._adopt(run)
                run.options = self._family.place(run.given_in_project)
            run.open()
            assert run.guard is not None
            # A save would no longer pass through our patches.
            run.guard.patches.on_undo(run.guard.checkpoints.close)
            self._checkpoints.follow()
        for other in self.active:  # it may have taken this one's model for a teacher
            if not set(other.others).isdisjoint(run.trained):
                other.others = [model for model in other.others if model not in run.trained]
                self.reopen(other)
        return run.guard

    def _between_steps(self) -> None:
        """By the next pass, the script has stepped its scheduler and its own counters."""
        if (guard := self._checkpoints.only_guard) is not None and guard.pending is None:
            guard.between_steps()

    def reopen(self, run: Run, *, keep_state: bool = True) -> None:
        was_open = run.guard is not None
        run.close(keep_state=keep_state)
        if not was_open or self.open(run) is None:
            run.wait(self.open)

    def split(self, run: Run, part: list[Any]) -> None:
        """The larger of the two keeps the run directory and the options."""
        if not (rest := [each for each in run.optimizers if each not in part]):
            return
        sizes = [sum(map(torch.numel, shared.parameters(each))) for each in (part, rest)]
        stays = sizes[0] >= sizes[1]
        new = self._add(rest if stays else part, run.given)
        new.losses, new.trained = run.losses, run.trained
        new.keep(new.optimizers)
        run.keep(part if stays else rest)
        new.others = [m for m in run.others if distance(m, new.trained) < distance(m, run.trained)]
        run.others = [model for model in run.others if model not in new.others]
        run.stepped, run.averages = set(), {}
        for optimizer in new.optimizers:
            self._follow(optimizer, new)
        new.wait(self.open)
        self.reopen(run, keep_state=stays)

    def _join(self, run: Run, optimizer: Any) -> None:
        """A later optimizer of the same model begins a new run if it takes over all the weights."""
        replaces = self._accelerator.scaler or shared.weights(run.optimizers) <= shared.weights([optimizer])
        if not run.has_verdict(optimizer) and replaces:
            run.keep([optimizer])
            self.reopen(run, keep_state=False)
        else:
            run.keep([*run.optimizers, optimizer])
            run.in_step = False
            self.reopen(run)
            if run.guard is not None:
                run.guard.expect_change(reason="another optimizer has begun to train the model")

    def _adopt(self, opening: Run | None = None) -> None:
        """Give each model that has no optimizer to the run whose weights it is nearest to."""
        for index, model in enumerate(self._accelerator._models):
            if model in self._seen or any(model in run.trained for run in self.active):
                continue
            gap, run = self._nearest(model, opening)
            if run is not None and run is opening:
                run.others.append(model)
            elif run is not None and gap < math.inf:
                run.averages[f"{'teacher' if gap else 'copy'}{index}"] = model
            self._seen.add(model)

    def _nearest(self, average: Any, preferred: Run | None) -> tuple[float, Run | None]:
        runs = sorted(self.active, key=lambda run: run is not preferred)
        gaps = ((distance(average, run.trained), run) for run in runs)
        return min(gaps, key=lambda pair: pair[0], default=(math.inf, None))

    def _averages(self, run: Run) -> dict[str, Any]:
        """Other registered objects, such as schedules and counters, follow the data and never go back."""
        self._adopt()
        owned = {id(each) for other in self.active for each in (*other.averages.values(), *other.others)}
        for index, each in enumerate(self._accelerator._custom_objects):
            if id(each) not in owned:
                gap, owner = self._nearest(each, run)
                if owner is not None and gap < math.inf:
                    owner.averages[f"registered{index}"] = each
        trained = {id(model) for other in self.active for model in other.trained}
        return {name: each for name, each in run.averages.items() if id(each) not in trained}

    def end_steps(self) -> None:
        """Some optimizers have not stepped with the others, and the loop has moved on."""
        for run in self.active:
            if run.guard is not None and run.guard.pending is not None:
                run.end_step()
                part = run.sharing_models(run.stepped)
                run.in_step = run.stepped.issuperset(part)
                self.split(run, part)

    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        self.discover()
        for run in self.active:
            if run.options is None:  # the model may come after its optimizer
                run.find_models()
                run.wait(self.open)
        return prepared

    def _accumulate(self, original: Callable[..., Any], *models: Any) -> Any:
        for run in self.active:
            if any(model is own for model in models for own in run.trained):
                self.open(run)
        self._between_steps()
        return original(*models)

    def _backward(self, original: Callable[..., None], loss: Any, **kwargs: Any) -> None:
        if self._judging:  # it is the replay's
            return original(loss, **kwargs)
        self.discover()
        self.end_steps()
        self._between_steps()
        self._adopt()
        runs = self.active
        several = sum(max(len(run.trained), len(run.optimizers)) for run in runs) > 1
        before = {each: _gradients(each) for run in runs for each in run.optimizers} if several else {}
        value = loss.detach().clone()
        original(loss, **kwargs)
        reached = {each for each, gradients in before.items() if _gradients(each) != gradients}
        new = Loss(value, reached)
        for run in runs:
            run.losses = [each for each in run.losses if not each.used]  # it trained another model
            if not reached or not reached.isdisjoint(run.optimizers):
                run.losses.append(new)
        return None

    def _clipping(self, parameters: list[torch.Tensor]) -> list[shared.Clipped]:
        weights, runs = set(map(id, parameters)), self.active
        clipped = [run for run in runs if len(runs) == 1 or run.covers(weights)]
        clipped = [run for run in clipped if not any(map(run.has_verdict, run.optimizers))]
        return [(guard, run.optimizers, run.options or {}) for run in clipped if (guard := self.open(run))]

    def _step(self, optimizer: Any, original: Callable[..., None], closure: Any = None) -> None:
        if not self._accelerator.sync_gradients or optimizer._fp8guard_run.ended:
            return original(closure)
        if optimizer not in (run := optimizer._fp8guard_run).optimizers:
            self._join(run, optimizer)
        elif not run.has_verdict(optimizer) and run.apart_from(optimizer):
            self.split(run, run.joined_to(optimizer))
        if self.open(run := optimizer._fp8guard_run) is None:
            run.losses = []
            return original(closure)
        if closure is not None:
            raise OptionError(
                "The guard needs the gradients before optimizer.step(), so it takes no closure."
            )
        if not run.has_verdict(optimizer):
            self._count_step(run)
        self._judging = True
        try:
            allowed = run.judge(optimizer)
        finally:
            self._judging = False
        original() if allowed else shared.drop_update(optimizer)
        run.after_update()
        return None

    def _count_step(self, stepping: Run) -> None:
        for each in list(self._family.members):
            for run in each.active:
                # To save or to judge takes all ranks, and each frees a dropped accelerator at its own time.
                collective = "checkpoint_every" in self._options or (
                    run.guard and run.guard.has_unjudged_step
                )
                if each is not self and collective and self._accelerator.num_processes > 1:
                    continue
                if run is not stepping and run.count_idle_step(stepping):
                    each._rest(run)

    def _before_export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Scripts make one of these calls before they save the model without the accelerator's state."""
        for guard in filter(None, (run.guard for run in self.active)):
            if guard.has_unjudged_step:
                guard.catch_up(together=False)
        return original(*args, **kwargs)

    def _log(self, original: Callable[..., None], values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        figures = next((run.guard.figures() for run in self.active if run.guard is not None), {})
        original({**values, **figures}, *args, **kwargs)

    def _free_memory(self, original: Callable[..., Any], *objects: Any) -> Any:
        self.rest()
        return original(*objects)

    def _end_training(self, original: Callable[[], None]) -> None:
        if (guard := self._checkpoints.only_guard) is not None:
            guard.end_training()
        self.close()  # first: the process group goes with the original
        original()


def _gradients(optimizer: Any) -> list[Any]:
    """This changes with each backward pass that reaches them, and reads no value."""
    return [(id(p.grad), p.grad._version) for p in shared.parameters([optimizer]) if p.grad is not None]
