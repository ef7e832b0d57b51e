"""The losses of Megatron's micro-batches."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules

from fp8guard.hooks import capture
from fp8guard.trainers._megatron_checks import rerunning
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.distributed.wrappers import without_megatron_wrappers


class Losses:
    """The schedules call the loss function on the last stage only. The vote takes it to the others."""

    def __init__(self, guard: TrainerGuard, chunks: list[Any]) -> None:
        self._guard, self._models = guard, [*chunks, *map(without_megatron_wrappers, chunks)]
        self._copies = parallel_state.get_tensor_model_parallel_world_size()
        self._captured: list[tuple[Any, ...]] = []
        self._replayed = False
        self._diverted: list[tuple[Any, ...]] | None = None
        if hasattr(schedules, "forward_step_calc_loss"):
            self._signature = inspect.signature(schedules.forward_step_calc_loss)
            guard.patches.wrap(schedules, "forward_step_calc_loss", self._calc_loss)

    def _calc_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self._signature.bind(*args, **kwargs)
        given = call.arguments
        model, loss_func = given["model"], given["loss_func"]
        training = (
            torch.is_grad_enabled()
            and model.training
            and (model in self._models or without_megatron_wrappers(model) in self._models)
        )

        def observed(output: Any) -> Any:
            outputs = loss_func(output)
            if len(outputs) == 3:  # a sum over tokens, and their number
                self._note(outputs[0].detach() / outputs[1].clamp(min=1), outputs[1] / self._copies)
            else:
                self._note(outputs[0].detach().clone())
            return outputs

        if training and loss_func is not None and not given["collect_non_loss_data"]:
            given["loss_func"] = observed
        return original(*call.args, **call.kwargs)

    def _note(self, *values: Any) -> None:
        if self._diverted is not None:
            self._diverted.append(values)
        elif capture.capturing():
            if self._replayed:  # a new capture replaces the graph
                self._captured, self._replayed = [], False
            self._captured.append(values)
        elif not rerunning():  # the step is judged by its first run
            self._guard.observe(*values)

    @contextlib.contextmanager
    def diverted(self) -> Iterator[list[tuple[Any, ...]]]:
        """Each micro-batch's loss, with its tokens if they are known, goes to this list instead."""
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = None

    def observe_replayed(self) -> None:
        """A full-iteration graph calls no loss function, but a replay refills its capture's tensors."""
        self._replayed = True
        for values in self._captured:
            self._guard.observe(*values)
