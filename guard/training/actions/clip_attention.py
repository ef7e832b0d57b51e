"""The `clip-attention` action. Once started, it keeps every head's logits in bounds."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fp8guard.incidents.incident import name_layers
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.attention.heads import LIMIT, Clip, Heads
from fp8guard.training.callbacks import Callback, LossClosure, Restore, Step
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.events import EventLog
from fp8guard.training.mode import Mode
from fp8guard.training.progress import Progress

_RULE = "attention-clip"
# A clip waits for the device, so clips come further apart while none has to scale a head by more than this.
_SHORTEST, _LONGEST, _SHALLOW = 4, 32, 0.7
_PROBATION = 16
_MOST_UNSEEN = 3


@dataclasses.dataclass
class _Status:
    """The same on every rank. It is saved, and published for the pages."""

    on: bool = False
    since: int | None = None
    ended: str | None = None  # why no rule may start it again
    proved: bool = False  # the loss has stayed down after the first clips
    while_observing: bool = False  # an operator started it then
    heads: int = 0  # scaled so far, each as often as it was


class ClipAttention(Action, Callback):
    def __init__(
        self, heads: Heads, level: LossLevel, mode: Mode, progress: Progress, events: EventLog
    ) -> None:
        self._heads, self._level, self._mode = heads, level, mode
        self._progress, self._events = progress, events
        self._status, self._observed = _Status(), False
        self._interval, self._wait, self._watching, self._unseen = _SHORTEST, 0, False, 0
        self._probation: tuple[float, list[float]] | None = None  # the loss before the first clip, and since

    def is_done(self, wish: Intervention) -> bool:
        return self._status.on or self._status.ended is not None or (self._observed and not wish.applied)

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        if (why := self._heads.why_not()) is not None:
            raise NotApplicable(why)
        return dataclasses.replace(wish, summary=f"clip-attention to logits of {LIMIT:.0f} from now on")

    def after_update(self, plan: Sequence[Intervention]) -> None:
        self._observed = True
        if any(each.applied for each in plan):
            status = self._status
            status.since = status.since if status.on else self._progress.step
            status.on, status.ended, status.while_observing = True, None, not self._mode.enforcing
            self._wait = self._unseen = 0
            self._publish()

    def stop(self) -> str:
        """For an operator. The weights stay as they are, and no rule starts the clip again."""
        self._end("an operator turned it off")
        message = f"step {self._progress.step}: attention is not clipped, until `clip-attention` is commanded"
        self._events.note("clip", message, source="operator")
        return message

    @property
    def since(self) -> int | None:
        """The step at which the clip began, if it is on."""
        return self._status.since if self._status.on else None

    @property
    def _active(self) -> bool:
        return self._status.on and (self._mode.enforcing or self._status.while_observing)

    def needs_wait(self) -> bool:
        """The hooks go on at the end of the step before the one that clips."""
        return self._watching or (self._active and (self._wait <= 1 or self._probation is not None))

    def post_update(self, step: Step) -> None:
        if not self._watching:
            return
        if self._has_raised_the_loss(step):
            self._heads.undo()
            self._end("it raised the loss")
            self._events.alert(
                _RULE, "the loss rose with the attention clip and stayed up, so it is undone and off"
            )
        elif step.updated and self._wait <= 0:
            self._note(self._heads.clip())

    def _has_raised_the_loss(self, step: Step) -> bool:
        """Only a rise that began with the first clip counts. It is judged early if a rule would roll back."""
        if self._probation is None:
            return False
        before, losses = self._probation
        if math.isfinite(loss := step.run.get("loss", math.nan)):
            losses.append(loss)
        if len(losses) < (1 if "rollback" in step.proposed else _PROBATION):
            return False
        ends = losses[:3], losses[-(len(losses) // 2) :]
        raised = all(self._level.is_raised(statistics.median(each), before) for each in ends)
        if len(losses) >= _PROBATION:
            self._probation, self._status.proved = None, not raised
        return raised

    def _note(self, clip: Clip) -> None:
        status = self._status
        self._interval = _SHORTEST if clip.least < _SHALLOW else min(2 * self._interval, _LONGEST)
        self._unseen = 0 if clip.seen else self._unseen + 1
        self._wait = self._interval if clip.seen else 0
        status.heads += clip.heads
        if clip.heads and not status.proved and self._probation is None:
            levels = [each for each in (self._level.loss(), self._level.loss(3)) if each is not None]
            self._probation = (max(levels), []) if levels else None
        for why in dict.fromkeys(clip.refused.values()):
            layers = [layer for layer, its in clip.refused.items() if its == why]
            reason = f"cannot clip {name_layers(layers, 3)}, because {why}. Its weights are as they were"
            self._events.act(_RULE, "alert", layers, f"{reason} -> alert", reason=reason, source="guard")
        if self._unseen == _MOST_UNSEEN and not self._heads.refused:
            self._events.alert(_RULE, "cannot clip attention, because no pass shows its queries and keys")
        if self._unseen == _MOST_UNSEEN:
            self._end("no layer can be clipped")
        self._publish()

    def _end(self, why: str) -> None:
        self._status.on, self._status.ended, self._probation = False, why, None
        self._heads.forget_clips()
        self._publish()

    def on_rollback(self, restore: Restore | None) -> None:
        """The restored weights may be from before the clip, so the next step looks at them."""
        self._probation, self._wait, self._interval = None, 0, _SHORTEST
        self._heads.forget_clips()

    def on_step_end(self, step: Step) -> None:
        self._wait -= 1
        # On probation every step is watched, so that the clip can be undone before a rule rolls back.
        self._watching = not step.late and self._active and (self._wait <= 0 or self._probation is not None)
        if self._watching:
            self._heads.watch()

    def _publish(self) -> None:
        self._events.publish(attention_clip={**vars(self._status), "refused": list(self._heads.refused)})

    def state_dict(self) -> dict[str, Any]:
        return {"status": dict(vars(self._status)), **self._heads.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self._status = _Status(**state["status"])
            self._heads.load_state_dict(state)
            if self._status.on or self._status.ended:
                self._publish()
