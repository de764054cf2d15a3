"""What lint says of workloads: harm from one node's loss, admission, and fields that are written in vain."""

import pytest

from nodesmith.analysis.lint.linter import lint
from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from nodesmith.files.yaml_documents import dump_documents
from tests.support import manifests as m
from tests.support.analysis import services as s
from tests.support.sim.simulating import write_small_catalogue


@pytest.fixture
def check(tmp_path):
    def run(*manifests, pool=None, warn=lambda warning: None):
        (path := tmp_path / "in.yaml").write_text(dump_documents([pool or m.pool(), *manifests]))
        return lint([path], write_small_catalogue(tmp_path), warn)

    return run


def on_disruption(action):
    return {"podFailurePolicy": {"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]}}


def node(name):
    size = {"cpu": "4", "memory": "16Gi", "pods": "110"}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": {"allocatable": size}}


def running(*nodes):
    owner = {"ownerReferences": [{"kind": "StatefulSet", "name": "web", "controller": True}]}
    pods = (merged(m.pod(f"web-{n}", app="web", nodeName=on), {"metadata": owner}) for n, on in enumerate(nodes))
    return [*map(node, set(nodes)), *pods]


def sized(resources):
    return merged(
        m.deployment("web", 2), {"spec": {"template": {"spec": {"containers": [{"name": "a", **resources}]}}}}
    )


WEB, POD = m.service("web"), "spec.template.spec"
FRAGILE = m.job("a", backoffLimit=0)
MOVING = [
    node("a"),
    node("b"),
    merged(s.detached("web"), {"spec": {"nodeName": "a"}}),
    s.replica("web", 1, nodeName="b"),
]
NIGHT = m.cron_trigger("0 22 * * *", "0 6 * * *", 2)
SOFT_SPREAD = [m.spread("web", keys.HOSTNAME, whenUnsatisfiable="ScheduleAnyway")]


@pytest.mark.parametrize(
    ("manifests", "code", "words"),
    [
        ([FRAGILE], "DrainFailsJob", "Job default/a: spec: a drain would fail the Job, whose backoffLimit of 0"),
        ([m.cron_job("a", "@daily", FRAGILE)], "DrainFailsJob", "CronJob a: spec.jobTemplate.spec: a drain"),
        ([m.job("a", 8)], "DrainFailsJob", "allows 6 more failed pods, and it would have 8"),
        ([m.job("a", **on_disruption("FailJob"))], "DrainFailsJob", "with FailJob"),
        ([m.job("a", backoffLimitPerIndex=0)], "DrainFailsJob", "backoffLimitPerIndex of 0"),
        ([WEB, m.service("headless", app="web"), m.deployment("web", 1)], "ServiceOnOneNode", "spec.replicas: Service"),
        (
            [WEB, m.rollout("web", 3)],
            "ServiceOnOneNode",
            f"Rollout default/web: {POD}: all 3 pods of Service web would",
        ),
        ([WEB, *running("a", "a")], "ServiceOnOneNode", "all 2 pods of Service web are on node a"),
        ([WEB, s.deployment("web"), *MOVING], "ServiceOnOneNode", "Service web has one pod"),
        ([m.limit_range(max={"cpu": "1"}), m.deployment("web", 2, "2")], "PodsRefused", "above its limit of 1"),
        ([m.rollout("web", 0, "99")], "NoPoolCanHost", f"Rollout default/web: {POD}.containers: no pool"),
        ([m.deployment("web", 1, "99"), m.scaled_object("web", NIGHT)], "NoPoolCanHost", "99 cpu"),
        ([m.cron_job("a", "61 * * * *")], "SchemaViolation", "spec.schedule"),
        ([m.rollout("web", 2, nodeselector={})], "UnknownField", f"Rollout default/web: {POD}.nodeselector"),
        ([m.workload("Deployment", "web", "1", {"replica": 3})], "UnknownField", "did you mean replicas?"),
        ([merged(m.hpa("web", 1), {"spec": {"minReplica": 3}})], "UnknownField", "did you mean minReplicas?"),
        ([sized({"resource": {}})], "UnknownField", "did you mean resources?"),
        ([sized({"resources": {"request": {}}})], "UnknownField", "did you mean requests?"),
        ([sized({"resources": {"cpu": 1}})], "MisplacedField", "belongs under spec.template.spec.containers[0].resou"),
        ([m.cron_job("a", "@daily", backoffLimit=0)], "MisplacedField", "belongs under spec.jobTemplate.spec"),
    ],
)
def test_it_is_found_once(check, manifests, code, words):
    [finding] = check(*manifests)
    assert (finding.code, words in finding.message) == (code, True), finding


@pytest.mark.parametrize(
    "manifests",
    [
        [m.job("a", 6, activeDeadlineSeconds=600)],
        [m.job("a", 8, "9")],  # each needs a node
        [m.job("a", backoffLimit=0, **on_disruption("Ignore"))],
        [m.job("a", backoffLimit=0, annotations={keys.DO_NOT_DISRUPT: "true"})],
        [m.deployment("web", 1)],
        [WEB, m.deployment("web", 0)],
        [WEB, m.daemon_set("web")],
        [WEB, m.job("web")],
        [WEB, m.deployment("web", 2, affinity=m.apart_from("web"))],
        [WEB, m.deployment("web", 2, topologySpreadConstraints=SOFT_SPREAD)],
        [WEB, m.deployment("web", None, "9"), m.hpa("web", 2)],
        [WEB, *running("a", "b")],
        [m.service("first", **{"apps.kubernetes.io/pod-index": "0"}), m.stateful_set("web", 2, "9")],
        [m.custom("v1", "Service", "web", type="ExternalName"), m.deployment("web", 1)],
        [m.deployment("web", 2, priority=1, nodeName="", resourceClaims=[], schedulingGates=[], containersX=1)],
    ],
)
def test_nothing_is_found(check, manifests):
    assert check(*manifests) == []


def test_the_labels_of_eks_auto_mode_are_left_alone(check):
    auto_mode = {"nodeClassRef": {"group": "eks.amazonaws.com", "kind": "NodeClass", "name": "default"}}
    pool = m.pool("default", m.among("eks.amazonaws.com/instance-type", "m6i"), template=auto_mode)
    findings = check(m.deployment("web", 1, nodeSelector={"eks.amazonaws.com/compute-type": "auto"}), pool=pool)
    assert [finding.code for finding in findings] == ["LabelNotInCatalogue"] * 2


def test_what_was_not_understood_is_said(check):
    warnings = []
    (notice,) = check(m.custom("postgresql.cnpg.io/v1", "Cluster", "db"), warn=warnings.append)
    assert (notice.code, notice.object) == ("NotUnderstood", "cluster/db")
    assert warnings[0].endswith("left out: Cluster.postgresql.cnpg.io db")
