"""Cuts of the learning rate: for a while and then a ramp back, or for good."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from fp8guard.hooks.storage import assigned
from fp8guard.training.mode import Mode
from fp8guard.training.optim.optimizers import Optimization


@dataclass(frozen=True)
class Cut:
    start: int
    factor: float
    ceiling: float | None
    steps: int | None  # None: for good
    ramp: int
    # Of a cut for good: the schedule's highest rate since. The ceiling takes its place, and a decay from it
    # is followed in proportion, so that the run still anneals.
    peak: float = 0.0
    rolled_back_to: int | None = None  # the step, if a divergence led to the cut

    def multiplier(self, step: int, rate: float) -> float:
        low = self.factor
        if self.ceiling is not None and rate > 0:
            low = min(low, self.ceiling / max(rate, self.peak))
        if self.steps is None:
            return low
        into_ramp = step - self.start - self.steps + 1
        return 1.0 if into_ramp > self.ramp else low + (1 - low) * max(into_ramp / (self.ramp + 1), 0.0)

    def __str__(self) -> str:
        parts = [f"x{self.factor:g}"] if self.factor < 1 or self.ceiling is None else []
        parts += [] if self.ceiling is None else [f"at most {self.ceiling:.3g}"]
        return f"{' and '.join(parts)} for {'good' if self.steps is None else f'{self.steps} steps'}"


class LastingCuts:
    """The cut for good of each run that a run directory has held.

    A job may restart from a checkpoint that is older than its cut, or than the cut's undoing. So the
    journal's word counts before a checkpoint's.
    """

    def __init__(
        self, journal: Iterable[Mapping[str, Any]], lineage: Callable[[], str], coming_rate: Callable[[], Any]
    ) -> None:
        self._lineage, self._coming_rate = lineage, coming_rate
        self._last_rate = self._before_burst = 0.0
        self._saved_rate: float | None = None  # what the schedule was about to give when the state was saved
        self._cuts = {line["lineage"]: _from_data(line["lasting_cut"]) for line in journal}

    @property
    def current(self) -> Cut | None:
        return self._cuts.get(self._lineage())

    def tightened(self, cut: Cut) -> Cut:
        """A rule that keeps firing must not compound its factor, so the stricter of each limit counts."""
        old = self.current or cut
        ceilings = [each.ceiling for each in (old, cut) if each.ceiling is not None]
        rolled_back_to = None if old.rolled_back_to is None else cut.rolled_back_to  # other cuts never lift
        factor, ceiling = min(old.factor, cut.factor), min(ceilings, default=None)
        return Cut(cut.start, factor, ceiling, None, 0, rolled_back_to=rolled_back_to)

    def set(self, cut: Cut | None) -> None:
        self._cuts[self._lineage()] = cut

    def follow(self, rate: float) -> None:
        """Note the schedule's rate. A fall is a decay, unless it ends a burst or the user has made it."""
        last, saved, self._last_rate, self._saved_rate = self._last_rate, self._saved_rate, rate, None
        burst_is_over = rate < last / 2 and self._before_burst / 2 < rate < 2 * self._before_burst
        if rate > 2 * last or burst_is_over:
            self._before_burst = 0.0 if burst_is_over else last
        if (cut := self.current) is None:
            return
        if saved is not None and 0 < rate < 0.99 * saved:  # the schedule now has some of the cut in it
            cut = replace(cut, peak=cut.peak * rate / saved, factor=min(cut.factor * saved / rate, 1.0))
        self.set(replace(cut, peak=rate) if rate > cut.peak or burst_is_over else cut)

    def journal_fields(self, cut: Cut | None) -> dict[str, Any]:
        return {"lineage": self._lineage(), "lasting_cut": _to_data(cut) or {}}

    def state_dict(self) -> dict[str, Any] | None:
        if self.current is None:
            return None
        rates = self._last_rate, self._before_burst, float(self._coming_rate() or 0.0)
        return {**asdict(self.current), "rates": rates}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        fields = dict(state or {})
        rates, saved = fields.pop("rates", (0.0, 0.0, None)), _from_data(fields)
        known = self._cuts.setdefault(self._lineage(), saved)
        if known is not None and saved is not None and known.start == saved.start:
            self.set(saved)  # the same cut, and the checkpoint knows its peak
            self._last_rate, self._before_burst, self._saved_rate = rates


def _to_data(cut: Cut | None) -> dict[str, Any] | None:
    return None if cut is None else asdict(cut)


def _from_data(data: Mapping[str, Any] | None) -> Cut | None:
    return Cut(**data) if data else None


class LearningRate:
    """The rate is lower only during the update itself, so no scheduler overwrites or compounds a cut."""

    def __init__(self, optimization: Optimization, lasting: LastingCuts, mode: Mode) -> None:
        self._optimization, self._mode = optimization, mode
        self.lasting = lasting
        self.passing: Cut | None = None
        self._lowered: dict[int, tuple[dict[str, Any], Any]] = {}
        self._handles: list[Any] = []

    def factor(self, step: int, rate: float) -> float:
        """What the cuts multiply this step's rate by. Observing changes nothing, so then they rest."""
        factor = 1.0
        for cut in (self.lasting.current, self.passing) if self._mode.enforcing else ():
            factor *= 1.0 if cut is None else cut.multiplier(step, rate * factor)
        return factor

    def lower(self, step: int, rate: float) -> float:
        """Apply the cuts to this step's update. Returns the factor."""
        self.restore()  # after an interrupted update
        self.lasting.follow(rate)
        if (factor := self.factor(step, rate)) == 1:
            return 1.0
        self._lowered = {id(group): (group, group["lr"] * 1) for group in self._optimization.groups}
        for group, full in self._lowered.values():
            group["lr"] = assigned(group["lr"], full * factor)
        # A loop that owns its update steps its scheduler before `finish`.
        self._handles = [
            optimizer.register_step_post_hook(lambda done, *_: self._restore(done.param_groups))
            for optimizer in self._optimization.optimizers
            if hasattr(optimizer, "register_step_post_hook")
        ]
        return factor

    def _restore(self, groups: list[dict[str, Any]]) -> None:
        done = [self._lowered.pop(id(group)) for group in groups if id(group) in self._lowered]
        # Optimizers may share one tensor, which stays low until the last of them has stepped.
        waiting = {id(group["lr"]) for group, _ in self._lowered.values()}
        for group, full in done:
            if id(group["lr"]) not in waiting:
                group["lr"] = assigned(group["lr"], full)

    def restore(self) -> None:
        self._restore([group for group, _ in self._lowered.values()])
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def state_dict(self) -> dict[str, Any] | None:
        return _to_data(self.passing)

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self.passing = _from_data(state)
