"""What is shipped: the packs, the JSON Schema and the page on the rule language."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from fp8guard.rules import load_rules, parse_rules
from fp8guard.rules.schema import RuleSection, json_schema
from fp8guard.rules.sources import PACKS, pack_names
from fp8guard.rules.syntax import FUNCTIONS
from fp8guard.rules.testing import load_cases, run_case

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(params=pack_names())
def pack(request):
    return request.param


def test_its_rule_tests_pass(pack):
    outcomes = [run_case(case) for case in load_cases(pack)]
    assert [(o.case.name, o.missing, o.unexpected) for o in outcomes if not o.passed] == []


def test_every_rule_has_a_test_and_a_comment(pack):
    text = (PACKS / f"{pack}.yaml").read_text()
    names = {rule["name"] for rule in yaml.safe_load(text)["rules"] if rule.get("enabled", True)}
    assert names - {firing.rule for case in load_cases(pack) for firing in case.expected} == set()
    assert names - set(re.findall(r"^ +#.*\n +- name: (\S+)", text, re.MULTILINE)) == set()


def test_it_loads_without_warnings_and_survives_a_dump(pack):
    rules = load_rules(pack)
    assert (rules.warnings, rules.paths) == ((), ())
    assert parse_rules(rules.dump()).digest == rules.digest


def test_the_schema_accepts_it(pack):
    validator = jsonschema.Draft202012Validator(json_schema())
    for text in ((PACKS / f"{pack}.yaml").read_text(), load_rules(pack).dump()):
        assert [error.message for error in validator.iter_errors(yaml.safe_load(text))] == []


def test_the_cautious_pack_can_only_alert_and_skip():
    rules = load_rules("cautious")
    assert {action for rule in rules.rules for stage in rule.ladder for action in stage} == {"alert", "skip"}
    assert rules.to_data()["budgets"]["skip"]["then"] == "alert"


@pytest.mark.parametrize(
    ("change", "valid"),
    [
        ({"action": "BF16", "layers": "*.mlp", "bf16": {"steps": "never"}}, True),
        ({"action": None, "when": None, "enabled": False}, True),
        ({"when": None}, False),
        ({"action": "skp"}, False),
        ({"coldown": 5}, False),
        ({"for": 0}, False),
        ({"escalate": {"after": 1}}, False),
    ],
)
def test_the_schema_judges_a_rule_like_the_loader(change, valid):
    rule = {"name": "a", "when": "loss > 1", "action": "skip", **change}
    data = {"rules": [{key: value for key, value in rule.items() if value is not None}]}
    assert jsonschema.Draft202012Validator(json_schema()).is_valid(data) == valid


def test_the_published_schema_is_current():
    published = json.loads((PACKS.parent / "schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(published)
    assert published == json_schema(), "run: fp8guard rules schema > rules/schema.json"


def test_the_rules_page_covers_the_language():
    page = (DOCS / "rules.md").read_text()
    keys = RuleSection.keys()
    wanted = [f"`{key}`" for key in keys] + [f"`{name}(" for name in FUNCTIONS]
    assert [text for text in wanted if text not in page] == []
