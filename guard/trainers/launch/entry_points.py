"""Where each trainer begins to train, and the guard that is attached there."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import wrapt

from fp8guard import trainers
from fp8guard.trainers.launch.session import Session
from fp8guard.trainers.patches import Patches

_MEGATRON_TRAINERS = {
    "megatron_lm": "megatron.training.training",
    "megatron_bridge": "megatron.bridge.training.pretrain",
}


def follow(session: Session) -> None:
    loops = _Accelerators(session)
    hooks: dict[str, tuple[str, Callable[..., Any]]] = {
        "fp8guard.training.builder": ("build", session.build),
        "transformers.trainer": ("Trainer.train", functools.partial(_huggingface, session, loops)),
        "lightning.pytorch.trainer.trainer": ("Trainer.fit", functools.partial(_lightning, session)),
        "pytorch_lightning.trainer.trainer": ("Trainer.fit", functools.partial(_lightning, session)),
        "accelerate.accelerator": ("Accelerator.prepare", loops.prepare),
        "torchtitan.trainer": ("Trainer.train", functools.partial(_torchtitan, session)),
        "megatron.core.optimizer": ("get_megatron_optimizer", (core := _MegatronLoops(session)).optimizer),
        "megatron.core.optimizer.muon": ("get_megatron_muon_optimizer", core.optimizer),
        "megatron.core.optimizer_param_scheduler": ("OptimizerParamScheduler.__init__", core.scheduler),
    }
    # Each hook runs before any other module can copy a name out of the one that it is for.
    for name, hook in hooks.items():
        wrapt.register_post_import_hook(functools.partial(_intercept, *hook), name)
    for integration, name in _MEGATRON_TRAINERS.items():
        wrapt.register_post_import_hook(functools.partial(_install, session, integration), name)
    wrapt.register_post_import_hook(session.watch_optimizers, "torch.optim.optimizer")


def _intercept(path: str, wrapper: Callable[..., Any], module: Any) -> None:
    """Make a function or a method call `wrapper(original, ...)`, for as long as the process lives."""
    *classes, name = path.split(".")
    owner = functools.reduce(getattr, classes, module)
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def _huggingface(
    session: Session, loops: "_Accelerators", train: Callable[..., Any], trainer: Any, *args: Any, **kw: Any
) -> Any:
    integration = trainers.huggingface
    loops.leave(trainer.accelerator)
    if session.guarded or integration.is_attached(trainer):
        return train(trainer, *args, **kw)
    session.found_trainer()
    attachment = integration.attach(trainer, replay=session.replay, **session.options)

    def begin(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not session.guarded:  # one of the script's callbacks may have attached by now
            with session.starting(attachment.close):
                original(*args, **kwargs)

    Patches().wrap(attachment, "on_train_begin", begin)
    try:
        return attachment.choose(functools.partial(train, trainer), *args, **kw)
    finally:
        attachment.close()


def _lightning(session: Session, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from fp8guard.trainers.launch.callback import GuardCallback

    session.found_trainer()
    if not any(isinstance(each, trainers.lightning.GuardCallback) for each in trainer.callbacks):
        trainer.callbacks.insert(0, GuardCallback(replay=session.replay, **session.options))
    return fit(trainer, *args, **kwargs)


def _torchtitan(session: Session, train: Callable[..., Any], trainer: Any) -> Any:
    if session.guarded:
        return train(trainer)
    with session.starting():
        guard = trainers.torchtitan.attach(trainer, replay=session.replay, **session.options)
    with guard:
        return train(trainer)


def _install(session: Session, integration: str, _module: Any) -> None:
    def start(original: Callable[..., Any], *args: Any) -> Any:
        if session.guarded:
            return None
        with session.starting():
            return original(*args)

    Patches().wrap(
        getattr(trainers, integration).install(replay=session.replay, **session.options), "start", start
    )


class _Accelerators:
    """The loop is the script's, and may prepare its parts one by one. So each guard waits for training."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._left: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.cached_property
    def _family(self) -> Any:
        from fp8guard.trainers.launch.accelerators import LaunchedFamily

        return LaunchedFamily(self._session)

    def leave(self, accelerator: Any) -> None:
        """Hugging Face's Trainer runs this one."""
        self._family.leave(accelerator)
        self._left.add(accelerator)

    def prepare(self, prepare: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(accelerator, *args, **kwargs)
        if accelerator._models and accelerator._optimizers and accelerator not in self._left:
            self._family.follow(accelerator)
        return prepared


class _MegatronLoops:
    """A Megatron Core loop begins each step with `zero_grad_buffer`, on all its stages at once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # Weak, since a job may be interrupted before its first step and build another model.
        self._waiting: weakref.WeakValueDictionary[int, Patches] = weakref.WeakValueDictionary()
        self._schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def scheduler(self, init: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        init(scheduler, *args, **kwargs)
        self._schedulers[id(scheduler.optimizer)] = scheduler

    def optimizer(
        self, make: Callable[..., Any], config: Any, model_chunks: Any, *args: Any, **kw: Any
    ) -> Any:
        optimizer = make(config, model_chunks, *args, **kw)
        # Muon's factory has called the other one, for a part of the weights.
        self._waiting.get(id(model_chunks[0]), Patches()).undo()
        waiting = self._waiting[id(model_chunks[0])] = Patches()

        def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            waiting.undo()
            scheduler = self._schedulers.pop(id(optimizer), None)
            if not self._session.guarded:
                with self._session.starting(open_ended=True):
                    options = {"replay": self._session.replay, **self._session.options}
                    trainers.megatron.attach(model_chunks, optimizer, scheduler=scheduler, **options)
            original(*args, **kwargs)

        if hasattr(model_chunks[0], "zero_grad_buffer"):
            waiting.wrap(model_chunks[0], "zero_grad_buffer", start)
        return optimizer
