"""The rule language, its engine and the packs. Numbers in, verdicts out.

Reading: `document` (YAML) > `loader` (`extends`) > `namespace` (`let`), `schema`, `rule_builder` > `ruleset`.
Compiling: `lets`, `syntax` > `tree` > `scalars` for run signals, `vectors` for tensor signals.
Running: `engine` > `window_pool`, and one `evaluator` a rule, with its `trigger` > `verdict`.
Replaying: `stretches` lets the pool pass many quiet steps at once.
Resolving: `resolver` > `budgets` > `intervention`.
"""

from fp8guard.rules.problems import RuleError
from fp8guard.rules.sources import load_rules, parse_rules

__all__ = ["RuleError", "load_rules", "parse_rules"]
