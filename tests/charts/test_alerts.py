"""The alert rules, judged by Prometheus's own tool."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.processes.chart import CHART, only, rendered

RULES = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
ALERTS = RULES["groups"][0]["rules"]
DOCS = CHART.parents[1] / "docs"


@pytest.mark.skipif(not (shutil.which("promtool") or os.environ.get("CI")), reason="promtool is not installed")
def test_each_alert_fires_when_it_should_and_not_before():
    command = ["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_a_section_in_the_runbook_and_uses_metrics_that_are_served():
    runbook, metrics = (DOCS / "guides/runbook.md").read_text(), (DOCS / "reference/metrics.md").read_text()
    assert re.findall(r"^## (\w+)", runbook, re.MULTILINE) == [rule["alert"] for rule in ALERTS]
    for rule in ALERTS:
        assert rule["annotations"]["runbook"] == f"docs/guides/runbook.md#{rule['alert'].lower()}"
        assert all(f"`{name}`" in metrics for name in re.findall(r"(?:nodesmith|karpenter)_\w+", rule["expr"]))


def test_the_chart_installs_them_on_request(tmp_path):
    values = {"settings": {"clusterName": "demo"}, "prometheusRule": {"enabled": True}}
    assert only(rendered(values, tmp_path), "PrometheusRule")["spec"] == RULES
