"""Rule files as people save them, and the mistakes that they make."""

import pickle

import pytest

from fp8guard import GuardError
from fp8guard.rules import RuleError, load_rules, parse_rules
from tests.support.rule_runs import ruleset

PLAIN = """\
# r\u00e8gles
rules:
  - name: low
    when: amax < 0.001
    layers: ["*.mlp"]
    action: [bf16]
    cooldown: 1000
"""


def problems(text):
    with pytest.raises(RuleError) as caught:
        parse_rules(text)
    return caught.value.problems


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding, newline):
    (tmp_path / "r.yaml").write_bytes(PLAIN.replace("\n", newline).encode(encoding))
    assert load_rules(tmp_path / "r.yaml") == parse_rules(PLAIN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "name", ["\xdcberlauf \u20ac", "\xc4\xd6\xdc", "\xb13\xb0", "\xbd \xbf\xf1? \xa9\xae"]
)
def test_a_short_file_keeps_its_text(tmp_path, encoding, name):
    (tmp_path / "r.yaml").write_text(f'rules: [{{name: "{name}", when: loss, action: skip}}]', encoding)
    assert load_rules(tmp_path / "r.yaml").rules[0].name == name


def test_a_binary_file_is_a_guard_error_and_a_value_error(tmp_path):
    (tmp_path / "r.yaml").write_bytes(b"\x81\xff\x8d")
    with pytest.raises(GuardError, match="Save it as UTF-8") as caught:
        load_rules(tmp_path / "r.yaml")
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[bf16]", "BF16"),
        ('["*.mlp"]', '"*.mlp"'),
        ("1000", "1e3"),
        ("1000", "01000"),
        ("1000", "1_000"),
        ("amax < 0.001", ">\n      amax\n      < 0.001"),
        ("rules:\n  - name", "x-shared: &s {cooldown: 5, action: skip}\nrules:\n  - <<: *s\n    name"),
        ("rules:", "---\nrules:"),
        ("    when", "\xa0\xa0\xa0\xa0when"),
    ],
)
def test_other_spellings(old, new):
    assert parse_rules(PLAIN.replace(old, new)).digest == parse_rules(PLAIN).digest


def test_names_may_be_in_any_script():
    composed, decomposed = (
        PLAIN.replace("low", f"{e} \U0001f469\u200d\U0001f3a8") for e in ("\xe9", "e\u0301")
    )
    assert parse_rules(composed) == parse_rules(decomposed) == parse_rules(parse_rules(composed).dump())


def test_dump_keeps_every_option():
    rules = ruleset(
        {
            "name": "null",
            "description": "caf\u00e9: 'x'\nsecond line",
            "when": "own > 1",
            "action": ["lr", "bf16"],
            "layers": ["*.0", "no"],
            "tensors": "weight",
            "for": 2,
            "cooldown": 3,
            "baseline": "all",
            "escalate": {"after": 1, "within": 9, "to": "rollback", "rebase": True},
            "lr": {"ceiling": "1e-3", "factor": 1e-05, "steps": 4, "ramp": 0},
            "bf16": {"steps": "never"},
            "rollback": {"min_steps_back": 5, "drop_batches": 6},
        },
        signals="own",
        budgets={"lr": {"limit": 1}},
    )
    assert parse_rules(rules.dump()) == rules == pickle.loads(pickle.dumps(rules))
    assert (rules.rules[0].bf16.steps, rules.rules[0].lr.factor, rules.signals) == (None, 1e-5, {"own"})
    assert rules.digest != parse_rules(rules.dump().replace("ramp: 0", "ramp: 1")).digest


def test_every_mistake_is_reported_at_once_with_its_place():
    found = problems("""\
rules:
  - name: one
    when: "los > 3 and meen(loss, 3) > 1"
    action: [skip, rolback]
    coldown: 5
  - name: two
    when: >
      loss > 1 and
        overflow_ration > 2
    action: skip
    action: alert
    escalate: {after: x, within: 5, to: stop}
  - {name: one, when: ! loss > 3, action: skip}
budget: {}
""")
    wanted = [
        (3, 12, "one", "Did you mean `loss`"),
        (3, 24, "one", "Did you mean `mean`"),
        (4, 20, "one", "Did you mean `rollback`"),
        (5, 5, "one", "Did you mean `cooldown`"),
        (9, 9, "two", "Did you mean `overflow_ratio`"),
        (11, 5, None, "duplicate key `action`, first on line 10"),
        (12, 23, "two", "`after` takes a whole number"),
        (13, 12, "one", "line 2 already has"),
        (13, 23, None, "write `not`"),
        (14, 1, None, "Did you mean `budgets`"),
    ]
    assert [(p.line, p.column, p.rule) for p in found] == [row[:3] for row in wanted]
    assert all(row[3] in p.message for p, row in zip(found, wanted, strict=True))
    assert str(found[0]).startswith("<rules>:3:12: rule `one`: unknown signal `los`.")


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))
RULE = "rules:\n  - name: a\n    when: loss > 1\n    action: lr\n    "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        ("rules:\n", "`rules` is empty"),
        ("signals: [a]\n", "has no rules"),
        ("- name: a\n", "does not start with a key"),
        ("rules: [skip]", "takes keys and values"),
        ("rules: []\n---\nrules: []\n", "second YAML document"),
        ("rules:\n\t- name: a\n", "spaces, not tabs"),
        ("```yaml\nrules: []\n```", "Markdown fence"),
        ("rules: []\n\0", "control character"),
        ("rules: !!python/object/apply:os.getcwd []", "tag"),
        (RULE + "layers: *.mlp", "in quotes"),
        (RULE + "layers: []", "is empty"),
        (RULE + "for: 2026-02-30", "whole number"),
        (RULE + "for: 0", "greater than or equal to 1"),
        (RULE + "lr: {factor: 2}", "less than or equal to 1"),
        (RULE + "lr: {factor: nan}", "finite"),
        (RULE + "lr: {ceiling: amax}", "only run signals"),
        (RULE + "lr: {ceiling: 0}", "above 0"),
        ("rules: []\nbudgets: {rollback: {then: skip}}", "rollback > skip > rollback"),
        ("rules: []\nbudgets: {skipp: {limit: 1}}", "Did you mean `skip`"),
        ("extends: cautous", "Did you mean `cautious`"),
        ("extends: palm\nrules: [{name: loss-spik, enabled: false}]", "Did you mean `loss-spike`"),
        ("extends: palm\nrules: [{name: loss-spike, action: alert}]", "`when` is missing"),
        (BOMB, "aliases expanded"),
        ("a: &a [*a]", "no anchor"),
        ("[" * 100_000, "nested"),
        ("#" * 300_000, "256 KiB"),
    ],
    ids=lambda text: text[-20:],
)
def test_refused(text, message):
    [problem] = problems(text)
    assert message in problem.message


@pytest.mark.parametrize(
    "name", ["los", "Loss", "lsos", "gradnorm", "overflow_ration", "valloss", "LR", "steps"]
)
def test_a_near_miss_is_an_error_unless_declared(name):
    with pytest.raises(RuleError, match="Did you mean"):
        ruleset(f"{name} > 1")
    assert ruleset(f"{name} > 1", signals=[name]).warnings == ()


@pytest.mark.parametrize(
    "name",
    [
        "z_loss",
        "lm_loss",
        "aux_loss",
        "eval_loss",
        "loss2",
        "kl",
        "mse",
        "reward",
        "val_losses",
        "gpu_sbe_errors",
    ],
)
def test_a_users_own_signal_loads_with_a_warning(name):
    [warning] = ruleset(f"{name} > 1").warnings
    assert f"`{name}` is not built in" in warning.message


def test_a_stage_that_the_cooldown_puts_out_of_reach_is_a_warning():
    rule = {"when": "loss > 1", "cooldown": 50, "escalate": {"after": 3, "within": 100, "to": "stop"}}
    assert "at least 150" in ruleset(rule).warnings[0].message


def test_extends_replaces_disables_and_inherits_budgets(tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/base.yaml").write_text("extends: olmo\nbudgets: {skip: {limit: 7}}\n")
    (tmp_path / "mine.yaml").write_text("""\
extends: team/base.yaml
rules:
  - {name: extra, when: lr > 1, action: alert}
  - {name: loss-six-sigma, when: loss > 9, action: stop}
  - {name: nonfinite, enabled: false}
""")
    rules = load_rules(tmp_path / "mine.yaml")
    assert [r.name for r in rules.rules] == [
        "loss-six-sigma",
        "grad-norm-six-sigma",
        "nonfinite-loss",
        "extra",
    ]
    assert (rules.rules[0].actions, rules.rules[0].baseline) == (("stop",), "healthy")
    assert rules.to_data()["budgets"]["skip"] == {"limit": 7, "within": 100, "then": "alert"}
    assert rules.paths == (tmp_path / "mine.yaml", tmp_path / "team/base.yaml")


def test_unusable_sources(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: b.yaml\n")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\n")
    cases = {
        tmp_path / "a.yaml": "b.yaml:1:10: `a.yaml` extends itself",
        tmp_path: "cannot read",
        3: "not int",
    }
    for source, message in cases.items():
        with pytest.raises(RuleError, match=message) as caught:
            load_rules(source)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
