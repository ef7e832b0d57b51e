"""Guard a plain Accelerate loop."""

from typing import Any

from fp8guard.errors import GuardError
from fp8guard.trainers import settings
from fp8guard.trainers._accelerate_runs import Family, Runs
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.options import OptionError


def attach(accelerator: Any, *, replay: LossClosure | None = None, **options: Any) -> TrainerGuard:
    """Guard all that `accelerator.prepare` has been given, or is given later. The loop stays as it is.

    `replay` recomputes the loss of the step under way. The options are those of `fp8guard.attach`. A model
    that is trained apart gets a guard of its own, which closes with the one that is returned.
    """
    from accelerate import Accelerator

    if not isinstance(accelerator, Accelerator):
        raise OptionError(f"attach takes an accelerate.Accelerator, not a {type(accelerator).__name__}.")
    if not accelerator._models or not accelerator._optimizers:
        raise OptionError("Call accelerator.prepare(model, optimizer) before attach.")
    if replay is not None and not callable(replay):
        raise OptionError(f"replay must be a function that returns the loss, not {replay!r}.")
    options = settings.checked(options, supplied=("scaler",))
    if (earlier := Runs.of(accelerator)) is not None:
        if earlier.attached:
            raise GuardError("This accelerator is guarded already. Close that guard first.")
        earlier.close()
    return Runs(accelerator, options, Family()).attach(replay)
