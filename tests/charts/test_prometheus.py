"""The dashboard's and the alerts' queries, put to a Prometheus that scrapes the controller and a dry run."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from string import Template
from urllib.parse import urlencode

import pytest
import yaml

from nodesmith.api import keys
from nodesmith.sandbox.programs import free_ports
from tests.support.aws.account import account  # noqa: F401
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.eks import ec2_pool, instances_joining
from tests.support.aws.rig import CLUSTER, ec2_event
from tests.support.manifests import deployment
from tests.support.processes.chart import CHART, apply_chart, container_of, only
from tests.support.processes.sandbox import eventually

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
RULES = CHART / "files" / "alerts.yaml"
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
# The test cannot wait for hours, so an alert's query has only to find something to compare.
THRESHOLD = re.compile(r"(?:>=?|==) \d+")

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") or os.environ.get("CI")), reason="prometheus is not installed"
)


class Prometheus:
    """A Prometheus on loopback, which ends with the control plane."""

    def __init__(self, plane, jobs):
        self._plane, [self._port], config = plane, free_ports(1), plane.directory / "prometheus.yaml"
        every = {"scrape_interval": "4s", "evaluation_interval": "1s"}  # a scrape gets no longer than its interval
        config.write_text(yaml.safe_dump({"global": every, "rule_files": [str(RULES)], "scrape_configs": jobs}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={plane.directory / 'tsdb'}"]
        argv = [shutil.which("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{self._port}"]
        plane.processes.start("prometheus", argv, {})

    def ask(self, path, **params):
        """None while it starts."""
        self._plane.processes.check()
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            try:
                connection.request("GET", f"/api/v1/{path}?{urlencode(params)}")
            except ConnectionRefusedError:
                return None
            reply = connection.getresponse()
            body = reply.read()
        assert reply.status in (200, 503), (params, body)
        return json.loads(body)["data"] if reply.status == 200 else None

    def series(self, query):
        """The labels and value of each that has a number."""
        found = (self.ask("query", query=query) or {}).get("result", ())
        return [(one["metric"], value) for one in found if not math.isnan(value := float(one["value"][1]))]

    def choices(self, variable, **chosen):
        """What Grafana would offer for a variable of the dashboard."""
        query = Template(VARIABLES[variable]["query"]).substitute(chosen)
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return self.ask(f"label/{label}/values", **{"match[]": selector})


def start(plane, release, values, environment):
    """Starts a release's controller, and gives a scrape job with the labels that its ServiceMonitor would add."""
    installed, [port] = apply_chart(plane, values, release=release), free_ports(1)
    command = [*installed.command, f"--metrics-port={port}"]
    plane.processes.start(release, command, os.environ | installed.environment | environment)
    service = only(installed.manifests, "Service")
    name = service["metadata"]["name"]
    labels = {"namespace": service["metadata"]["namespace"], "service": name, "pod": f"{name}-0"}
    labels |= {"container": container_of(installed.manifests)["name"], "endpoint": service["spec"]["ports"][0]["name"]}
    return {"job_name": name, "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": labels}]}


def shows_something(prometheus, target):
    """Under some choice of job, with the labels of its legend. A count of what has happened must be above 0."""
    legend = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
    harm = any(name in target["expr"] for name in ("rebuys", "downtime"))  # which must not happen
    counts = "increase(" in target["expr"] and not harm
    chosen = {"nodepool": VARIABLES["nodepool"]["allValue"], "__range": "6h", "__rate_interval": "10m"}
    return any(
        legend <= labels.keys() and (value > 0 or not counts)
        for job in prometheus.choices("job")
        for labels, value in prometheus.series(Template(target["expr"]).substitute(chosen, job=job))
    )


def test_every_query_finds_data(fresh_control_plane, account):  # noqa: F811
    plane = fresh_control_plane
    eks, send = account.eks_cluster(CLUSTER, plane.minor_version), account.add_queue("q")
    account.fail("CreateTags", "InternalError", times=1)
    values = {"settings": {"clusterName": CLUSTER, "interruptionQueue": "q"}}
    releases = {"nodesmith": values, "nodesmith-dry-run": values | {"dryRun": True}}
    prometheus = Prometheus(plane, [start(plane, *release, account.environment) for release in releases.items()])
    panels = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    alerts = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
    alerted = {}

    def all_have_data():
        panels[:] = [target for target in panels if not shows_something(prometheus, target)]
        for name, rule in alerts.items():
            if found := prometheus.series(THRESHOLD.sub("> -Inf", rule["expr"])):
                alerted[name] = found[0][0]
        return not panels and alerts.keys() == alerted.keys()

    with instances_joining(plane, account):
        eventually(lambda: prometheus.series("karpenter_cluster_state_synced == 1"))
        held = deployment("web", 1, "1", annotations={keys.DO_NOT_DISRUPT: "true"})
        plane.apply(
            ec2_class(role=eks.role), ec2_pool(after="0s", limits={"cpu": 100}), held, deployment("big", 1, "9")
        )
        send(ec2_event("EC2 Spot Instance Interruption Warning", "i-0123456789abcdef0"))
        eventually(lambda: prometheus.series('nodesmith_nodes_staying{code="DoNotDisrupt"} > 0'))

        # A roll whose replacement cannot be launched.
        account.shortage = lambda *_: "InsufficientInstanceCapacity"
        plane.kubectl("annotate", "pods", "--all", f"{keys.DO_NOT_DISRUPT}-")
        plane.apply(ec2_pool(after="0s", limits={"cpu": 100}, labels={"edition": "2"}))
        eventually(lambda: prometheus.series("nodesmith_rollbacks_total"))

        pause = [sys.executable, "-m", "nodesmith", "pause", "--pool=default", f"--kubeconfig={plane.kubeconfig}"]
        subprocess.run(pause, check=True)
        try:
            eventually(all_have_data, seconds=60)
        finally:
            print("Scrapes:", *(target["lastError"] or "ok" for target in prometheus.ask("targets")["activeTargets"]))
            print("With no data:", *(target["expr"] for target in panels), *alerts.keys() - alerted.keys(), sep="\n")

    assert prometheus.choices("nodepool", job="nodesmith") == ["default"]
    assert alerted["NodesmithPodsWaiting"] == {"namespace": "default"}  # the pod's, and not the controller's
    for name, rule in alerts.items():
        assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= alerted[name].keys()
    [group] = prometheus.ask("rules")["groups"]
    assert [rule for rule in group["rules"] if rule["health"] != "ok" or rule["state"] == "firing"] == []
