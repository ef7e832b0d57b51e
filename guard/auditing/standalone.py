"""`fp8guard.audit`: check the arguments, and set up for one audit what a guard would hold."""

import contextlib
import numbers
from collections.abc import Iterable
from typing import Any

import torch

from fp8guard.auditing import Plan
from fp8guard.auditing.live import audits_of
from fp8guard.auditing.procedure import Auditor
from fp8guard.errors import GuardError
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.training.console import Console
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.wrappers import as_module, without_megatron_wrappers
from fp8guard.training.optim.refusals import refuse_unguardable
from fp8guard.training.options import OptionError, Options, listed
from fp8guard.training.rerun.runner import RerunFailed, Runner


def audit_model(model: Any, compute_loss: Any, budget: Any, process_group: Any) -> Plan:
    whole = as_module([without_megatron_wrappers(chunk) for chunk in listed(model)])
    several = isinstance(compute_loss, Iterable) and not (
        callable(compute_loss) or torch.is_tensor(compute_loss)
    )
    closures = list(compute_loss) if several else [compute_loss]
    if not closures or not all(map(callable, closures)):
        raise OptionError(
            "compute_loss must be a function that computes one batch's loss, such as `lambda: model(batch)`, "
            "or a list of them."
        )
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 <= float(budget) <= 1:
        raise OptionError(f"budget must be a share of the FLOPs from 0 to 1, such as 0.15, not {budget!r}.")
    try:
        attached = audits_of(whole)
        return (
            attached.audit(closures, float(budget))
            if attached
            else _alone(whole, closures, float(budget), process_group)
        )
    except RerunFailed as why:
        raise why.__cause__ or GuardError(f"Cannot audit, since {why}.") from None


def _alone(whole: torch.nn.Module, closures: list[Any], budget: float, process_group: Any) -> Plan:
    try:
        refuse_unguardable(list(whole.parameters()), [], Options.parse({}))
    except GuardError as error:
        raise GuardError(
            "An optimizer steps in a hook of the backward pass, so an audit would train the model. Audit it "
            "before you create that optimizer."
        ) from error
    notes: list[str] = []
    with contextlib.ExitStack() as undo:
        ranks = undo.enter_context(contextlib.closing(Ranks(process_group, [whole])))
        with ranks.together("audit"):
            fp8 = undo.enter_context(contextlib.closing(Fp8Layers(whole, notes.append)))
        auditor = Auditor(whole, fp8, ranks, Runner(whole, fp8, ranks), Console(is_rank0=ranks.is_rank0).say)
        return auditor.audit(closures, budget, notes=notes)
