"""The rule language, its engine and the packs. Numbers in, verdicts out.

Reading: `document` (YAML) > `loader` (`extends`) > `namespace` (`let`), `schema`, `checks` > `ruleset`.
Compiling: `lets`, `syntax` > `tree` > `scalars` for run signals, `vectors` for tensor signals.
Running: `engine` > `window_pool`, and one `evaluator` a rule, with its `trigger` > `budgets` > `verdict`.
"""

from fp8guard.rules.catalog import (
    ACTIONS,
    CAUSES,
    RUN_SIGNALS,
    SAMPLED_SIGNALS,
    TENSOR_KINDS,
    TENSOR_SIGNALS,
)
from fp8guard.rules.engine import Engine
from fp8guard.rules.problems import Problem, RuleError
from fp8guard.rules.ruleset import Budget, Rule, RuleSet, Stage, matches_layer
from fp8guard.rules.sources import load_rules, pack_names, parse_rules
from fp8guard.rules.verdict import Bf16Options, Frame, LrOptions, RecipeOptions, RollbackOptions, Verdict
from fp8guard.rules.watcher import RuleWatcher

__all__ = [
    "ACTIONS",
    "CAUSES",
    "RUN_SIGNALS",
    "SAMPLED_SIGNALS",
    "TENSOR_KINDS",
    "TENSOR_SIGNALS",
    "Bf16Options",
    "Budget",
    "Engine",
    "Frame",
    "LrOptions",
    "Problem",
    "RecipeOptions",
    "RollbackOptions",
    "Rule",
    "RuleError",
    "RuleSet",
    "RuleWatcher",
    "Stage",
    "Verdict",
    "load_rules",
    "matches_layer",
    "pack_names",
    "parse_rules",
]
