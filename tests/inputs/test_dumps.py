"""What users feed a simulation: manifests with gaps, dumps, and mistakes."""

import asyncio
import json
from datetime import UTC, datetime
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from nodesmith.files.errors import InputError
from nodesmith.inputs.workloads import SHAPE_ONLY
from nodesmith.providers.aws.catalogue.offline import ec2_types
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.run import simulate
from nodesmith.sim.setup import read_setup
from nodesmith.sim.simulation import Simulation
from tests.support import manifests as m
from tests.support.sim.simulating import keeping_pool, moments, run, scenario, types_of

TAKEN = datetime(2026, 8, 1, tzinfo=UTC)
EC2_REF = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
EC2_CLASS = {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": "default"}}

AKS_REF = {"group": "karpenter.azure.com", "kind": "AKSNodeClass", "name": "default"}
AKS_CLASS = {"apiVersion": "karpenter.azure.com/v1", "kind": "AKSNodeClass", "metadata": {"name": "default"}}

WITH_ITS_DISK = 0.098192  # an hour of m6i.large and 20Gi of gp3


def ec2_pool(name="default", *requirements):
    return m.pool(name, *requirements, after="Never", template={"nodeClassRef": EC2_REF | {"name": name}})


def warned(outcome, words):
    return any(words in warning for warning in outcome.warnings)


@pytest.fixture(scope="module")
def dump():
    """Three m5.large in Ireland, each with a pod of web, of db and of an agent."""
    apart = {"affinity": m.apart_from("web", keys.ZONE), "priorityClassName": "high"}
    database = m.stateful_set("db", 3, "500m")
    database["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": {"storageClassName": "gp3"}}]
    storage = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "gp3"}}
    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}

    async def main():
        types = [t for t in ec2_types([f"eu-west-1{letter}" for letter in "abc"]) if t.name == "m5.large"]
        cluster = SimCluster(VirtualClock(TAKEN), Random(0), types)
        cluster.apply(m.node_class(), keeping_pool(), high, m.daemon_set("agent"), m.deployment("web", 3, "1", **apart))
        async with Simulation(cluster):
            await asyncio.sleep(120)
            cluster.apply(storage | {"provisioner": "ebs", "volumeBindingMode": "WaitForFirstConsumer"}, database)
            await asyncio.sleep(120)
        return [body for kind in cluster.server.kinds for body in cluster.server.table(kind).bodies.values()]

    return run_virtual(main())


def test_a_dump_carries_on_from_its_own_time_in_its_own_zones(tmp_path, dump):
    unrelated = {"apiVersion": "serving.knative.dev/v1", "kind": "Service", "metadata": {"name": "x"}, "spec": 1}
    grow = scenario({"at": "10m", "scale": {"target": "sts/db", "replicas": 4}})
    outcome = run(tmp_path, {"apiVersion": "v1", "kind": "List", "items": [*dump, unrelated]}, grow, ec2=True)
    assert 120 < (outcome.start - TAKEN).total_seconds() < 240
    assert outcome.cost.before == pytest.approx(3 * WITH_ITS_DISK)
    node_hours = (3 * 20 + 10) / 60
    assert outcome.cost.extras.disks == pytest.approx(node_hours * (WITH_ITS_DISK - 0.096), rel=1e-2)
    assert (outcome.evictions, outcome.time_pending.pods, outcome.violations) == (0, 1, [])
    assert [(x.second // 60, x.zone[:-1]) for x in moments(outcome, "launch")] == [(10, "eu-west-1")]
    namesake, zones = outcome.warnings
    assert namesake.endswith("left out: Service.serving.knative.dev x")
    assert zones.startswith("the zones are taken from the input")


@pytest.mark.parametrize(
    ("lacking", "words"),
    [
        ("NodeClaim", "no NodeClaims, so they are rebuilt"),
        ("Node", "rebuilt from its NodeClaims"),
        ("KWOKNodeClass", "assumed: KWOKNodeClass default"),
        ("PriorityClass", "assumed: PriorityClass high"),
        ("PersistentVolume", "assumed: PersistentVolume pvc-"),
        ("PersistentVolumeClaim", "assumed: PersistentVolumeClaim default/data-db-0"),
        ("StorageClass", "assumed: StorageClass gp3"),
        ("DaemonSet", "DaemonSets, which are not in the input: default/agent"),
        ("NodePool", "no NodePool"),
        ("ReplicaSet", ""),
        ("Deployment ReplicaSet StatefulSet", ""),
        ("Namespace", ""),
    ],
)
def test_a_dump_that_lacks_a_kind_stays_as_it_is(tmp_path, dump, lacking, words):
    outcome = run(tmp_path, *(body for body in dump if body["kind"] not in lacking.split()), ec2=True)
    assert (outcome.timeline, outcome.waiting, outcome.violations) == ([], [], [])
    assert [(node.price, node.pods) for node in outcome.nodes] == [(WITH_ITS_DISK, 3)] * 3
    assert warned(outcome, words)


def test_pods_whose_nodes_are_not_in_the_dump_start_as_pending(tmp_path, dump):
    outcome = run(tmp_path, *(body for body in dump if body["kind"] not in ("Node", "NodeClaim")), ec2=True)
    assert (outcome.cost.before, outcome.time_pending.pods, outcome.waiting) == (0, 6, [])
    assert warned(outcome, "start as pending")


@pytest.mark.parametrize(
    ("label", "value", "least", "most"),
    [(keys.INSTANCE_TYPE, "m99.large", 0.08, 0.14), (keys.CAPACITY_TYPE, "reserved", WITH_ITS_DISK, WITH_ITS_DISK)],
)
def test_an_unlisted_offering_is_priced_like_its_kin_and_is_no_drift(tmp_path, dump, label, value, least, most):
    relabel = {"metadata": {"labels": {label: value}}}
    objects = [merged(body, relabel) if body["kind"] in ("Node", "NodeClaim") else body for body in dump]
    anything = {"spec": {"template": {"spec": {"requirements": []}}}}
    objects = [merged(body, anything) if body["kind"] == "NodePool" else body for body in objects]
    outcome = run(tmp_path, *objects, ec2=True, span="2h")
    assert all(least <= node.price <= most for node in outcome.nodes)
    assert (len(outcome.nodes), outcome.timeline) == (3, [])
    assert warned(outcome, "is not in the catalogue, so it is priced like")


def test_a_node_of_no_pool_takes_pods_and_is_not_billed(tmp_path):
    status = {"allocatable": {"cpu": 4, "memory": "8Gi", "pods": 10}}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "fixed"}, "status": status}
    outcome = run(tmp_path, m.node_class(), m.pool(), node, m.deployment("web", 2, "1"))
    assert [(node.name, node.price, node.pods) for node in outcome.nodes] == [("fixed", None, 2)]
    assert warned(outcome, "not in the bill: fixed")


def test_without_a_pool_pods_wait_and_say_why(tmp_path):
    outcome = run(tmp_path, m.pod("lost", namespace="nowhere"))
    assert outcome.pending_pods == ["nowhere/lost"]
    assert [(w.object, w.message) for w in outcome.waiting] == [("pod/nowhere/lost", "there is no NodePool")]
    assert outcome.time_pending.longest == 1200


@pytest.mark.parametrize(
    ("objects", "launches", "words"),
    [
        ([ec2_pool() | {"apiVersion": "karpenter.sh/v1beta1"}, EC2_CLASS], 1, "converted from v1beta1"),
        ([m.pool(template={"nodeClassRef": AKS_REF}), AKS_CLASS], 1, "the spec of each AKSNodeClass is not read"),
        ([ec2_pool()], 1, "assumed: EC2NodeClass default (Ready)"),
        ([ec2_pool("other"), EC2_CLASS], 0, "there is no EC2NodeClass other"),
        ([m.node_class(), m.pool(limits={"cpu": "0"}), ec2_pool("other")], 1, "as if it referred to a KWOKNodeClass"),
        ([ec2_pool("default", m.among("karpenter.k8s.aws/placement-group-id", "pg-1"))], 1, "lacks these labels"),
        ([ec2_pool("default", m.among("eks.amazonaws.com/instance-category", "c"))], 1, "lacks these labels"),
        ([ec2_pool(), m.custom("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", "a")], 1, "left out: Vertical"),
    ],
)
def test_what_is_assumed_is_said(tmp_path, objects, launches, words):
    outcome = run(tmp_path, *objects, m.pod("web"), ec2=True, span="2m")
    assert (outcome.launches, warned(outcome, words)) == (launches, True)


def test_only_a_windows_pool_launches_windows(tmp_path):
    pools = ec2_pool(), ec2_pool("windows", m.among(keys.OS, "windows"))
    pods = (m.pod(os, nodeSelector={keys.OS: os}) for os in ("linux", "windows"))
    outcome = run(tmp_path, *pools, *pods, ec2=True, span="2m")
    assert sorted((node.node_pool, node.pods) for node in outcome.nodes) == [("default", 1), ("windows", 1)]


def test_the_catalogue_follows_what_a_pool_names(tmp_path):
    oregon = run(tmp_path, ec2_pool("default", m.among(keys.ZONE, "us-west-2d")), m.pod("web"), ec2=True, span="2m")
    assert [node.zone for node in oregon.nodes] == ["us-west-2d"]
    kwok = m.pool("default", m.among(keys.INSTANCE_TYPE, "c-2x-amd64-linux"))
    assert types_of(run(tmp_path, kwok, m.pod("web"), ec2=True, span="2m")) == ["c-2x-amd64-linux"]


POOL = "apiVersion: karpenter.sh/v1\nkind: NodePool\nmetadata: {name: x}\n"
POD = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: x\n"
BOX = "spec:\n  containers:\n  - name: a\n  - name: b\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POOL + "spec:\n  weight: heavy", "5: NodePool x: spec.weight: expected a whole number, not text"),
        (POOL + "spec:\n  template: {}", "5: NodePool x: spec.template.spec.nodeClassRef.group: it is required"),
        (POOL.replace("v1", "v1alpha5"), "1: NodePool x: apiVersion: karpenter.sh/v1alpha5 is not served"),
        ("kind: Deployment\napiVersion: extensions/v1beta1", "2: Deployment: apiVersion: extensions/v1beta1 is not"),
        (
            POD + "  labels:\n    a: b\n    v: 1\n" + BOX,
            "7: Pod x: metadata.labels.v: expected text, not a whole number; put",
        ),
        (
            POD + BOX + "    resources:\n      requests: {memory: 1GB}",
            "10: Pod x: spec.containers[1].resources.requests",
        ),
        (POD + BOX + "    image: [a]", "9: Pod x: spec.containers[1].image: expected text"),
        (POD + "  creationTimestamp: 2026-01-01T00:00:00\n" + BOX, "5: Pod x: metadata.creationTimestamp"),
        (
            "apiVersion: apps/v1\nkind: StatefulSet\nspec: {volumeClaimTemplates: [{metadata: data}],"
            " template: {spec: {containers: [{}]}}}",
            "1: StatefulSet: its PersistentVolumeClaim: ",
        ),
        (POD + "spec: {}", "5: Pod x: spec.containers: required"),
        (POD.replace("x", "X") + BOX, "4: Pod X: metadata.name"),
        (POD.replace("Pod", "Node") + "status:\n  capacity: {cpu: many}", "6: Node x: status.capacity.cpu: 'many'"),
        (POD + "  annotations: {nodesmith.dev/run-time: long}\n" + BOX, "1: Pod x: annotation nodesmith.dev/run-time"),
    ],
)
def test_a_malformed_object_is_named_with_its_line_and_field(tmp_path, text, message):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError) as caught:
        simulate([path])
    assert str(caught.value).startswith(f"{path}:{message}")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (m.overlay("o", priceAdjustment="20%"), "NodeOverlay o: spec.priceAdjustment: '20%' is not a signed amount"),
        (m.overlay("o", capacity={"example.com/fuse": "many"}), "'many' is not a quantity"),
        (m.overlay("o", price=0.25), "NodeOverlay o: spec.price"),
        (m.buffer("b", limits={"cpu": "lots"}), "CapacityBuffer b: spec.limits.cpu"),
        (m.buffer("b", replicas=-1), "spec.replicas: it must not be negative"),
        (m.stored_template("t", "1 core"), "template.spec.containers[0].resources.requests.cpu"),
        (m.pod("t") | {"kind": "PodTemplate"}, "template: it has no spec.containers"),
    ],
)
def test_a_mistake_in_a_gated_kind_is_placed_in_its_file(tmp_path, manifest, words):
    (path := tmp_path / "input.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"input\.json") as caught:
        read_setup([path], None, print)
    assert words in str(caught.value)


def test_gated_kinds_are_read_and_a_workload_that_is_only_a_shape_is_not_run(tmp_path):
    shape = merged(m.deployment("web", 10, "2"), {"metadata": {"annotations": {SHAPE_ONLY: "true"}}})
    given = [m.node_class(), m.pool(), m.overlay("o", price="1"), shape, m.buffer("b", deployment="web", percentage=30)]
    (path := tmp_path / "input.json").write_text("\n".join(map(json.dumps, given)))
    warnings = []
    views = {item.kind.name: item.view for item in read_setup([path], None, warnings.append).items}
    assert (warnings, "NodeOverlay" in views, run(tmp_path, shape, m.pool(), span="1m").launches) == ([], True, 0)
    spec, template = views["CapacityBuffer"].spec, views["PodTemplate"]
    assert (spec.replicas, spec.scalable_ref, spec.pod_template_ref.name) == (3, None, template.name)
    assert template.template.spec.containers[0].resources.requests["cpu"] == "2"


def test_a_later_workload_overrides_one_that_was_only_a_shape(tmp_path):
    shape = merged(m.deployment("web", 10), {"metadata": {"annotations": {SHAPE_ONLY: "true"}}})
    given = [m.node_class(), m.pool(), shape, m.buffer("b", deployment="web", percentage=30), m.deployment("web", 20)]
    (path := tmp_path / "input.json").write_text("\n".join(map(json.dumps, given)))
    views = {item.kind.name: item.view for item in read_setup([path], None, lambda warning: None).items}
    assert (views["Deployment"].spec.replicas, views["CapacityBuffer"].spec.percentage) == (20, 30)
