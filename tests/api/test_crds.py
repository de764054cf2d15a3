"""The CRDs as a real API server enforces them. Karpenter v1.14.1's give the same verdict on every row."""

import json

import pytest

from nodesmith.api import keys
from nodesmith.api.buffer import CapacityBufferSpec
from nodesmith.api.karpenter import NodePoolSpec
from nodesmith.api.kinds import CAPACITY_BUFFER, NODE_POOL
from nodesmith.sandbox.programs import KubectlError
from tests.support.manifests import CLASS_REF, among, buffer, node_class, overlay, pool, typed

pytestmark = pytest.mark.control_plane(controllers=[])


def claim(*requirements, **spec):
    spec = {"nodeClassRef": CLASS_REF, "requirements": requirements} | spec
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {}, "spec": spec}


def requiring(operator, *values, key="size", **more):
    return pool("p", {"key": key, "operator": operator, **({"values": values} if values else {}), **more})


def budget(**fields):
    return pool(budgets=[fields])


def tainted(**fields):
    return pool(template={"taints": [{"key": "k", "effect": "NoSchedule"} | fields]})


def with_ref(**fields):
    return pool(template={"nodeClassRef": CLASS_REF | fields})


def buffer_of(**spec):
    return buffer("b") | {"spec": spec}


ACCEPTED = [
    pool(weight=100, limits={"cpu": 10, "memory": "1.5Ti", "nodes": "1e3"}),
    pool(replicas=0, limits={"nodes": 3}),
    pool(replicas=1, limits={}),
    pool(labels={keys.CAPACITY_TYPE: "spot", "kubernetes.io/role": "", "karpenter.sh.example/a": "b"}),
    pool(disruption={"consolidateAfter": "Never", "consolidationPolicy": "Balanced", "budgets": []}),
    pool(template={"expireAfter": "1h30m", "terminationGracePeriod": "0s"}),
    requiring("In", "a", "b", minValues=2),
    requiring("In", "not a label value"),  # left to the controller
    requiring("NotIn"),
    requiring("Exists", minValues=50),
    requiring("Gte", "0"),
    requiring("In", "spot", key=keys.CAPACITY_TYPE),
    budget(nodes="100%", reasons=["Empty", "Drifted"]),
    budget(nodes="250"),
    budget(schedule="@daily", duration="1h30m0s"),
    budget(schedule="0 9 * * mon-fri", duration="90m"),
    budget(schedule="a b c d e", duration="1h"),  # left to the controller
    tainted(value="v", timeAdded="2030-01-01T00:00:00Z"),
    claim(among(keys.NODE_POOL, "p"), resources={"requests": {"cpu": "500m", "pods": 3}}),
    node_class(delay="1m30s"),
]

REFUSED = [
    (pool(weight=0), "spec.weight"),
    (pool(weight=101), "spec.weight"),
    (pool(replicas=-1), "spec.replicas"),
    (pool(replicas=1, weight=1), "cannot have a weight"),
    (pool(replicas=1, limits={"cpu": 1}), "can limit only nodes"),
    (pool(replicas=1, limits={"nodes": 1, "cpu": 1}), "can limit only nodes"),
    (pool(limits={"memory": "4GB"}), "spec.limits.memory"),
    (pool(limits={"cpu": 1.5}), "spec.limits.cpu"),
    (pool(labels={keys.NODE_POOL: "p"}), "domain is reserved"),
    (pool(labels={"a.karpenter.sh/b": "c"}), "domain is reserved"),
    (pool(labels={keys.HOSTNAME: "h"}), "hostname is reserved"),
    (pool(labels={"a": "b c"}), "labels.a"),
    (pool(labels={"a": "b" * 64}), "labels.a"),
    (pool(labels={f"k{number}": "" for number in range(101)}), "at most 100"),
    (pool(disruption={"consolidationPolicy": "WhenEmpty"}), "consolidateAfter: Required"),
    (pool(disruption={"consolidateAfter": "0s", "consolidationPolicy": "WhenUnderutilized"}), "consolidationPolicy"),
    (pool(after="1.5h"), "consolidateAfter"),
    (pool(template={"expireAfter": "30d"}), "expireAfter"),
    (pool(template={"terminationGracePeriod": "Never"}), "terminationGracePeriod"),
    (pool(template={"requirements": None}), "requirements: Required"),
    (pool(template={"kubelet": {}}), "unknown field"),
    (pool("p", *[among("a", "b")] * 101), "at most 100"),
    (with_ref(group="karpenter.kwok.sh/v1"), "nodeClassRef.group"),
    (with_ref(group=""), "nodeClassRef.group"),
    (with_ref(kind=""), "nodeClassRef.kind"),
    (with_ref(name=""), "nodeClassRef.name"),
    (requiring("In"), "at least one value"),
    (pool("p", among("a")), "at least one value"),
    (requiring("In", "a", minValues=2), "as many values"),
    (requiring("Exists", minValues=51), "minValues"),
    (requiring("Exists", minValues=0), "minValues"),
    (requiring("Equals", "a"), "operator"),
    (requiring("Gt"), "one whole number"),
    (requiring("Gt", "-1"), "one whole number"),
    (requiring("Lte", "1", "2"), "one whole number"),
    (requiring("Lt", "many"), "one whole number"),
    (requiring("Exists", key="a b"), r"requirements\[0\].key"),
    (requiring("Exists", key="a" * 317), r"requirements\[0\].key"),
    (requiring("Exists", key=keys.NODE_POOL), "domain is reserved"),
    (requiring("Exists", key="karpenter.sh"), "domain is reserved"),
    (requiring("Exists", key=keys.HOSTNAME), "hostname is reserved"),
    (budget(nodes="101%"), "nodes"),
    (budget(nodes=1), "nodes"),
    (budget(reasons=["Expired"]), "reasons"),
    (budget(reasons=["Empty", "Empty"]), "Duplicate"),
    (budget(schedule="@daily"), "go together"),
    (budget(duration="1h"), "go together"),
    (budget(schedule="@daily", duration="30s"), "duration"),
    (budget(schedule="@every 1h", duration="1h"), "schedule"),
    (budget(schedule="* * * *", duration="1h"), "schedule"),
    (pool(budgets=[{"nodes": "1"}] * 51), "at most 50"),
    (tainted(effect="Never"), "effect"),
    (tainted(key=""), "key"),
    (tainted(value=""), "value"),
    (claim(among(keys.INITIALIZED, "true")), "domain is reserved"),
    (claim(among(keys.HOSTNAME, "h")), "hostname is reserved"),
    (claim(resources={"requests": {"cpu": "lots"}}), "requests.cpu"),
    (node_class(delay="500ms"), "nodeRegistrationDelay"),
]

ACCEPTED_GATED = [
    overlay("o"),
    overlay("o", among(keys.NODE_POOL, "p"), among(keys.CAPACITY_TYPE, "spot"), price="0", weight=10000),
    overlay("o", {"key": "size", "operator": "Lte", "values": ["8"]}, price="1.25"),
    overlay("o", capacity={"example.com/fuse": 1, "hugepages-2Mi": "1Gi"}),
    *(overlay("o", priceAdjustment=change) for change in ("+1", "-.5", "+250%", "+.5%", "-99.9%", "-100%")),
    buffer("b", replicas=0),
    buffer("b", limits={"cpu": 4, "memory": "1Gi"}),
    buffer("b", replicas=1, provisioningStrategy="another"),  # left to the controller
    buffer("b", deployment="web", percentage=250),
    buffer("b", deployment="web"),  # left to the controller
    buffer_of(),  # left to the controller
]

REFUSED_GATED = [
    (overlay("o") | {"spec": {}}, "requirements: Required"),
    (overlay("o", weight=0), "spec.weight"),
    (overlay("o", weight=10001), "spec.weight"),
    (overlay("o", price="1", priceAdjustment="+1"), "cannot both be set"),
    *((overlay("o", price=price), "spec.price") for price in (1, "-1", ".5", "1.", "5%")),
    *((overlay("o", priceAdjustment=change), "priceAdjustment") for change in ("1", "10%", "-101%", "-.5%", "-100.0%")),
    (overlay("o", capacity={"pods": 10}), "only extended"),
    (overlay("o", capacity={"example.com/fuse": "some"}), "spec.capacity"),
    (overlay("o", among("size")), "In needs"),
    (overlay("o", {"key": "size", "operator": "NotIn"}), "NotIn needs"),
    (overlay("o", {"key": "size", "operator": "Gt", "values": ["-1"]}), "one whole number"),
    (overlay("o", among("size", "a") | {"minValues": 1}), "unknown field"),
    (overlay("o", among(keys.INITIALIZED, "true")), "domain is reserved"),
    (overlay("o", among(keys.HOSTNAME, "h")), "hostname is reserved"),
    (buffer("b"), "needs replicas or limits"),
    (buffer("b", percentage=10), "needs replicas or limits"),
    (buffer("b", replicas=-1), "spec.replicas"),
    (buffer("b", limits={"cpu": "lots"}), "spec.limits.cpu"),
    (buffer("b", deployment="web", percentage=-1), "spec.percentage"),
    (buffer("b", deployment="web", podTemplateRef={"name": "b"}, replicas=1), "cannot both be set"),
    (buffer("", replicas=1), "podTemplateRef.name"),
    (buffer_of(scalableRef={"name": "web"}), "kind: Required"),
    (buffer_of(scalableRef={"kind": "Deployment", "name": ""}), "scalableRef.name"),
]

REFUSED_EDITS = [
    (pool(), {"replicas": 1}, "added to or removed"),
    (pool(replicas=1), {"replicas": None}, "added to or removed"),
    (pool(), {"template": {"spec": {"nodeClassRef": {"kind": "Other"}}}}, "kind cannot be changed"),
    (pool(), {"template": {"spec": {"nodeClassRef": {"group": "other.test"}}}}, "group cannot be changed"),
    (claim(), {"expireAfter": "1h"}, "spec cannot be changed"),
]


def create(plane, manifest, *flags):
    body = json.dumps(manifest | {"metadata": {"generateName": "row-"}})
    return json.loads(plane.kubectl("create", "-f", "-", "-o", "json", *flags, stdin=body))


def edit(plane, created, spec):
    patch = json.dumps({"spec": spec})
    plane.kubectl("patch", created["kind"], created["metadata"]["name"], "--type=merge", "-p", patch)


@pytest.mark.parametrize("manifest", ACCEPTED + ACCEPTED_GATED)
def test_accepted(control_plane, manifest):
    assert create(control_plane, manifest, "--dry-run=server")["spec"].keys() >= manifest["spec"].keys()


@pytest.mark.parametrize(("manifest", "complaint"), REFUSED + REFUSED_GATED)
def test_refused(control_plane, manifest, complaint):
    with pytest.raises(KubectlError, match=complaint):
        create(control_plane, manifest, "--dry-run=server")


@pytest.mark.parametrize(("manifest", "spec", "complaint"), REFUSED_EDITS)
def test_refused_edits(control_plane, manifest, spec, complaint):
    created = create(control_plane, manifest)
    with pytest.raises(KubectlError, match=complaint):
        edit(control_plane, created, spec)


def test_defaults_are_those_of_our_types(control_plane):
    bare = pool() | {"spec": {"template": {"spec": {"nodeClassRef": CLASS_REF, "requirements": []}}}}
    created = create(control_plane, bare)
    assert created["spec"]["template"]["spec"]["expireAfter"] == "720h"
    assert created["spec"]["disruption"] == {
        "consolidateAfter": "0s",
        "consolidationPolicy": "WhenEmptyOrUnderutilized",
        "budgets": [{"nodes": "10%"}],
    }
    assert typed(NODE_POOL, created).spec == NodePoolSpec(template=typed(NODE_POOL, bare).spec.template)


def test_a_buffer_is_namespaced_and_has_the_default_strategy(control_plane):
    created = create(control_plane, buffer_of())
    assert created["metadata"]["namespace"] == "default"
    assert created["spec"] == {"provisioningStrategy": "buffer.x-k8s.io/active-capacity"}
    assert typed(CAPACITY_BUFFER, created).spec == CapacityBufferSpec()


def test_a_kwok_class_is_born_ready(control_plane):
    name = create(control_plane, node_class())["metadata"]["name"]
    assert control_plane.kubectl("get", "kwoknc", name, "-o", "jsonpath={.status.conditions[0].status}") == "True"


def test_a_static_pool_scales_and_prints(control_plane):
    name = create(control_plane, pool(replicas=1))["metadata"]["name"]
    control_plane.kubectl("scale", "nodepool", name, "--replicas=3")
    assert control_plane.kubectl("get", "nodepool", name, "-o", "jsonpath={.spec.replicas}") == "3"
    header, row = control_plane.kubectl("get", "nodepool", name).splitlines()
    assert header.split() == ["NAME", "NODECLASS", "NODES", "READY", "AGE"]
    assert row.split()[:2] == [name, "default"]
