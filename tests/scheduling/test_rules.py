"""Each rule, and the reason that it gives. The pod under test is put to node `a`."""

import pytest

from nodesmith.api.keys import HOSTNAME, UNSCHEDULABLE, ZONE
from nodesmith.api.kinds import POD
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.scheduling.rules import refusal
from tests.support import manifests as m
from tests.support.cluster import random_cluster as r
from tests.support.cluster.model import bound, build, deleting, owned, plain_node

A = plain_node("a", labels={ZONE: "za", "size": "7"})
B = plain_node("b", labels={ZONE: "zb"})
TAINT = {"key": "t", "value": "x", "effect": "NoSchedule"}


def verdict(pod, *others):
    cluster = build(A, B, others, pod)
    return refusal(cluster, cluster.pods.all["default/p"], cluster.nodes["a"])


def p(cpu="100m", **options):
    return m.pod("p", cpu, app="web", **options)


def on(node, app="web", name="other", **options):
    return bound(m.pod(name, app=app, **options), node)


def a_with(**spec):
    return A | {"spec": spec}


def size(operator, *values):
    return p(affinity=m.on_nodes([{"key": "size", "operator": operator, "values": list(values)}]))


def terms(*terms):
    return p(affinity={"nodeAffinity": {r.REQUIRED: {"nodeSelectorTerms": list(terms)}}})


def named(name):
    return {"matchFields": [m.among("metadata.name", name)]}


def with_port(pod, **port):
    pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80, **port}]
    return pod


def spreading(key=ZONE, pod=None, **options):
    return p(topologySpreadConstraints=[m.spread("web", key, **options)], **pod or {})


USES_V = p(volumes=r.mounts("v"))
UNBOUND = r.volume_claim("v", storageClassName="fast")
ONE_DISK = r.csi_node("a", {r.DRIVERS[0]: 1})
NO_TIER = {"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}
NOT_GOLD = m.apart_from("web", namespaceSelector=NO_TIER)
GOLD = r.namespace("default", {"tier": "gold"})
IN_ZA = {"nodeSelector": {ZONE: "za"}}

ALLOWED = {
    "an exact fit": [p("4")],
    "a finished pod's room": [p("4"), on("a") | {"status": {"phase": "Failed"}}],
    "a tolerated cordon": [p(tolerations=[{"key": UNSCHEDULABLE, "operator": "Exists"}]), a_with(unschedulable=True)],
    "a tolerated taint": [p(tolerations=[TAINT]), a_with(taints=[TAINT])],
    "a soft taint": [p(), a_with(taints=[TAINT | {"effect": "PreferNoSchedule"}])],
    "Gt": [size("Gt", "6")],
    "Lt compares numbers": [size("Lt", "10")],
    "NotIn of an absent label": [p(affinity=m.on_nodes([{"key": "x", "operator": "NotIn", "values": ["y"]}]))],
    "a later term": [terms(named("b"), {}, named("a"))],
    "another protocol": [with_port(p(), protocol="UDP"), with_port(on("a"))],
    "another address": [with_port(p(), hostIP="192.0.2.1"), with_port(on("a"), hostIP="192.0.2.2")],
    "affinity to a pod": [p(affinity=m.near("db", ZONE)), on("a", "db")],
    "the first of its group": [p(affinity=m.near("web"))],
    "a rival in another namespace": [p(affinity=m.apart_from("web")), on("a", namespace="other")],
    "anti-affinity by a label that the node lacks": [p(affinity=m.apart_from("web", "rack")), on("a")],
    "a bound pod's negative namespace selector": [p(), on("a", "db", affinity=NOT_GOLD), GOLD],
    "a level spread": [spreading(), on("a"), on("b", name="third")],
    "a spread overlooks terminating pods": [spreading(), deleting(on("a"))],
    "a spread keeps to the pod's selector": [spreading(pod=IN_ZA), on("a")],
    "a spread that honours taints": [spreading(nodeTaintsPolicy="Honor"), on("a"), B | {"spec": {"taints": [TAINT]}}],
    "a spread by revision": [spreading(matchLabelKeys=["rev"], pod={"labels": {"rev": "2"}}), on("a")],
    "a soft spread": [spreading(whenUnsatisfiable="ScheduleAnyway"), on("a")],
    "a volume in the zone": [USES_V, r.bound_volume("v", r.in_zone("za"))],
    "a volume's matchFields, which the scheduler skips": [USES_V, r.bound_volume("v", named("b"))],
    "a volume yet to be made": [USES_V, UNBOUND, r.storage_class("fast", zones=["zb", "za"])],
    "a volume that is attached already": [USES_V, r.bound_volume("v"), ONE_DISK, on("a", volumes=r.mounts("v"))],
}
REFUSED = [
    ("InsufficientResources", "requests 4 cpu, and 3900m is free", [p("4"), deleting(on("a"))]),
    ("InsufficientResources", f"1 {r.GPU}", [p(requests={r.GPU: "1"})]),
    ("InsufficientResources", "1 pods", [p(), plain_node("a", allocatable={"pods": "1"}), on("a")]),
    ("Cordoned", "cordoned", [p(), a_with(unschedulable=True)]),
    ("UntoleratedTaint", "t=x:NoSchedule", [p(tolerations=[TAINT | {"value": "y"}]), a_with(taints=[TAINT])]),
    ("NodeAffinity", f"nodeSelector requires {ZONE} In [zb]", [p(nodeSelector={ZONE: "zb"})]),
    ("NodeAffinity", "size Gt [7]", [size("Gt", "7")]),
    ("NodeAffinity", "size NotIn [7]", [size("NotIn", "7")]),
    ("NodeAffinity", "size DoesNotExist", [size("DoesNotExist")]),
    ("NodeAffinity", "no terms", [terms({})]),
    ("NodeAffinity", "(node name) In [b]", [terms(named("b"))]),
    ("HostPortTaken", "80/TCP", [with_port(p(), hostIP="192.0.2.1"), with_port(on("a"), hostIP="0.0.0.0")]),
    ("HostPortTaken", "80/TCP", [with_port(p(hostNetwork=True), hostPort=0), with_port(on("a"))]),
    ("PodAffinity", f"app In [db] in {ZONE}=za", [p(affinity=m.near("db", ZONE)), on("b", "db")]),
    ("PodAffinity", "app In [web] in that node", [p(affinity=m.near("web")), on("b")]),
    ("PodAffinity", "app In [db]", [p(affinity=m.near("db", namespaceSelector=NO_TIER)), on("a", "db"), GOLD]),
    ("PodAffinity", "the label rack", [p(affinity=m.near("web", "rack"))]),
    ("PodAntiAffinity", "shuns pods with app In [db]", [p(affinity=m.apart_from("db")), deleting(on("a", "db"))]),
    ("PodAntiAffinity", "shuns", [p(affinity=m.apart_from("web", namespaceSelector={})), on("a", namespace="other")]),
    ("PodAntiAffinity", "shuns", [p(affinity=NOT_GOLD), on("a"), GOLD]),
    ("PodAntiAffinity", "a pod in that node has", [p(), on("a", "db", affinity=m.apart_from("web"))]),
    ("TopologySpread", f"{ZONE}=za would make it 2", [spreading(), on("a")]),
    ("TopologySpread", "that node would make it 2", [spreading(HOSTNAME), on("a"), B | {"spec": {"taints": [TAINT]}}]),
    ("TopologySpread", "make it 2", [spreading(minDomains=3), on("a"), on("b", name="third")]),
    ("TopologySpread", "make it 2", [spreading(nodeAffinityPolicy="Ignore", pod=IN_ZA), on("a")]),
    ("TopologySpread", "the label rack", [spreading("rack")]),
    ("VolumeTopology", f"{ZONE} In [zb]", [USES_V, r.bound_volume("v", r.in_zone("zb"))]),
    ("VolumeTopology", "[zb, zc]", [USES_V, r.bound_volume("v", labels={r.OLD_ZONE: "zb__zc"})]),
    ("VolumeTopology", f"{ZONE} In [zb]", [USES_V, UNBOUND, r.storage_class("fast", zones=["zb"])]),
    ("VolumeUnusable", "default/v does not exist", [USES_V]),
    ("VolumeUnusable", "default/p-v does not exist", [p(volumes=[{"name": "v", "ephemeral": {}}])]),
    ("VolumeUnusable", "is being deleted", [USES_V, deleting(UNBOUND)]),
    ("VolumeUnusable", "StorageClass fast does not exist", [USES_V, UNBOUND]),
    ("VolumeUnusable", "waiting for StorageClass fast", [USES_V, UNBOUND, r.storage_class("fast", mode="Immediate")]),
    (
        "VolumeInUse",
        "pod default/other has it",
        [USES_V, r.bound_volume("v", mode="ReadWriteOncePod"), on("b", volumes=r.mounts("v"))],
    ),
    (
        "VolumeAttachLimit",
        "only 1 volumes of disk.test",
        [USES_V, r.bound_volume("v"), r.bound_volume("w"), ONE_DISK, on("a", volumes=r.mounts("w"))],
    ),
]


@pytest.mark.parametrize("manifests", ALLOWED.values(), ids=list(ALLOWED))
def test_allowed(manifests):
    assert verdict(*manifests) is None


@pytest.mark.parametrize(("code", "words", "manifests"), REFUSED)
def test_refused(code, words, manifests):
    why = verdict(*manifests)
    assert why.code == code
    assert words in why.message


def cpu(amount, measure="requests", **more):
    return {"name": "c", "resources": {measure: {"cpu": amount}}, **more}


SIDECAR = cpu("2", restartPolicy="Always")
RESIZING = {"containerStatuses": [cpu("3")]}
INFEASIBLE = {"containerStatuses": [cpu("1")], "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}


@pytest.mark.parametrize(
    ("spec", "status", "millicores"),
    [
        ({"containers": [cpu("1"), cpu("500m", "limits")]}, {}, 1500),
        ({"containers": [cpu("1")], "initContainers": [cpu("3"), cpu("2")]}, {}, 3000),
        ({"containers": [cpu("1")], "initContainers": [cpu("2500m"), SIDECAR]}, {}, 3000),
        ({"containers": [cpu("1")], "initContainers": [SIDECAR, cpu("2500m")]}, {}, 4500),
        ({"containers": [cpu("1")], "overhead": {"cpu": "250m"}, "resources": {"requests": {"cpu": "2"}}}, {}, 2250),
        ({"containers": [{"name": "c"}], "resources": {"limits": {"cpu": "2"}}}, {}, 2000),
        ({"containers": [cpu("1")], "resources": {"limits": {"cpu": "2"}}}, {}, 1000),
        ({"containers": [cpu("1")]}, RESIZING, 3000),
        ({"containers": [cpu("9")]}, INFEASIBLE, 1000),
    ],
)
def test_requests_are_summed_as_the_scheduler_sums_them(spec, status, millicores):
    pod = m.typed(POD, {"spec": spec, "status": status})
    assert pod_requests(pod.spec, pod.status) == {"cpu": millicores, "pods": 1}


@pytest.mark.parametrize(
    ("wanted", "running", "allocated", "refused", "held"),
    [("1", "8", "8", False, 8), ("1", "1", "4", False, 4), ("8", "1", "1", False, 8), ("8", "1", "1", True, 1)],
)
def test_a_pod_level_resize_holds_the_larger_size(wanted, running, allocated, refused, held):
    before = on("a", name="before", resources={"requests": {"cpu": wanted}})
    pod = on("a", resources={"requests": {"cpu": wanted}})
    pod["status"] |= {"resources": {"requests": {"cpu": running}}, "allocatedResources": {"cpu": allocated}}
    pod["status"]["conditions"] += [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}] * refused
    assert build(A, before, pod).pods.all["default/other"].cls.requests["cpu"] == held * 1000


@pytest.mark.parametrize("running", [False, True])
def test_a_host_port_that_a_daemon_set_has_is_blamed_on_it(running):
    agent = owned(on("a", app="agent", host_port=80), "DaemonSet", "agent")
    why = verdict(p(host_port=80), m.daemon_set("agent", host_port=80), [agent] * running)
    assert (why.message, why.object) == ("DaemonSet default/agent has host port 80/TCP", "daemonset/default/agent")
