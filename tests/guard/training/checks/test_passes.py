"""The hooks that the checks put on a module for one step."""

import torch

from fp8guard.training.measure.checks.passes import StepHooks


def test_all_hooks_see_a_replica_of_their_module_even_if_one_fails():
    module, warnings, seen = torch.nn.ReLU(), [], []
    hooks = StepHooks(warnings.append)
    hooks.after(module, lambda *_: seen.append("first"))
    hooks.after(module, lambda *_: 1 / 0)
    hooks.before(module, lambda *_: seen.append("last"))
    module._replicate_for_data_parallel()(torch.ones(1))
    assert seen == ["last", "first"] and len(warnings) == 1 and torch.is_grad_enabled()
    hooks.remove()
    assert not module._forward_hooks
