"""The one step counter, and how far the weights have come."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Position:
    """Where a state stands in its run."""

    step: int = 0  # steps finished when this state was current
    data_steps: int = 0  # steps of data consumed, which only a rewind of the data turns back
    updates: int = 0
    tokens: float = 0.0
    loss: float | None = None  # the usual training loss then
    peak_lr: float = 0.0  # the highest rate so far


class Progress:
    def __init__(self) -> None:
        self.step = 0
        """The step under way, or between steps the next. A rollback never turns it back."""
        self.position = Position()
        """That of the present weights. From `count` to `end_step` it is one step ahead."""
        self.dropped_in_a_row = 0
        """Steps on end whose update the rules would drop, in either mode."""
        self.unjudged = 0
        """1 while a step has ended for the loop and is yet to be judged. It is then the step under way."""

    @property
    def present(self) -> Position:
        """That of the weights as they are, on the assumption that an unjudged update has landed."""
        return self.after(updated=True) if self.unjudged else self.position

    def after(self, *, updated: bool, tokens: float = 0.0, rate: float = 0.0) -> Position:
        """Where the step under way leads."""
        now = self.position
        return Position(
            step=now.step + 1,
            data_steps=now.data_steps + 1,
            updates=now.updates + updated,
            tokens=now.tokens + (tokens if updated else 0.0),
            peak_lr=max(now.peak_lr, rate if updated else 0.0),
        )

    def count(self, *, updated: bool, tokens: float, rate: float, would_drop: bool) -> None:
        """The step's update has landed, or has been dropped."""
        self.position = self.after(updated=updated, tokens=tokens, rate=rate)
        self.dropped_in_a_row = self.dropped_in_a_row + 1 if would_drop else 0

    def end_step(self) -> None:
        self.step = self.position.step

    def roll_back(self, then: Position, *, data_rewound: bool) -> None:
        data_steps = then.data_steps if data_rewound else self.position.data_steps
        self.position = replace(then, step=self.position.step, data_steps=data_steps)

    def load(self, position: Position) -> None:
        self.position, self.step = position, position.step
