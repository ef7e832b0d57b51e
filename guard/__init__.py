"""A monitor and stability guard for FP8 training."""

from fp8guard.errors import GuardError, TrainingStopped

__version__ = "0.1.0"
__all__ = ["GuardError", "TrainingStopped", "__version__"]
