"""The training state, and its copies in host memory."""

from fp8guard.training.state.training_state import TrainingState

__all__ = ["TrainingState"]
