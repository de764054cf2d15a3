import json
import re
from pathlib import Path

import pytest

from nodesmith.analysis.lint import linter
from nodesmith.analysis.lint.linter import LAST_APPLIED, lint
from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys, kinds
from nodesmith.api.unstructured import merged
from nodesmith.files.manifests import read_manifests
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.inputs import load
from nodesmith.inputs.findings import SEVERITIES
from nodesmith.inputs.reading import RawInput
from tests.support import manifests as m
from tests.support.aws.ec2_classes import ec2_class
from tests.support.sim.simulating import write_small_catalogue

ROOT = Path(__file__).parents[3]
TAINT = {"key": "dedicated", "effect": "NoSchedule"}
EC2_REF = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
REQUIREMENTS = "spec.template.spec.requirements"
POD_SPEC = "spec.template.spec"


@pytest.fixture
def check(tmp_path):
    def run(*manifests, ec2=False):
        (path := tmp_path / "in.yaml").write_text(dump_documents(manifests))
        return lint([path], None if ec2 else write_small_catalogue(tmp_path))

    return run


def edited(manifest, **spec):
    return merged(manifest, {"spec": spec})


def applied_as(manifest, written):
    return merged(manifest, {"metadata": {"uid": "1", "annotations": {LAST_APPLIED[-1]: json.dumps(written)}}})


def budgets(*rows):
    return m.pool(budgets=[dict(zip(("nodes", "schedule", "duration"), row, strict=False)) for row in rows])


def cron_job(name, cpu):
    spec = {"schedule": "@daily", "jobTemplate": {"spec": {"template": m.pod_template(name, cpu)}}}
    return {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": name}, "spec": spec}


def autoscaler(name, least):
    spec = {"scaleTargetRef": {"kind": "Deployment", "name": name}, "minReplicas": least}
    return {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": name}, "spec": spec}


def node_with_pod(cpu, labels):
    size = {"cpu": "16", "memory": "64Gi", "pods": "110"}
    meta = {"name": "big", "uid": "n", "labels": {keys.INSTANCE_TYPE: "s16", keys.ZONE: "za"} | labels}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": meta, "status": {"allocatable": size, "capacity": size}}
    return edited(node, providerID="kwok://big"), m.pod("web", cpu, nodeName="big")


SMALL_POOL = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"))
WEB = m.deployment("web", 3)
# The input, and the code, field and some words of its only finding.
MISTAKES = [
    ([m.pool(startupTaints=[TAINT])], "MisplacedField", "spec.startupTaints", "belongs under spec.template.spec"),
    ([m.pool(budgets=None, template={"limits": {}})], "MisplacedField", f"{POD_SPEC}.limits", "under spec"),
    ([m.pool(template={"labels": {}})], "MisplacedField", f"{POD_SPEC}.labels", "under spec.template.metadata"),
    ([m.pool(template={"kubelet": {}})], "MisplacedField", f"{POD_SPEC}.kubelet", "spec in the EC2NodeClass"),
    ([ec2_class(maxPods=20)], "MisplacedField", "spec.maxPods", "under spec.kubelet"),
    ([m.pool(template={"startupTaint": []})], "UnknownField", f"{POD_SPEC}.startupTaint", "mean startupTaints?"),
    ([m.pool(startuptaints=[])], "UnknownField", "spec.startuptaints", f"{POD_SPEC}.startupTaints"),
    ([m.pool(colour="red")], "UnknownField", "spec.colour", "remove it"),
    ([m.pool(ttlSecondsAfterEmpty=3)], "UnknownField", "spec.ttlSecondsAfterEmpty", "consolidateAfter"),
    (
        [edited(m.pool(requirements=[]), template={"spec": {"requirements": None}})],
        *("MisplacedField", "spec.requirements", "under spec.template.spec"),
    ),
    ([applied_as(m.pool(), m.pool(startupTaints=[]))], "MisplacedField", "spec.startupTaints", "last-applied"),
    ([applied_as(m.pool(colour=1), m.pool(colour=1))], "UnknownField", "spec.colour", "remove it"),
    ([edited(WEB, tolerations=[])], "MisplacedField", "spec.tolerations", "under spec.template.spec"),
    ([m.pod("a", nodeAffinity={})], "MisplacedField", "spec.nodeAffinity", "under spec.affinity"),
    ([m.pod("a", nodeselector={})], "UnknownField", "spec.nodeselector", "nodeSelector"),
    ([m.pool() | {"kind": "Nodepool"}], "UnknownKind", "kind", "use NodePool"),
    ([ec2_class() | {"apiVersion": "karpenter.sh/v1"}], "UnknownKind", "apiVersion", "karpenter.k8s.aws/v1"),
    ([m.pool(template={"expireAfter": "30d"})], "SchemaViolation", f"{POD_SPEC}.expireAfter", "720h"),
    ([m.pool(after="soon")], "SchemaViolation", "spec.disruption.consolidateAfter", "or Never"),
    ([budgets([5])], "SchemaViolation", "spec.disruption.budgets[0].nodes", "put it in quotes"),
    ([m.pool(weight="5")], "SchemaViolation", "spec.weight", "remove the quotes"),
    ([m.pool(weight=0)], "SchemaViolation", "spec.weight", "1 or more"),
    ([m.pool(limits={"memory": "4GB"})], "SchemaViolation", "spec.limits.memory", "64Gi"),
    ([m.pool(labels={"7": True})], "SchemaViolation", "spec.template.metadata.labels.7", "quotes"),
    ([m.pool(disruption={})], "SchemaViolation", "spec.disruption.consolidateAfter", "required"),
    ([m.pool("p", {"key": "a", "operator": "in"})], "SchemaViolation", f"{REQUIREMENTS}[0].operator", "use In"),
    ([m.deployment("web", "three")], "SchemaViolation", "spec.replicas", "whole number"),
    ([m.pool("p", m.among("a", "b"), m.among("c"))], "RuleViolation", f"{REQUIREMENTS}[1]", "at least one value"),
    ([ec2_class(instanceProfile="mine")], "RuleViolation", "spec", "not both"),
    ([m.pool("p", m.among(keys.CAPACITY_TYPE, "Spot"))], "NodePoolInvalid", f"{REQUIREMENTS}[0].values", "spot"),
    (
        [m.pool(template={"taints": [TAINT], "startupTaints": [TAINT]})],
        *("NodePoolInvalid", f"{POD_SPEC}.startupTaints[0].key", "twice"),
    ),
    ([m.pool(settings={"node-fee": "$1"})], "BadAnnotation", "metadata.annotations[nodesmith.dev/node-fee]", "0.03"),
    (
        [m.pool(settings={"eviction-price": "-1"})],
        *("BadAnnotation", "metadata.annotations[nodesmith.dev/eviction-price]", "0.03"),
    ),
    *(
        (
            [m.deployment("web", 1, annotations={keys.DISRUPTION_COST: cost})],
            *("BadAnnotation", f"spec.template.metadata.annotations[{keys.DISRUPTION_COST}]", "32-bit"),
        )
        for cost in ("1.5", "2147483648")
    ),
    ([m.pool(settings={"nodefee": "1"})], "BadAnnotation", "metadata.annotations[nodesmith.dev/nodefee]", "node-fee"),
    (
        [m.pool(labels={"nodesmith.dev/node-fee": "1"})],
        *("MisplacedAnnotation", "spec.template.metadata.labels[nodesmith.dev/node-fee]", "pool's own"),
    ),
    (
        [merged(WEB, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})],
        *("MisplacedAnnotation", f"metadata.annotations[{keys.DO_NOT_DISRUPT}]", "spec.template.metadata"),
    ),
    (
        [m.pod("a", annotations={keys.DO_NOT_DISRUPT: "True"})],
        *("BadAnnotation", f"metadata.annotations[{keys.DO_NOT_DISRUPT}]", "protects nothing"),
    ),
    ([m.pool(), m.node_class("other")], "NodeClassMissing", f"{POD_SPEC}.nodeClassRef.name", "KWOKNodeClass default"),
    (
        [m.pool(template={"nodeClassRef": EC2_REF | {"group": "karpenter.sh"}})],
        *("NodeClassMissing", f"{POD_SPEC}.nodeClassRef.group", "karpenter.k8s.aws"),
    ),
    (
        [m.pool("p", m.among(keys.ARCH, "x86_64"), m.among(keys.ZONE, "za"))],
        *("NoCompatibleInstanceTypes", f"{REQUIREMENTS}[0]", "choose among amd64"),
    ),
    (
        [m.pool("p", m.among("team", "a"), m.among(keys.ZONE, "za"), labels={"team": "b"})],
        *("NoCompatibleInstanceTypes", "spec.template.metadata.labels.team", "team In [a]; team In [b]"),
    ),
    (
        [m.pool("p", {"key": keys.INSTANCE_TYPE, "operator": "Exists", "minValues": 5})],
        *("MinValues", f"{REQUIREMENTS}[0].minValues", "lower it to 4"),
    ),
    (
        [m.pool("p", m.among("topology.k8s.aws/zone-id", "use1-az1"))],
        *("LabelNotInCatalogue", f"{REQUIREMENTS}[0]", "zone-id"),
    ),
    (
        [m.pool(), m.deployment("web", 2, nodeSelector={"topology.k8s.aws/zone-id": "use1-az1"})],
        *("LabelNotInCatalogue", f"{POD_SPEC}.nodeSelector", "zone-id"),
    ),
    ([budgets(["1", "0 25 * * *", "1h"])], "BudgetInvalid", "spec.disruption.budgets[0].schedule", "hour"),
    ([budgets(["1", "0 0 30 2 *", "1h"])], "BudgetInvalid", "spec.disruption.budgets[0].schedule", "never comes"),
    ([budgets(["0", "@daily", "0m"])], "BudgetInvalid", "spec.disruption.budgets[0].duration", "never applies"),
    ([budgets(["5", "@daily", "1h"], ["0"])], "BudgetNeverOpens", "spec.disruption.budgets[1]", "strictest"),
    ([budgets(["0%", "@daily", "24h"])], "BudgetNeverOpens", "spec.disruption.budgets[0]", "every moment"),
    (
        [budgets(["0", "0 0 * * mon-fri", "24h"], ["0", "0 0 * * sat", "48h"])],
        *("BudgetNeverOpens", "spec.disruption.budgets[1]", "gap"),
    ),
    (
        [m.pool(budgets=[{"nodes": "0", "reasons": ["Drifted"]}])],
        *("BudgetNeverOpens", "spec.disruption.budgets[0]", "go as Drifted"),
    ),
    ([m.pdb("web", maxUnavailable=0)], "PdbNeverAllows", "spec.maxUnavailable", "maxUnavailable: 1"),
    ([m.pdb("web", minAvailable="100%")], "PdbNeverAllows", "spec.minAvailable", "100%"),
    ([WEB, m.pdb("web", minAvailable=3)], "PdbNeverAllows", "spec.minAvailable", "3 of 3 pods"),
    ([WEB, m.pdb("web", minAvailable="70%")], "PdbNeverAllows", "spec.minAvailable", "3 of 3 pods"),
    (
        [WEB, m.pdb("web", minAvailable=1), edited(m.pdb("zoo", minAvailable=1), selector={"matchLabels": None})],
        *("SeveralPdbs", "spec.selector", "default/web on the pods of Deployment web"),
    ),
    ([m.pool(), m.deployment("web", 2, "32")], "NoPoolCanHost", f"{POD_SPEC}.containers", "requests 32 cpu"),
    ([m.pool(), m.deployment("web", 0, "32")], "NoPoolCanHost", f"{POD_SPEC}.containers", "requests 32 cpu"),
    ([m.pool(), cron_job("a", "32")], "NoPoolCanHost", f"spec.jobTemplate.{POD_SPEC}.containers", "32 cpu"),
    ([m.pool(template={"taints": [TAINT]}), WEB], "NoPoolCanHost", POD_SPEC, "tolerate"),
    ([m.pool(), m.pod("a", nodeSelector={"team": "x"})], "NoPoolCanHost", "spec.nodeSelector", "team In [x]"),
    (
        [m.pool("a", template={"taints": [TAINT]}), m.pool("b"), m.pod("a", nodeSelector={"team": "x"})],
        *("NoPoolCanHost", "spec.nodeSelector", "select labels"),
    ),
    (
        [m.pool("p", m.among(keys.CAPACITY_TYPE, "spot", "ondemand", "on-demand"))],
        "UnknownValue",
        f"{REQUIREMENTS}[0]",
        "use on-demand",
    ),
    ([m.pool("p", m.among(keys.INSTANCE_TYPE, "s2", "s5"))], "ValueNotInCatalogue", f"{REQUIREMENTS}[0]", "has no s5"),
    (
        [m.pod("a", annotations={"karpenter.sh/do-not-evict": "true"})],
        *("BadAnnotation", "metadata.annotations[karpenter.sh/do-not-evict]", keys.DO_NOT_DISRUPT),
    ),
    (
        [m.pool(), m.deployment("web", 5, affinity=m.apart_from("web", keys.ZONE))],
        *("NoPoolCanHost", f"{POD_SPEC}.affinity", "2 of its 5 pods"),
    ),
    (
        [SMALL_POOL, *node_with_pod("8", {keys.NODE_POOL: "default", keys.CAPACITY_TYPE: keys.ON_DEMAND})],
        *("NoPoolCanHost", "spec.containers", "on a new node"),
    ),
    (
        [m.pool(disruption={"expireAfter": "1h"}) | {"apiVersion": "karpenter.sh/v1beta1"}],
        *("OldVersion", "apiVersion", "karpenter.sh/v1"),
    ),
    ([m.overlay("o", priceAdjustment="20%")], "SchemaViolation", "spec.priceAdjustment", "a signed amount"),
    ([m.overlay("o", capacity={"a/b": "-1"})], "OverlayInvalid", "spec.capacity[a/b]", "not applied"),
    ([m.pool(), m.overlay("a", price="1"), m.overlay("b", price="2")], "OverlayConflict", "spec.weight", "same weight"),
    (
        [m.pool("p", m.among(keys.ARCH, "amd64")), m.overlay("o", m.among(keys.ARCH, "arm64"), price="1")],
        "OverlayMatchesNothing",
        "spec.requirements",
        "match nothing",
    ),
    ([m.buffer("b", replicas=1)], "BufferReferenceMissing", "spec.podTemplateRef.name", "default/b does not exist"),
    (
        [m.pool(), m.buffer("b", replicas=1, limits={"requests.cpu": 1}), m.stored_template("b")],
        "BufferSizeIgnored",
        "spec.limits[requests.cpu]",
        "request no requests.cpu",
    ),
    ([m.pool(), m.buffer("b", deployment="web"), WEB], "BufferSizeIgnored", "spec", "nothing gives it a size"),
    ([m.buffer("b", replicas=20_000), m.stored_template("b")], "BufferInvalid", "spec", "the most is 10,000"),
    ([m.buffer("b", replicas=1, replicsa=2), m.stored_template("b")], "UnknownField", "spec.replicsa", "replicas"),
    (
        [m.pool(), m.buffer("b", replicas=1), m.stored_template("b", "5000")],
        "NoPoolCanHost",
        "spec.podTemplateRef",
        "5000 cpu",
    ),
    ([m.pool(replicas=3, limits={"nodes": 3}), WEB], "NoRoomToDrift", "spec.limits.nodes", "4 or more"),
]

DUMPED = {"uid": "1", "creationTimestamp": None, "managedFields": [{"fieldsV1": {"f:spec": {}}}]}
SOUND = [
    [m.pool(), m.node_class(), WEB, m.pdb("web", minAvailable=2), m.daemon_set("agent")],
    [m.deployment("web", 1, "500", nodeSelector={"team": "x"})],
    [merged(m.pool(), {"metadata": DUMPED, "status": {"fromANewerRelease": 1}})],
    [merged(m.pool(), {"metadata": {"annotations": {LAST_APPLIED[-1]: "{not JSON", keys.TAKEOVER: "{}"}}})],
    [applied_as(m.pool(), m.pool())],
    [m.pool(limits=None, template={"taints": None}, settings={"drain-timeout": "5m"})],
    [m.pool(template={"nodeClassRef": {"group": "eks.amazonaws.com", "kind": "NodeClass", "name": "default"}})],
    [m.pool(replicas=3, limits={"nodes": 4}), WEB],
    [m.pool(), m.overlay("o", capacity={"a/b": "2"}), m.deployment("web", 1, requests={"a/b": "1"})],
    [m.pool(), WEB, m.buffer("b", deployment="web", percentage=50)],
    [m.pool("p", m.among("team", "a", "b")), m.pod("a", nodeSelector={"team": "b"})],
    [m.pool(), m.deployment("a", 1, affinity=m.near("b")), m.deployment("b", 1)],
    [SMALL_POOL, *node_with_pod("8", {})],
    [budgets(["0", "0 0 * * mon-fri", "24h"], ["0", "0 0 * * sat", "47h"])],
    [budgets(["0", "0 0 1-30 * *", "24h"])],
    [m.deployment("web", 0), m.pdb("web", minAvailable=1)],
    [m.deployment("web", 1), autoscaler("web", 3), m.pdb("web", minAvailable=2)],
    [m.pdb("web", minAvailable=2)],
]


@pytest.mark.parametrize(("manifests", "code", "field", "words"), MISTAKES, ids=[f"{r[1]} {r[2]}" for r in MISTAKES])
def test_a_mistake_gives_one_finding(check, manifests, code, field, words):
    findings = check(*manifests)
    assert [(found.code, found.field) for found in findings] == [(code, field)]
    assert words in f"{findings[0].message} {findings[0].fix}"
    assert findings[0].fix


@pytest.mark.parametrize("manifests", SOUND)
def test_sound_input_gives_none(check, manifests):
    assert check(*manifests) == []


def test_ec2_requirements(check):
    prefix, template = "karpenter.k8s.aws/instance-", {"nodeClassRef": EC2_REF}
    clash = [m.among(f"{prefix}family", "m5"), m.among(keys.OS, "linux"), m.among(keys.ARCH, "arm64")]
    typo, conflict, value = check(
        ec2_class(),
        m.pool("typo", m.among(f"{prefix}famly", "m5"), template=template),
        m.pool("clash", *clash, template=template),
        m.pool("value", m.among(keys.INSTANCE_TYPE, "m5.larg"), template=template),
        ec2=True,
    )
    assert (typo.code, typo.fix) == ("UnknownLabel", f"rename it to {prefix}family")
    assert conflict.message.endswith(f"all of: {prefix}family In [m5]; {keys.ARCH} In [arm64]")
    assert value.fix.endswith("such as m5.large")


def test_a_broken_object_hides_nothing_in_the_others(check):
    findings = check(m.pool("a", weight=[]), m.pool("b"), m.deployment("x", "many"), m.deployment("y", 1, "32"))
    assert [found.object for found in findings] == ["nodepool/a", "deployment/default/x", "deployment/default/y"]


def test_an_object_is_checked_although_a_later_one_overrides_it(check):
    assert [found.field for found in check(m.pool(weight=0), m.pool())] == ["spec.weight"]


def test_findings_point_at_the_field(check, tmp_path):
    findings = check(WEB, m.pool(weight=0), applied_as(m.pool("b"), m.pool(colour=1)))
    lines = (tmp_path / "in.yaml").read_text().splitlines()
    assert [lines[found.line - 1].split(":")[0].strip() for found in findings] == ["weight", LAST_APPLIED[-1]]


@pytest.mark.parametrize(("example", "codes"), [("shop", []), ("dump.yaml", ["PdbNeverAllows", "NoPoolCanHost"])])
def test_the_examples(example, codes):
    assert [found.code for found in lint([ROOT / "examples" / example])] == codes


def test_a_snapshot_gives_the_warnings_of_its_dump(tmp_path):
    dump, path = ROOT / "examples/dump.yaml", tmp_path / "snapshot.json"
    path.write_bytes(b"".join(snapshot_lines(load([dump]))))
    assert sorted(found.code for found in lint([path])) == ["NoPoolCanHost", "PdbNeverAllows"]


def test_a_pod_of_a_large_dump_is_reported_at_a_pool(check, monkeypatch):
    unschedulable = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    pod = m.typed(kinds.POD, merged(m.pod("big", "32"), {"metadata": {"uid": "1"}, "status": unschedulable}))
    monkeypatch.setattr(linter, "read_files", lambda paths: RawInput(read_manifests(paths), {pod.key: pod}))
    [found] = check(m.pool())
    assert found.message.startswith("NodePool default: no pool can host pod default/big: ")


def test_the_manual_lists_every_code():
    page = (ROOT / "docs/reference/lint.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (error|warning|notice) \|", page, re.MULTILINE)
    assert dict(rows) == SEVERITIES
