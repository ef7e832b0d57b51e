"""What every action has in common. A new one is a subclass and a row in the catalogue."""

from collections.abc import Sequence

from fp8guard.rules.intervention import Intervention
from fp8guard.training.callbacks import LossClosure


class Action:
    """As it stands, this serves the actions that only need announcing. Every method is collective.

    The first two methods answer the resolver, and change nothing.
    """

    def is_done(self, wish: Intervention) -> bool:
        """Whether it is in effect already. It then spends no budget, and is not reported."""
        return False

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention | None:
        """Fill in what will be done. None if that is nothing. Raises NotApplicable."""
        return wish

    def prepare(self, each: Intervention) -> Intervention:
        """Fill in what depends on the rest of the plan. The intervention is announced next."""
        return each

    def before_update(self, plan: Sequence[Intervention]) -> None:
        """Carry out this action's interventions, if they must come before the update."""

    def after_update(self, plan: Sequence[Intervention]) -> None:
        """Carry them out otherwise."""
