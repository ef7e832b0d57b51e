"""A monitor and stability guard for FP8 training."""

from typing import TYPE_CHECKING, Any

from fp8guard import trainers
from fp8guard.errors import GuardError, TrainingStopped

if TYPE_CHECKING:
    from fp8guard.training.guard import Guard

__version__ = "0.1.0"
__all__ = ["GuardError", "TrainingStopped", "__version__", "attach", "trainers"]


def attach(model: Any, optimizer: Any, rules: Any = None, run_dir: Any = None, **options: Any) -> "Guard":
    """Watch a model's training, and return the guard whose `step` replaces the optimizer's.

    `fp8guard.training.options.Options` describes each option.
    """
    # Imported here so that `import fp8guard` loads no torch.
    from fp8guard.training.guard import Guard
    from fp8guard.training.options import Options
    from fp8guard.training.parts import Parts

    return Guard(Parts(model, optimizer, Options.parse({"rules": rules, "run_dir": run_dir, **options})))
