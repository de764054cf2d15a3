"""Priority decides which pods get the last of a limit."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.cluster.catalogue import Offering
from tests.support import manifests as m
from tests.support.cluster.model import SMALL, replicas
from tests.support.cluster.random_cluster import GPU
from tests.support.planning.plans import TYPES, Scenario, bought, codes, plan_for

LIMITS = [
    {"limits": {"cpu": "8"}},
    {"limits": {"memory": "32Gi"}},
    {"limits": {"nodes": "1"}},
    {"settings": {"hourly-limit": "0.4"}},
]
UP_TO_S8 = m.among(keys.INSTANCE_TYPE, "s2", "s4", "s8")


def placed(plan):
    return Counter(state.pod.metadata.labels["app"] for launch in plan.launches for state in launch.pods)


def test_the_last_gpus_go_to_a_node_that_the_urgent_pod_can_use():
    types = [
        m.instance_type("g1", 4, 16, 1.0, extended={GPU: 1}),
        m.instance_type("g4", 48, 192, 5.7, extended={GPU: 4}),
    ]
    idle, urgent = replicas("idle", 6, requests={GPU: "1"}, priority=-10), replicas("urgent", 1, requests={GPU: "2"})
    plan = plan_for(m.pool(limits={GPU: "4"}), idle, urgent, types=types)
    assert (placed(plan), codes(plan)) == ({"urgent": 1, "idle": 2}, {"LimitReached"})


@pytest.mark.parametrize("limit", LIMITS)
def test_of_pods_that_are_otherwise_alike_the_urgent_come_first(limit):
    pods = [replicas(app, 3, "2", priority=priority) for app, priority in (("a", 0), ("b", 5), ("c", 9))]
    assert placed(plan_for(m.pool("default", UP_TO_S8, **limit), pods)) == {"c": 3, "b": 1}


def test_the_urgent_pod_gets_a_place_in_a_reservation():
    types = [
        replace(t, offerings=(*t.offerings, Offering("za", keys.RESERVED, 1e-4, reservation_size=1)))
        if t.name == "s8"
        else t
        for t in SMALL
    ]
    pool = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.RESERVED, keys.ON_DEMAND))
    urgent = replicas("urgent", 1, "3", priority=9, nodeSelector={keys.CAPACITY_TYPE: keys.RESERVED})
    assert placed(
        plan_for(pool, replicas("idle", 2, "4", nodeSelector={keys.CAPACITY_TYPE: keys.RESERVED}), urgent, types=types)
    ) == {"urgent": 1, "idle": 1}


def test_the_pods_that_an_urgent_pod_requires_are_as_urgent():
    urgent = replicas("urgent", 1, "3", priority=9, affinity=m.near("cache", keys.ZONE))
    pods = [urgent, replicas("cache", 1, "3", priority=-5), replicas("other", 8, "1")]
    assert placed(plan_for(m.pool(limits={"cpu": "8"}), pods)) == {"urgent": 1, "cache": 1, "other": 2}


def test_priorities_cost_nothing_while_the_limit_is_not_reached():
    def pods(priority):
        return [
            replicas("a", 5, "1500m", priority=priority),
            replicas("b", 8, "1"),
            replicas("huge", 1, "99", priority=priority),
        ]

    pool = m.pool(limits={"cpu": "100"})
    assert bought(plan_for(pool, pods(9))) == bought(plan_for(pool, pods(0)))


@pytest.mark.parametrize("seed", range(60))
def test_less_important_pods_cost_the_most_important_no_place(seed):
    random = Random(seed)

    def pods(app, priority):
        zone = random.choice([{}, {}, {keys.ZONE: random.choice(m.ZONES)}])
        return replicas(
            app, random.randint(1, 6), random.choice(("500m", "1", "3", "7")), priority=priority, nodeSelector=zone
        )

    pools = [
        m.pool(name, weight=random.choice((1, 2)), **random.choice(LIMITS)) for name in "pq"[: random.randint(1, 2)]
    ]
    top, others = pods("top", 9), [pods(app, random.choice((-1, 0, 5))) for app in "abc"]
    assert placed(plan_for(pools, top, others))["top"] >= placed(plan_for(pools, top))["top"]


@pytest.mark.parametrize("most", [0.05, 0.1, 0.15, 0.2, 0.35])
def test_no_offering_that_a_claim_allows_passes_the_hourly_limit(most):
    (launch,) = plan_for(m.pool(settings={"hourly-limit": str(most)}), replicas("a", 1), types=TYPES).launches
    assert max(offering.price for _, offering in Scenario().allowed(launch.requirements, launch.labels)) <= most
