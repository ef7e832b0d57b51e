"""How the parts of a guard that keep state hear of a step, and of a rollback."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fp8guard.hooks.protocol import Numerics
from fp8guard.rules.intervention import Intervention
from fp8guard.rules.verdict import Verdict
from fp8guard.training.flags import Flag, Flags, Votes
from fp8guard.training.progress import Position

LossClosure = Callable[[], Any]


@dataclass(frozen=True)
class Step:
    """A step that has been decided. All but `numerics` is the same on every rank."""

    number: int
    run: Mapping[str, float]
    votes: Votes
    numerics: Numerics
    verdicts: Sequence[Verdict]
    plan: Sequence[Intervention]
    cause: str | None
    troubled: bool
    """A rule that would drop the update held, whether or not it fired, or a trial is open."""
    commanded: Sequence[Intervention] = ()
    """By an operator, and carried out after the update."""
    batches: tuple[int, ...] = ()
    """The positions of this rank's batches, if the guard draws them."""
    late: bool = False
    """It was judged after its update. The next step's passes may have run, and the gradients are theirs."""
    held: bool = False
    """The device has held its update back."""
    postponed: Sequence[str] = ()
    """The actions that it leaves to the next step."""

    @property
    def actions(self) -> tuple[str, ...]:
        return _names(each for each in (*self.plan, *self.commanded) if each.applied)

    @property
    def proposed(self) -> tuple[str, ...]:
        """Also what is only recorded, and a rollback that has been sent to trial."""
        asked = (Intervention(verdict, action) for verdict in self.verdicts for action in verdict.actions)
        waiting = (each for each in asked if each.needs_trial or each.action in self.postponed)
        return _names((*self.plan, *self.commanded, *waiting))

    @property
    def dropped(self) -> bool:
        """Whether the guard drops the update."""
        return any(each.applied and each.drops_update for each in self.plan)

    @property
    def would_drop(self) -> bool:
        """Whether it would, if it enforced its rules."""
        return any(each.would_drop for each in self.plan)

    @property
    def updated(self) -> bool:
        return not self.dropped and not self.votes.any(Flag.SCALER_SKIPS)

    @property
    def healthy(self) -> bool:
        return not (self.troubled or self.would_drop)


def _names(interventions: Iterable[Intervention]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.action for each in interventions if not each.repeat))


@dataclass(frozen=True)
class Restore:
    """The state that a rollback has returned to."""

    position: Position
    guard_state: Mapping[str, Any]
    cause: Intervention


class Callback:
    """The methods come in the order of a step, on every rank. Each does nothing unless it is overridden."""

    def pre_step(self) -> None:
        """The passes are over, and nothing has been measured yet."""

    def flags(self) -> Flags:
        """What this rank must tell the others."""
        return {}

    def needs_wait(self) -> bool:
        """Whether this step must be judged before the next one begins. The same on every rank."""
        return False

    def wants_wait(self) -> bool:
        """The same for what this rank alone knows. The others hear of it a step later."""
        return False

    def post_launch(self, flags: Flags) -> None:
        """Only on a step that is judged late: its update is queued, and the next passes will follow.

        The methods below hear of it after those passes, and `on_step_end` must then leave the model alone.
        """

    def post_exchange(self, run: Mapping[str, float]) -> None:
        """All ranks know the run signals, and no rule has read them yet."""

    def post_decision(self, step: Step) -> None:
        """Before the plan is announced, and before the update."""

    def post_update(self, step: Step) -> None:
        """The update has landed or been dropped. The other actions come next."""

    def on_rollback(self, restore: Restore | None) -> None:
        """The weights have been replaced: by a rollback, or with None by a load. Also between steps."""

    def on_step_end(self, step: Step) -> None:
        """All actions have been carried out."""


class Callbacks(Callback):
    """Calls its members in the order in which they were added."""

    def __init__(self) -> None:
        # Each member overrides few of the methods, and to call the others would be most of the work.
        self._hooks: dict[str, list[Any]] = {name: [] for name in vars(Callback) if not name.startswith("_")}

    def add(self, members: Iterable[Callback]) -> None:
        for member, (name, hooks) in itertools.product(members, self._hooks.items()):
            if getattr(type(member), name) is not getattr(Callback, name):
                hooks.append(getattr(member, name))

    def pre_step(self) -> None:
        for hook in self._hooks["pre_step"]:
            hook()

    def flags(self) -> dict[Flag, bool]:
        flags: dict[Flag, bool] = {}
        for hook in self._hooks["flags"]:
            flags.update(hook())
        return flags

    def needs_wait(self) -> bool:
        return any(hook() for hook in self._hooks["needs_wait"])

    def wants_wait(self) -> bool:
        return any(hook() for hook in self._hooks["wants_wait"])

    def post_launch(self, flags: Flags) -> None:
        for hook in self._hooks["post_launch"]:
            hook(flags)

    def post_exchange(self, run: Mapping[str, float]) -> None:
        for hook in self._hooks["post_exchange"]:
            hook(run)

    def post_decision(self, step: Step) -> None:
        for hook in self._hooks["post_decision"]:
            hook(step)

    def post_update(self, step: Step) -> None:
        for hook in self._hooks["post_update"]:
            hook(step)

    def on_rollback(self, restore: Restore | None) -> None:
        for hook in self._hooks["on_rollback"]:
            hook(restore)

    def on_step_end(self, step: Step) -> None:
        for hook in self._hooks["on_step_end"]:
            hook(step)
