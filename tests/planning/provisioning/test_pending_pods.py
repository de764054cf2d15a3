"""What is bought for pending pods: types, pools, limits, fallbacks and reasons."""

import json

import pytest

from nodesmith.api import keys
from nodesmith.api.keys import CAPACITY_TYPE, INSTANCE_TYPE, ZONE
from nodesmith.api.reasons import Reason
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r
from tests.support.cluster.model import SMALL, deleting, ready_node, replicas
from tests.support.planning.plans import allowed_values, bought, claims_for, codes, launched, plan_for

WITH_SPOT = tuple(m.instance_type(t, int(t[1:]), 4 * int(t[1:]), p, spot=p / 3) for t, p in m.PRICES.items())
TAINT = {"key": "dedicated", "effect": "NoSchedule"}


def only(*types, name="default", **options):
    return m.pool(name, m.among(INSTANCE_TYPE, *types), **options)


def pools_used(plan):
    return sorted(launch.pool.name for launch in plan.launches)


def at_least(count, key=INSTANCE_TYPE, **options):
    return m.pool("default", {"key": key, "operator": "Exists", "minValues": count}, **options)


@pytest.mark.parametrize(
    ("pods", "types"),
    [
        (replicas("a", 1, "2"), ["s2"]),
        (replicas("a", 1, "2001m"), ["s4"]),
        (replicas("a", 1, memory="20Gi"), ["s8"]),
        (replicas("a", 3, "3"), ["s4", "s8"]),
        (replicas("a", 18, "1"), ["s16", "s2"]),
        (replicas("a", 111, "1m", memory="1Mi"), ["s2", "s2"]),
        (replicas("a", 1, "5") + replicas("b", 1, "3"), ["s8"]),
    ],
)
def test_the_cheapest_nodes_are_bought(pods, types):
    assert bought(plan_for(pods)) == types


def test_a_node_fee_makes_for_fewer_nodes():
    assert bought(plan_for(replicas("a", 3, "3"), m.pool(settings={"node-fee": "0.2"}))) == ["s16"]


@pytest.mark.parametrize(
    "pod",
    [
        m.pod("untried"),
        deleting(replicas("a", 1)[0]),
        replicas("a", 1, owner="DaemonSet"),
        replicas("a", 1, schedulingGates=[{"name": "wait"}]),
        replicas("a", 1)[0] | {"status": replicas("a", 1)[0]["status"] | {"nominatedNodeName": "full"}},
    ],
    ids=["untried", "deleted", "daemon", "gated", "preempting"],
)
def test_pods_that_do_not_count(pod):
    plan = plan_for(pod, ready_node("full", pods=replicas("b", 1, "4")))
    assert (plan.launches, plan.unschedulable) == ([], [])


def test_room_on_a_node_is_used_first():
    plan = plan_for(ready_node("a", pods=replicas("old", 1, "2")), replicas("new", 4, "1"))
    assert (bought(plan), [len(pods) for pods in plan.held.values()]) == (["s2"], [2])


# Pools


@pytest.mark.parametrize(
    ("pools", "used"),
    [
        ([only("s16", name="heavy", weight=10), only("s2", name="light")], ["heavy"]),
        ([only("s16", name="z"), only("s2", name="a")], ["a"]),
        ([only("s2", name="z"), only("s16", name="a")], ["z"]),
        ([only("s2", name="z", settings={"node-fee": "0.1"}), only("s4", name="a")], ["a"]),
        ([m.pool("heavy", weight=10, template={"taints": [TAINT]}), m.pool("light")], ["light"]),
        ([m.pool("heavy", weight=10, template={"startupTaints": [TAINT]}), m.pool("light")], ["heavy"]),
        ([m.pool("heavy", weight=10, limits={"cpu": 1}), m.pool("light")], ["light"]),
        ([m.pool("heavy", weight=10, limits={"cpu": "lots"}), m.pool("light")], ["light"]),
    ],
)
def test_weight_comes_first_and_then_price(pools, used):
    assert pools_used(plan_for(pools, replicas("a", 1))) == used


def test_what_a_heavy_pool_has_no_room_for_goes_to_a_lighter_one():
    pools = only("s2", name="heavy", weight=10, limits={"nodes": 2}), only("s2", name="light")
    assert pools_used(plan_for(pools, replicas("a", 3, "2"))) == ["heavy", "heavy", "light"]


@pytest.mark.parametrize(
    ("limits", "placed"),
    [({"cpu": 10}, 5), ({"memory": "16Gi"}, 2), ({"nodes": 1}, 8), ({"nodes": 0}, 0), ({"cpu": 6, "nodes": 1}, 2)],
)
def test_limits_hold_within_a_batch_and_are_used_up(limits, placed):
    plan = plan_for(m.pool(limits=limits), replicas("a", 12, "2"))
    assert (len(plan.unschedulable), codes(plan)) == (12 - placed, {"LimitReached"})


@pytest.mark.parametrize(
    ("spare", "rules", "types"),
    [
        pytest.param({}, {}, ["s4", "s8"], id="another pool takes the rest"),
        pytest.param({"limits": {"cpu": 100}}, {}, ["s4", "s8"], id="its limit is ample"),
        pytest.param({"limits": {"cpu": 2}}, {}, ["dense"], id="its limit is not"),
        pytest.param({}, {"nodeSelector": {keys.NODE_POOL: "first"}}, ["dense"], id="the pods refuse it"),
    ],
)
def test_more_is_paid_to_stretch_a_limit_only_for_pods_with_nowhere_else_to_go(spare, rules, types):
    pools = m.pool("first", weight=50, limits={"cpu": 4}), m.pool("spare", **spare)
    pods = replicas("a", 6, "500m", memory="7Gi", **rules)
    plan = plan_for(pools, pods, types=(*SMALL, m.instance_type("dense", 4, 64, 2.0)))
    assert (bought(plan), plan.unschedulable) == (types, [])


def test_fallback_types_stay_within_the_limit():
    plan = plan_for(m.pool(limits={"cpu": 10}), replicas("a", 2, host_port=80))
    assert [allowed_values(launch, INSTANCE_TYPE) for launch in plan.launches] == [["s2", "s4", "s8"], ["s2"]]


def test_a_claim_that_has_not_launched_counts_as_its_largest_type():
    pool, pods = m.pool(limits={"cpu": 8}), replicas("a", 1, "2")
    [claim] = claims_for(plan_for(pool, pods))
    more = pool, pods, replicas("b", 1, "2")
    assert bought(plan_for(more, claim)) == []
    assert bought(plan_for(more, launched(claim, SMALL[0], SMALL[0].offerings[0]))) == ["s2"]


def test_a_limit_on_a_device_spares_the_types_without_it():
    types = (*SMALL, m.instance_type("g4", 4, 16, 0.9, extended={r.GPU: 1}))
    pods = replicas("gpu", 2, requests={r.GPU: "1"}), replicas("big", 1, "8")
    plan = plan_for(m.pool(limits={r.GPU: 1}), pods, types=types)
    assert (bought(plan), codes(plan)) == (["g4", "s8"], {"LimitReached"})


# Offerings


def test_spot_is_bought_where_it_is_allowed_with_on_demand_to_fall_back_on():
    [launch] = plan_for(replicas("a", 1), types=WITH_SPOT).launches
    assert (launch.offering.capacity_type, allowed_values(launch, CAPACITY_TYPE)) == ("spot", ["on-demand", "spot"])
    [launch] = plan_for(replicas("a", 1, nodeSelector={CAPACITY_TYPE: "on-demand"}), types=WITH_SPOT).launches
    assert allowed_values(launch, CAPACITY_TYPE) == ["on-demand"]


@pytest.mark.parametrize(("gone", "expected"), [(1, [("s2", "zb")]), (3, [("s4", "za")]), (12, [])])
def test_unavailable_offerings_are_passed_over(gone, expected):
    plan = plan_for(replicas("a", 1), unavailable=[t.key(o) for t in SMALL for o in t.offerings][:gone])
    assert [launch.offering[:2] for launch in plan.launches] == expected
    assert codes(plan) == (set() if expected else {"InsufficientCapacity"})


def test_a_claim_keeps_the_sixty_cheapest_types_that_fit():
    types = tuple(m.instance_type(f"t{n:03}", n, 4 * n, n / 10) for n in range(1, 101))
    [launch] = plan_for(replicas("a", 1, "5"), types=types).launches
    assert allowed_values(launch, INSTANCE_TYPE) == [f"t{n:03}" for n in range(5, 65)]


def test_min_values_keeps_nodes_small_enough_to_have_alternatives():
    plan = plan_for(at_least(3), replicas("a", 16, "1"))
    assert bought(plan) == ["s4"] * 4
    assert {r.min_values for launch in plan.launches for r in launch.requirements if r.key == INSTANCE_TYPE} == {3}


def test_min_values_that_cannot_be_met_fails_the_pod_or_is_lowered():
    manifests = at_least(3), replicas("a", 1, "7")
    assert codes(plan_for(manifests)) == {"MinValues"}
    [claim] = claims_for(plan_for(manifests, policy=Policy(strict_min_values=False)))
    assert claim["metadata"]["annotations"][keys.MIN_VALUES_RELAXED] == "true"
    assert m.among(INSTANCE_TYPE, "s16", "s8", minValues=2) in claim["spec"]["requirements"]


@pytest.mark.parametrize(
    "other",
    [
        m.daemon_set("agent", affinity=m.on_nodes([m.among(INSTANCE_TYPE, "s2", "s8")])),
        replicas("picky", 1, affinity=m.on_nodes([m.among(INSTANCE_TYPE, "s2", "s8")])),
    ],
    ids=["daemon", "pod"],
)
def test_min_values_counts_types_that_only_other_pods_tell_apart(other):
    assert bought(plan_for(at_least(3), replicas("a", 1), other)) == ["s2"]


def test_a_limit_never_lowers_strict_min_values():
    plan = plan_for(at_least(2, limits={"cpu": 8}), replicas("a", 4, host_port=80))
    assert [allowed_values(launch, INSTANCE_TYPE) for launch in plan.launches] == [["s2", "s4"]] * 2
    assert (len(plan.unschedulable), codes(plan)) == (2, {"LimitReached"})


def test_fallback_types_of_one_claim_leave_enough_of_a_limit_for_the_min_values_of_the_next():
    assert bought(plan_for(at_least(2, limits={"cpu": 20}), replicas("a", 5, host_port=80))) == ["s2"] * 5


# Labels of the user's own


@pytest.mark.parametrize(
    ("own", "asked", "value"),
    [
        (m.among("k", "a", "b"), m.among("k", "b", "c"), "b"),
        (m.among("k", "a", "b"), {"key": "k", "operator": "NotIn", "values": ["a"]}, "b"),
        ({"key": "k", "operator": "Exists"}, m.among("k", "anything"), "anything"),
        ({"key": "k", "operator": "NotIn", "values": ["a"]}, m.among("k", "a", "b"), "b"),
        ({"key": "k", "operator": "Gt", "values": ["4"]}, {"key": "k", "operator": "Lt", "values": ["6"]}, "5"),
        ({"key": "k", "operator": "Lte", "values": ["9"]}, {"key": "k", "operator": "Gt", "values": ["8"]}, "9"),
        (m.among("k", "a"), m.among("k", "b"), None),
        (m.among("other", "a"), {"key": "k", "operator": "Exists"}, None),
    ],
)
def test_a_label_that_the_pool_leaves_open_gets_a_value_that_suits_the_pod(own, asked, value):
    plan = plan_for(m.pool("default", own), replicas("a", 1, affinity=m.on_nodes([asked])))
    assert [launch.labels["k"] for launch in plan.launches] == ([value] if value else [])


def test_many_open_labels_do_not_multiply():
    names = [f"k{i}" for i in range(12)]
    pool = m.pool("default", *({"key": name, "operator": "Exists"} for name in names))
    pods = [replicas(name, 1, nodeSelector={name: "yes"}) for name in names]
    both = replicas("both", 1, nodeSelector={"k0": "yes"}, affinity=m.on_nodes([m.among("k1", "yes")]))
    assert not plan_for(pool, pods, both).unschedulable


def test_a_spread_over_an_invented_label_splits_pods_between_pools():
    pools = [
        m.pool("spot", m.among(CAPACITY_TYPE, "spot"), m.among("share", "2", "3", "4", "5")),
        m.pool("steady", m.among(CAPACITY_TYPE, "on-demand"), m.among("share", "1")),
    ]
    plan = plan_for(pools, replicas("a", 10, topologySpreadConstraints=[m.spread("a", "share")]), types=WITH_SPOT)
    shares = sorted((launch.labels["share"], launch.pool.name, len(launch.pods)) for launch in plan.launches)
    assert shares == [("1", "steady", 2), *((share, "spot", 2) for share in "2345")]


# Nodes in flight


def test_a_tight_packing_is_found_again_from_the_claims():
    pods = [replicas(f"a{cpu}", 7, f"{cpu}m") for cpu in (700, 1100, 1900, 2300, 4100)]
    claims = claims_for(plan_for(pods))
    again = plan_for(pods, claims)
    assert (again.launches, sum(map(len, again.held.values()))) == ([], 35)


def test_the_record_of_what_a_claim_is_for_keeps_its_format():
    [claim] = claims_for(plan_for(replicas("a", 2, "1")))
    assert json.loads(claim["metadata"]["annotations"][keys.PLANNED_FOR]) == {"version": 1, "pods": {"6f7aef594c": 2}}


@pytest.mark.parametrize("record", ["", "{", '{"version": 2, "pods": []}', '{"version": 1, "pods": {"x": -1}}'])
def test_a_claim_in_flight_is_room_whatever_its_record(record):
    [claim] = claims_for(plan_for(replicas("a", 1, "1")))
    claim["metadata"]["annotations"][keys.PLANNED_FOR] = record
    assert [len(launch.pods) for launch in plan_for(claim, replicas("a", 3, "1")).launches] == [1]


# Displaced pods


def leaving(*pods, **annotations):
    claim, *rest = ready_node("old", pods=pods)
    return [deleting(model.with_metadata(claim, annotations=annotations)), *rest]


PROTECTED = replicas("a", 1, annotations={keys.DO_NOT_DISRUPT: "true"})


@pytest.mark.parametrize(
    ("manifests", "types"),
    [
        (leaving(replicas("a", 1)), ["s2"]),
        ([leaving(replicas("a", 1)), m.pool(limits={"nodes": 1})], ["s2"]),
        ([leaving(replicas("a", 1, affinity=m.apart_from("a", ZONE))), m.pool("p", m.among(ZONE, "za"))], ["s2"]),
        ([leaving(replicas("a", 1)), ready_node("spare")], []),
        (leaving(m.pod("bare"), replicas("agent", 1, owner="DaemonSet")), []),
        (leaving(PROTECTED), []),
        (leaving(PROTECTED, **{keys.TERMINATION_TIMESTAMP: model.stamp(60)}), ["s2"]),
        (leaving(deleting(replicas("a", 1)[0], 30)), []),
        (leaving(deleting(replicas("a", 1, owner="StatefulSet")[0], 30)), ["s2"]),
        ([leaving(), replicas("a", 1, tolerations=[{"operator": "Exists"}])], ["s2"]),
    ],
)
def test_pods_on_a_node_that_is_leaving_are_demand_if_a_successor_will_come(manifests, types):
    assert bought(plan_for(manifests)) == types


@pytest.mark.parametrize(("seconds", "types"), [(30, []), (600, ["s2"]), (-60, ["s2"])])
def test_a_terminating_pod_is_waited_for_only_briefly(seconds, types):
    node = ready_node("a", pods=[deleting(replicas("old", 1, "4")[0], seconds)])
    assert bought(plan_for(node, replicas("new", 1))) == types


# Reasons


ELSEWHERE = {"nodeClassRef": m.CLASS_REF | {"name": "gone"}}


@pytest.mark.parametrize(
    ("pool", "options", "code", "words"),
    [
        (m.pool(), {"cpu": "17"}, "InsufficientResources", "17 cpu, and no type that it may use has more than 16"),
        (m.pool(), {"cpu": "9E", "memory": "9E"}, "InsufficientResources", "cpu"),
        (m.pool(), {"memory": "1e1002"}, "InsufficientResources", "memory"),
        (m.pool(), {"requests": {r.GPU: "1"}}, "InsufficientResources", r.GPU),
        (m.pool(), {"nodeSelector": {ZONE: "mars"}}, "NodeAffinity", "In [mars]"),
        (m.pool(), {"nodeSelector": {keys.HOSTNAME: "gone"}}, "NodeAffinity", "In [gone]"),
        (m.pool(), {"affinity": m.on_nodes([])}, "NodeAffinity", "no terms"),
        (m.pool(), {"affinity": m.near("absent")}, "PodAffinity", "app In [absent]"),
        (m.pool(), {"affinity": m.near("absent", ZONE)}, "PodAffinity", "app In [absent]"),
        (m.pool(), {"topologySpreadConstraints": [m.spread("odd", "rack")]}, "TopologySpread", "label rack"),
        (m.pool(), {"volumes": r.mounts("absent")}, "VolumeUnusable", "default/absent"),
        (m.pool(), {"resourceClaims": [{"name": "gpu"}]}, "DynamicResources", "default/odd-0"),
        (m.pool(template={"taints": [TAINT]}), {}, "UntoleratedTaint", "dedicated:NoSchedule"),
        (m.pool(limits={"memory": "1Gi"}), {}, "LimitReached", "1Gi memory"),
        (only("absent"), {}, "NoCompatibleInstanceTypes", "nodepool default"),
        (m.pool("default", m.among("k", "a"), m.among("k", "b")), {}, "NoCompatibleInstanceTypes", "nodepool default"),
        (m.pool("default", m.among(keys.HOSTNAME, "a")), {}, "NodePoolInvalid", "requirements[0].key"),
        (m.pool(replicas=2), {}, "NodePoolStatic", "replicas"),
        (deleting(m.pool()), {}, "NodePoolDeleting", "nodepool default"),
        (m.pool(template=ELSEWHERE), {}, "NodeClassNotReady", "KWOKNodeClass gone"),
    ],
)
def test_a_pod_that_fits_nowhere_is_told_why_and_stops_no_other(pool, options, code, words):
    good = m.pool("good", template={"taints": [TAINT | {"key": "good"}]})
    fine = replicas("fine", 1, nodeSelector={keys.NODE_POOL: "good"}, tolerations=[{"key": "good"}])
    plan = plan_for(pool, good, fine, replicas("odd", 1, **options))
    [item] = plan.unschedulable
    assert any(why.code == code and words in why.message and why.object for why in item.reasons), item.reasons
    assert pools_used(plan) == ["good"]


def test_with_no_pool_or_only_a_paused_one_that_is_the_reason():
    assert codes(plan_for(replicas("a", 1), pool=None)) == {"NoNodePool"}
    paused = {"default": Reason("LaunchBackoff", "it failed")}
    assert codes(plan_provisioning(model.build(replicas("a", 1)), Policy(), ObservedState(launch_backoffs=paused))) == {
        "LaunchBackoff"
    }


def test_an_empty_catalogue_is_a_reason_too():
    assert codes(plan_for(replicas("a", 1), types=())) == {"NoCompatibleInstanceTypes"}


def test_a_limit_is_not_blamed_for_what_only_fallback_types_would_use():
    plan = plan_for(m.pool(limits={"cpu": 16}), replicas("a", 1), replicas("odd", 1, affinity=m.near("absent", ZONE)))
    assert codes(plan) == {"PodAffinity"}
