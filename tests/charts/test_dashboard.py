"""Every metric and label in the Grafana dashboard is one that a running controller serves."""

import asyncio
import json
import re
from types import SimpleNamespace

from nodesmith.analysis.dry_run import CostCounters
from nodesmith.api import keys
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.providers.aws.factory import FACTORY
from tests.support import manifests as m
from tests.support.aws.account import account  # noqa: F401
from tests.support.aws.ec2_classes import ec2_class
from tests.support.processes.chart import CHART
from tests.support.providers.provider_rig import rig_for
from tests.support.sim import simulating

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
METRIC = re.compile(r"(\w+)\{")
LABEL = re.compile(r'(\w+)(?:=|=~|!=)"|by \(([^)]*)\)|\{\{(\w+)\}\}')


def series(families):
    return {sample.name: set(sample.labels) for family in families for sample in family.samples}


def served_by(metrics):
    """With a sample in each instrument, so that those of rare events show their labels too."""
    for instrument in metrics._instruments.values():
        if names := getattr(instrument, "_labelnames", ()):
            instrument.labels(*names)
    return series(metrics.snapshot().collect())


async def of_aws(aws_account):
    node_class = ec2_class(role=aws_account.eks_cluster("shop").role)
    aws_account.add_queue("queue")
    async with rig_for(FACTORY, node_class, cluster_name="shop", interruption_queue="queue") as rig:
        await rig.until(lambda: rig.node_class.status.subnets)
        return served_by(rig.ctx.metrics)


async def of_a_dry_run():
    ledger = CostCounters()
    ledger.note([SimpleNamespace(name="default", before=2, settled=1)])
    return series(ledger.families())


def test_the_dashboard_reads_only_what_is_served(account, tmp_path, monkeypatch):  # noqa: F811
    metrics = Metrics()
    monkeypatch.setattr("nodesmith.sim.simulation.Metrics", lambda: metrics)
    shrink = {"at": "3m", "scale": {"target": "deployment/default/big", "replicas": 0}}
    rollback = {"at": "3m", "shortage": {"for": "2m"}}
    pool = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), limits={"cpu": 100})
    objects = pool, m.deployment("big", 1, "6"), m.deployment("small", 1, "1")
    simulating.run(tmp_path, *objects, simulating.scenario(rollback, shrink), span="20m")

    async def everything():
        return served_by(metrics) | await of_aws(account) | await of_a_dry_run()

    served = asyncio.run(everything())
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    for target in targets:
        found = LABEL.findall(target["expr"] + target.get("legendFormat", ""))
        labels = {label for groups in found for label in "".join(groups).split(", ")}
        assert METRIC.findall(target["expr"])
        for name in METRIC.findall(target["expr"]):
            assert labels <= served[name] | {"job"}, name
