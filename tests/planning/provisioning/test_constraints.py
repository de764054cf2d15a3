"""What is bought for pods that mind where they run, and beside whom."""

from collections import Counter

import pytest

from nodesmith.api.keys import HOSTNAME, INSTANCE_TYPE, ZONE
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.cluster import random_cluster as r
from tests.support.cluster.model import SMALL, ready_node, replicas
from tests.support.planning.plans import allowed_values, bought, claims_for, codes, plan_for

SOFT_TAINT = {"taints": [{"key": "reluctant", "effect": "PreferNoSchedule"}]}


def by_zone(plan, app="a"):
    return Counter(launch.offering.zone for launch in plan.launches for state in launch.pods if app_of(state) == app)


def app_of(state):
    return state.pod.metadata.labels["app"]


def loads(plan):
    return sorted(sorted(map(app_of, launch.pods)) for launch in plan.launches)


def spreading(count, key=ZONE, cpu="100m", pod=None, **options):
    return replicas("a", count, cpu, topologySpreadConstraints=[m.spread("a", key, **options)], **pod or {})


def full_node(zone, app="other"):
    return ready_node(f"in-{zone}", zone=zone, pods=[m.pod(f"{app}-{zone}", "4", app=app)])


# Spread


def test_a_spread_covers_every_zone_that_could_be_bought_and_pins_its_claims():
    plan = plan_for(spreading(3))
    assert sorted(allowed_values(launch, ZONE) for launch in plan.launches) == [["za"], ["zb"], ["zc"]]


@pytest.mark.parametrize(("skew", "nodes"), [(1, 4), (2, 2)])
def test_a_spread_over_hosts_always_counts_an_empty_one(skew, nodes):
    assert bought(plan_for(spreading(4, HOSTNAME, maxSkew=skew))) == ["s2"] * nodes


def test_a_spread_fills_up_the_emptier_zones():
    assert by_zone(plan_for(spreading(2), full_node("za", "a"))) == {"zb": 1, "zc": 1}


def test_a_zone_with_nothing_to_buy_is_left_out_unless_it_has_a_node():
    unavailable = [t.key(o) for t in SMALL for o in t.offerings if o.zone == "zc"]
    assert by_zone(plan_for(spreading(4), unavailable=unavailable)) == {"za": 2, "zb": 2}
    plan = plan_for(spreading(4), full_node("zc"), unavailable=unavailable)
    assert (by_zone(plan), codes(plan)) == ({"za": 1, "zb": 1}, {"TopologySpread", "InsufficientCapacity"})


def test_a_spread_keeps_to_the_zones_that_the_pod_selects():
    pods = spreading(4, pod={"affinity": m.on_nodes([m.among(ZONE, "zb", "zc")])})
    assert by_zone(plan_for(pods, full_node("za"))) == {"zb": 2, "zc": 2}


def test_a_spread_that_wants_more_domains_than_there_are_stops_at_its_skew():
    plan = plan_for(spreading(5, minDomains=4))
    assert (by_zone(plan), codes(plan)) == (dict.fromkeys(m.ZONES, 1), {"TopologySpread"})


def test_a_spread_crosses_pools_of_different_weights():
    pools = m.pool("heavy", m.among(ZONE, "za"), weight=10), m.pool("light")
    launches = plan_for(pools, spreading(3)).launches
    assert {launch.offering.zone: launch.pool.name for launch in launches} == {
        "za": "heavy",
        "zb": "light",
        "zc": "light",
    }


def test_a_limit_is_shared_out_between_the_zones_of_a_spread():
    plan = plan_for(m.pool(limits={"cpu": 12}), spreading(30, cpu="1"))
    assert by_zone(plan) == dict.fromkeys(m.ZONES, 4)


# Affinity


def test_pods_that_avoid_each_other_share_their_nodes_with_others():
    pods = replicas("a", 2, affinity=m.apart_from("a")), replicas("b", 2, host_port=80)
    assert loads(plan_for(pods)) == [["a", "b"]] * 2


def test_anti_affinity_by_zone_is_settled_in_one_batch():
    plan = plan_for(replicas("a", 4, affinity=m.apart_from("a", ZONE)))
    assert (by_zone(plan), codes(plan)) == (dict.fromkeys(m.ZONES, 1), {"PodAntiAffinity"})


def test_a_running_pod_repels_and_attracts():
    repeller = ready_node("n", zone="za", pods=replicas("b", 1, "4", affinity=m.apart_from("a", ZONE)))
    assert "za" not in allowed_values(plan_for(replicas("a", 1), repeller).launches[0], ZONE)
    assert by_zone(plan_for(replicas("a", 1, affinity=m.near("b", ZONE)), full_node("zc", "b"))) == {"zc": 1}


def test_a_pod_is_bought_for_together_with_the_pending_pod_that_it_must_share_a_node_with():
    chain = replicas("a", 1, "2", affinity=m.near("b")), replicas("b", 1, "2", affinity=m.near("c"))
    assert loads(plan_for(chain, replicas("c", 1, "2"))) == [["a", "b", "c"]]


def test_each_cache_gets_a_server_beside_it():
    servers = replicas("a", 3, "1500m", affinity=m.near("b") | m.apart_from("a"))
    assert loads(plan_for(servers, replicas("b", 3, "1", affinity=m.apart_from("b")))) == [["a", "b"]] * 3


@pytest.mark.parametrize("key", [HOSTNAME, ZONE])
def test_a_pending_pod_is_bought_for_where_its_follower_can_join_it(key):
    follower = replicas("a", 1, affinity=m.near("b", key), nodeSelector={ZONE: "zc"})
    plan = plan_for(follower, replicas("b", 1))
    assert (loads(plan), by_zone(plan)) == ([["a", "b"]], {"zc": 1})


def test_a_group_that_wants_one_node_gets_a_large_one():
    assert bought(plan_for(replicas("a", 3, "3", affinity=m.near("a")))) == ["s16"]


def test_a_group_that_wants_one_zone_starts_where_all_of_it_can_go():
    picky = replicas("b", 1, "100m", labels={"app": "a"}, affinity=m.near("a", ZONE), nodeSelector={ZONE: "zc"})
    assert by_zone(plan_for(replicas("a", 1, "1", affinity=m.near("a", ZONE)), picky)) == {"zc": 2}


# Volumes


def test_a_volume_decides_the_zone():
    [launch] = plan_for(replicas("a", 1, volumes=r.mounts("v")), r.bound_volume("v", r.in_zone("zb"))).launches
    assert allowed_values(launch, ZONE) == ["zb"]


def test_a_node_that_can_attach_no_more_is_not_counted_on():
    pods = [[replicas(name, 1, volumes=r.mounts(name)), r.bound_volume(name)] for name in "abc"]
    assert loads(plan_for(pods, ready_node("n"), r.csi_node("n", {r.DRIVERS[0]: 2}))) == [["c"]]


def test_only_one_of_the_pods_that_share_an_exclusive_volume_gets_a_node():
    plan = plan_for(replicas("a", 3, "2", volumes=r.mounts("v")), r.bound_volume("v", mode="ReadWriteOncePod"))
    assert (bought(plan), codes(plan)) == (["s2"], {"VolumeInUse"})


# DaemonSets


@pytest.mark.parametrize(
    ("daemon", "pool", "types"),
    [
        ({}, {}, ["s4"]),
        ({"nodeSelector": {INSTANCE_TYPE: "s4"}}, {}, ["s2"]),
        ({"nodeSelector": {"team": "x"}}, {}, ["s2"]),
        ({"nodeSelector": {"team": "x"}}, {"labels": {"team": "x"}}, ["s4"]),
        ({}, {"template": {"taints": [{"key": "t", "effect": "NoSchedule"}]}}, ["s2"]),
        ({}, {"template": {"startupTaints": [{"key": "t", "effect": "NoSchedule"}]}}, ["s4"]),
        ({}, {"template": SOFT_TAINT}, ["s4"]),
    ],
)
def test_room_is_left_for_the_daemons_that_a_node_will_get(daemon, pool, types):
    pod = replicas("a", 1, "2", tolerations=[{"operator": "Exists"}])
    assert bought(plan_for(pod, m.daemon_set("agent", **daemon), m.pool(**pool))) == types


def test_a_type_whose_daemon_would_crowd_the_pod_out_is_no_fallback():
    daemon = m.daemon_set("agent", "3", nodeSelector={INSTANCE_TYPE: "s4"})
    [launch] = plan_for(replicas("a", 1, "2"), daemon).launches
    assert allowed_values(launch, INSTANCE_TYPE) == ["s16", "s2", "s8"]


@pytest.mark.parametrize(
    ("pod", "types"),
    [
        ({"host_port": 80}, ["s4"]),
        ({"affinity": m.apart_from("agent")}, ["s4"]),
        ({"affinity": m.near("agent")}, ["s2"]),
    ],
)
def test_a_daemon_is_a_neighbour_like_any_other(pod, types):
    daemon = m.daemon_set("agent", host_port=80, nodeSelector={INSTANCE_TYPE: "s2"})
    pods = replicas("a", 1, **pod)
    plan = plan_for(pods, daemon)
    assert bought(plan) == types
    assert not plan_for(pods, daemon, claims_for(plan)).launches


def test_no_fallback_type_brings_a_daemon_that_the_pod_avoids_across_its_zone():
    daemon = m.daemon_set("agent", nodeSelector={INSTANCE_TYPE: "s4"})
    [launch] = plan_for(replicas("a", 1, affinity=m.apart_from("agent", ZONE)), daemon).launches
    assert allowed_values(launch, INSTANCE_TYPE) == ["s16", "s2", "s8"]


def test_a_daemon_that_the_pod_avoids_is_named_as_the_cause():
    assert codes(plan_for(replicas("a", 1, host_port=80), m.daemon_set("agent", host_port=80))) == {"HostPortTaken"}


# Preferences


def prefers_zones(**weights):
    return {"nodeAffinity": {r.PREFERRED: [{"weight": w, "preference": r.in_zone(z)} for z, w in weights.items()]}}


def softly(affinity):
    return {kind: {r.PREFERRED: [{"weight": 1, "podAffinityTerm": t[r.REQUIRED][0]}]} for kind, t in affinity.items()}


@pytest.mark.parametrize(
    ("affinity", "zone"),
    [
        (prefers_zones(zb=1, zc=2), "zc"),
        (prefers_zones(zb=1, mars=2), "zb"),
        (prefers_zones(mars=1), "za"),
        (m.on_nodes([m.among(ZONE, "mars")], [m.among(ZONE, "zc")], [m.among(ZONE, "za")]), "zc"),
        (
            m.on_nodes([m.among(ZONE, "mars")], [m.among(ZONE, "zc")], [m.among(ZONE, "zb")], [m.among(ZONE, "za")]),
            "zc",
        ),
        (softly(m.near("b", ZONE)), "zb"),
        (softly(m.near("b", ZONE)) | prefers_zones(zc=1), "zc"),
        (softly(m.apart_from("b", ZONE)) | prefers_zones(zb=1), "zb"),
        (softly(m.near("absent")), "za"),
    ],
)
def test_preferences_are_given_up_in_order(affinity, zone):
    assert by_zone(plan_for(replicas("a", 1, affinity=affinity), full_node("zb", "b"))) == {zone: 1}


def test_preferences_cost_nodes_unless_the_policy_ignores_them():
    pods = spreading(3, whenUnsatisfiable="ScheduleAnyway")
    assert len(plan_for(pods).launches) == 3
    assert len(plan_for(pods, policy=Policy(respect_preferences=False)).launches) == 1


def test_a_preference_gives_way_to_a_limit():
    plan = plan_for(m.pool(limits={"nodes": 1}), replicas("a", 3, "1", affinity=softly(m.apart_from("a"))))
    assert (bought(plan), plan.unschedulable) == (["s4"], [])


def test_a_pool_with_a_soft_taint_is_the_last_resort():
    pools = m.pool("reluctant", weight=10, template=SOFT_TAINT), m.pool("willing", limits={"cpu": 2})
    plan = plan_for(pools, replicas("a", 2, "2"))
    assert sorted(launch.pool.name for launch in plan.launches) == ["reluctant", "willing"]


def roomy_in(*zones):
    return [ready_node(f"in-{zone}", "s8", zone=zone) for zone in zones]


def test_one_full_zone_gets_a_node_and_the_others_use_the_room_that_they_have():
    full = ready_node("in-zc", "s2", zone="zc", pods=[m.pod("other", "1800m")])
    manifests = [roomy_in("za", "zb"), full, spreading(12, cpu="1")]
    plan = plan_for(manifests)
    assert by_zone(plan) == {"zc": 4}
    assert {node.name: len(pods) for node, pods in plan.held.items()} == {"in-za": 4, "in-zb": 4}
    assert plan_for(manifests, claims_for(plan)).launches == []


@pytest.mark.parametrize("lost", range(3))
def test_a_spread_whose_claim_was_lost_buys_that_one_alone(lost):
    zones = [ready_node(f"in-{zone}", "s2", zone=zone, pods=[m.pod(f"other-{zone}", "1")]) for zone in m.ZONES]
    running = [
        ready_node(f"a-{zone}", "s4", zone=zone, pods=[m.pod(f"a-{zone}", "3", app="a")]) for zone in ("za", "zb")
    ]
    as_large = ready_node("b-zc", "s4", zone="zc", pods=[m.pod("b", "3")])
    manifests = [zones, running, as_large, spreading(3, cpu="3")]
    claims = claims_for(plan_for(manifests))
    assert len(claims) == 3
    del claims[lost]
    assert len(plan_for(manifests, claims).launches) == 1


@pytest.mark.parametrize("alike", range(2, 7))
def test_a_pod_that_is_avoided_keeps_out_of_the_place_of_one_that_is_not(alike):
    pool = m.pool("default", m.among(INSTANCE_TYPE, "s4", "s8"))
    shunning = replicas("c", 1, "700m", affinity=m.apart_from("a"))
    manifests = [pool, replicas("a", 1, "1500m"), replicas("b", alike, "1500m"), shunning]
    claims = claims_for(plan_for(manifests))
    for order in (claims, claims[::-1]):
        assert plan_for(manifests, order).launches == []


def test_a_pod_that_tolerates_a_taint_keeps_out_of_the_place_of_one_that_does_not():
    team = m.pool("team", template={"taints": [{"key": "team", "effect": "NoSchedule"}]}, weight=9)
    tolerant = replicas("a", 1, "3", tolerations=[{"operator": "Exists"}])
    manifests = [m.pool(), team, tolerant, replicas("b", 1, "3")]
    claims = claims_for(plan_for(manifests))
    assert len(claims) == 2
    for order in (claims, claims[::-1]):
        assert plan_for(manifests, order).launches == []
