"""The Prometheus alert rules: promtool's verdict, and a test and a runbook entry for each."""

import re
import shutil
import subprocess
from pathlib import Path

import yaml

from fp8guard.daemon.catalogue import METRICS
from fp8guard.dashboards import bundle
from tests.support.monitoring import require

RULES = bundle.DEPLOY / "prometheus/alerts.yml"
CASES = Path(__file__).with_name("alerts.test.yml")
RUNBOOK = Path(__file__).parents[2] / "docs/runbook.md"
ALERTS = {
    rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
}


def test_promtool_passes_the_rules_and_their_tests():
    require(shutil.which("promtool"), "promtool")
    for arguments in (["check", "rules", "--lint-fatal", RULES], ["test", "rules", CASES]):
        result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_fires_in_a_test_with_the_labels_that_its_text_shows():
    fired = dict(re.findall(r'\{alertname="(\w+)"(.*)\}', CASES.read_text()))
    assert fired.keys() == ALERTS.keys()
    for name, rule in ALERTS.items():
        shown = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        assert shown and set(shown) <= set(re.findall(r"(\w+)=", fired[name])), name


def test_every_alert_has_a_runbook_entry_with_its_severity():
    entries = re.findall(r"^### (\w+)\n\n\*\*(\w+)", RUNBOOK.read_text(), re.MULTILINE)
    assert [(name, severity.lower()) for name, severity in entries] == [
        (name, rule["labels"]["severity"]) for name, rule in ALERTS.items()
    ]
    assert all(
        rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}" for name, rule in ALERTS.items()
    )


def test_the_rules_and_their_tests_use_the_daemons_metrics_and_labels():
    for name, matchers in re.findall(r"(fp8guard_\w+)(\{.*?\})?", RULES.read_text() + CASES.read_text()):
        assert set(re.findall(r'(\w+)[=!]=?~?"', matchers)) <= {"instance", *METRICS[name].labels}, name
