"""What a pod's volumes mean for it, and for the pod that would replace it."""

import pytest

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import open_places, plan_provisioning
from nodesmith.scheduling.rules import refusal
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r
from tests.support.planning.plans import codes, plan_for

SCRATCH = [{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": {"storageClassName": "fast"}}}}]
STATIC = r.storage_class("fast", driver="kubernetes.io/no-provisioner")
BY_AGENT = {"pv.kubernetes.io/provisioned-by": "local-volume-provisioner"}


def where(key, *values):
    return {"matchExpressions": [m.among(key, *values)]}


@pytest.mark.parametrize(
    ("terms", "local"),
    [
        ([where(keys.HOSTNAME, "a")], True),
        ([where(keys.HOSTNAME, "short-name")], True),
        ([where("topology.topolvm.io/node", "i-0123")], True),
        ([where("storage.example.com/machine", "a")], True),
        ([where(keys.HOSTNAME, "a", "b")], False),
        ([where(keys.HOSTNAME, "a"), r.in_zone("za")], False),
        ([r.in_zone("za")], False),
        ([], False),
    ],
)
def test_a_lasting_volume_is_local_if_one_host_alone_can_reach_it(terms, local):
    pods = [m.pod("p", volumes=SCRATCH), m.pod("q", volumes=r.mounts("data"))]
    volumes = [r.bound_volume(name, *terms) for name in ("p-v", "data")]
    states = model.build(model.ready_node("a", pods=pods), volumes).pods.all
    assert states["default/q"].volumes.local is local
    assert not states["default/p"].volumes.local


def scratch_user(volumes=SCRATCH):
    return model.replicas("web", 1, volumes=volumes)


def verdicts(cluster, state, nodes="bc"):
    return [why and why.code for why in (refusal(cluster, state, cluster.nodes[name]) for name in nodes)]


@pytest.mark.parametrize("mode", ["WaitForFirstConsumer", "Immediate"])
@pytest.mark.parametrize("claim_is", ["bound", "deleting", "gone"])
def test_a_successor_gets_a_new_ephemeral_volume_wherever_its_class_allows(mode, claim_is):
    volume, claim = r.bound_volume("web-0-v", where(keys.HOSTNAME, "a"), mode="ReadWriteOncePod")
    claims = {"bound": [claim], "deleting": [model.deleting(claim)], "gone": []}[claim_is]
    nodes = (
        model.ready_node("a", pods=scratch_user()),
        model.ready_node("b", zone="zb"),
        model.ready_node("c", zone="zc"),
    )
    cluster = model.build(nodes, volume, claims, r.storage_class("fast", zones=["za", "zb"], mode=mode))
    state = cluster.pods.all["default/web-0"]
    with cluster.pods.successor_of(state.pod) as successor:
        assert verdicts(cluster, state) == verdicts(cluster, successor) == [None, "VolumeTopology"]
    assert len(cluster.nodes["a"].attachments) == 1


@pytest.mark.parametrize(
    ("claim_is_there", "expected"), [(True, [None, "VolumeTopology"]), (False, ["VolumeTopology", None])]
)
def test_a_template_that_names_no_class_goes_by_the_claim_or_else_the_default(claim_is_there, expected):
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    classes = (
        r.storage_class("fast", zones=["zb"]),
        model.with_metadata(r.storage_class("usual", zones=["zc"]), annotations=default),
    )
    pods = scratch_user([{"name": "v", "ephemeral": {}}])
    nodes = model.ready_node("a", pods=pods), model.ready_node("b", zone="zb"), model.ready_node("c", zone="zc")
    cluster = model.build(nodes, [r.volume_claim("web-0-v", storageClassName="fast")] * claim_is_there)
    model.apply(cluster, classes)
    assert verdicts(cluster, cluster.pods.all["default/web-0"]) == expected


def test_a_pod_is_not_moved_if_its_successor_could_get_no_volume():
    cluster = model.build(model.ready_node("a", pods=scratch_user()), model.ready_node("b"), r.bound_volume("web-0-v"))
    assert verdicts(cluster, cluster.pods.all["default/web-0"], "b") == ["VolumeUnusable"]


def test_a_node_with_a_local_scratch_volume_is_consolidated_and_replaced_when_deleted():
    claim, *rest = model.ready_node("a", "s16", pods=scratch_user())
    rest += r.bound_volume("web-0-v", where(keys.HOSTNAME, "a")), r.storage_class("fast")
    assert [move.remove for move in make_plan(model.build(claim, rest), Policy()).moves] == [["a"]]
    assert len(plan_for(model.deleting(claim), rest).launches) == 1


@pytest.mark.parametrize(("owner", "zones"), [("web-0", ["zb"]), ("earlier", [])])
def test_a_pending_pod_is_tied_to_the_ephemeral_volume_that_was_made_for_it(owner, zones):
    volume, claim = r.bound_volume("web-0-v", r.in_zone("zb"))
    plan = plan_for(scratch_user(), volume, model.owned(claim, "Pod", owner), r.storage_class("fast"))
    assert [launch.offering.zone for launch in plan.launches] == zones


def being_provisioned(condition):
    (pod,) = model.replicas("db", 1, "3", volumes=r.mounts("data"))
    pod = model.with_metadata(pod, creationTimestamp=model.stamp(-900))
    pod["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "reason": condition}] * bool(condition)
    claim = r.volume_claim("data", storageClassName="fast")
    chosen = model.with_metadata(claim, annotations={"volume.kubernetes.io/selected-node": "b"})
    nodes = [model.ready_node(name) for name in "ab"]
    for node_claim, _ in nodes:
        node_claim["status"]["conditions"] += model.conditions("Consolidatable")
    return pod, chosen, nodes, r.storage_class("fast"), m.pool(budgets=[{"nodes": "100%"}])


@pytest.mark.parametrize(
    ("condition", "going"), [("Unschedulable", ["a"]), (None, ["a"]), ("SchedulerError", ["a", "b"])]
)
def test_the_node_chosen_for_a_volume_is_held_until_the_scheduler_gives_up(condition, going):
    moves = plan_disruption(model.build(being_provisioned(condition)), Policy(), ObservedState()).moves
    assert sorted(node.name for move in moves for node in move.sources) == going


def test_a_pod_that_waits_for_its_volume_keeps_its_room_and_does_not_back_off():
    cluster = model.build(being_provisioned("Unschedulable"), model.replicas("big", 2, "3500m"))
    plan = plan_provisioning(cluster, Policy(), ObservedState())
    assert [state.pod.name for state in plan.held[cluster.nodes["b"]]] == ["db-0"]
    assert len(plan.launches) == 1
    model.remove(cluster, model.replicas("big", 2))
    assert open_places(cluster, plan_provisioning(cluster, Policy(), ObservedState())) == []


def premade(name, term, annotations=None, phase="Available", **spec):
    volume, _ = r.bound_volume(name, term)
    volume["spec"] |= {"storageClassName": "fast", "claimRef": None} | spec
    return model.with_metadata(volume, annotations=annotations or {}) | {"status": {"phase": phase}}


WANTS_PREMADE = (
    model.replicas("db", 1, volumes=r.mounts("data")),
    r.volume_claim("data", storageClassName="fast"),
    STATIC,
)


@pytest.mark.parametrize(
    ("volume", "zones", "refused"),
    [
        (premade("v", r.in_zone("zc")), ["zc"], set()),
        (premade("v", r.in_zone("zc"), claimRef={"namespace": "default", "name": "data"}), ["zc"], set()),
        (premade("v", r.in_zone("zc"), claimRef={"namespace": "default", "name": "other"}), [], {"VolumeUnusable"}),
        (premade("v", r.in_zone("zc"), phase="Released"), [], {"VolumeUnusable"}),
        (premade("v", r.in_zone("zc"), capacity={"storage": "1Mi"}), [], {"VolumeUnusable"}),
        (premade("v", where(keys.HOSTNAME, "elsewhere")), [], {"VolumeTopology"}),
        (premade("v", where(keys.HOSTNAME, "elsewhere"), BY_AGENT, "Bound"), ["za"], set()),
        ([], ["za"], set()),
    ],
)
def test_a_node_is_bought_for_a_class_without_a_provisioner_only_where_a_volume_can_be_had(volume, zones, refused):
    cluster = model.build(WANTS_PREMADE)
    model.apply(cluster, volume)
    plan = plan_provisioning(cluster, Policy(), ObservedState())
    assert ([launch.offering.zone for launch in plan.launches], codes(plan)) == (zones, refused)


def test_a_successor_needs_a_free_disk_where_an_agent_publishes_them():
    disks = [premade(name, where(keys.HOSTNAME, name), BY_AGENT) for name in "abc"]
    claims = [r.volume_claim(f"web-{n}-v", volumeName=name) for n, name in enumerate("ab")]
    one, two = model.replicas("web", 2, volumes=SCRATCH)
    nodes = [model.ready_node("a", pods=[one]), model.ready_node("b", pods=[two]), model.ready_node("c")]
    cluster = model.build(nodes, model.ready_node("d"), model.ready_node("e", age=60), claims, STATIC)
    model.apply(cluster, disks)
    full = "VolumeAttachLimit"
    assert verdicts(cluster, cluster.pods.all["default/web-0"], "bcde") == [full, None, full, None]
    three = model.replicas("new", 3, volumes=SCRATCH)
    model.remove(cluster, model.ready_node("e"))
    model.apply(cluster, three, [r.volume_claim(f"new-{n}-v", storageClassName="fast") for n in range(3)])
    assert [len(launch.pods) for launch in plan_provisioning(cluster, Policy(), ObservedState()).launches] == [1, 1]


def test_an_inline_ebs_volume_takes_an_attachment():
    inline = [{"name": "v", "awsElasticBlockStore": {"volumeID": "aws://za/vol-1"}}]
    node = (
        model.plain_node("b"),
        r.csi_node("b", {"ebs.csi.aws.com": 1}),
        model.bound(m.pod("old", volumes=inline), "b"),
    )
    cluster = model.build(node, m.pod("p", volumes=r.mounts("data")), r.bound_volume("data", driver="ebs.csi.aws.com"))
    assert verdicts(cluster, cluster.pods.all["default/p"], "b") == ["VolumeAttachLimit"]
