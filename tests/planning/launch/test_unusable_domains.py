"""A node for other pods does not add a domain that would block a spread, if another node will do."""

from dataclasses import replace

import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.cluster.model import SMALL, ready_node, replicas
from tests.support.planning.plans import allowed_values, plan_for

CHEAP_IN_ZC = [
    replace(t, offerings=tuple(replace(o, price=o.price * (0.9 if o.zone == "zc" else 1)) for o in t.offerings))
    for t in SMALL
]
POOLS = [
    m.pool("default", m.among(keys.ZONE, "za", "zb")),
    m.pool("batch", template={"taints": [{"key": "batch", "effect": "NoSchedule"}]}),
]


def web(**options):
    return replicas("web", 4, topologySpreadConstraints=[m.spread("web", keys.ZONE, **options)])


def zones_for_a_job(*others, selector=None, **options):
    wanted = {keys.NODE_POOL: "batch"} | (selector or {})
    job = replicas("job", 1, nodeSelector=wanted, tolerations=[{"key": "batch", "operator": "Exists"}], **options)
    plan = plan_for(POOLS, job, others, types=CHEAP_IN_ZC)
    (launch,) = (launch for launch in plan.launches if launch.pool.name == "batch")
    return allowed_values(launch, keys.ZONE)


@pytest.mark.parametrize(
    "spreading", [web(), [ready_node("a", pods=web()[:2]), ready_node("b", zone="zb", pods=web()[2:])]]
)
def test_a_zone_that_spreading_pods_cannot_use_is_left_without_nodes(spreading):
    assert "zc" not in zones_for_a_job(spreading)


@pytest.mark.parametrize(
    "others",
    [
        [],
        web(nodeTaintsPolicy="Honor"),
        web(whenUnsatisfiable="ScheduleAnyway"),
        [web(), ready_node("c", zone="zc", pool="batch")],
    ],
)
def test_the_cheapest_zone_is_used_where_that_changes_no_spread(others):
    assert "zc" in zones_for_a_job(others, cpu="5")


def test_a_pod_that_can_run_only_there_gets_its_node():
    assert zones_for_a_job(web(), selector={keys.ZONE: "zc"}) == ["zc"]


def test_a_pod_whose_own_spread_needs_the_zone_gets_it():
    spread = [m.spread("job", keys.ZONE, minDomains=3)]
    jobs = replicas(
        "job",
        6,
        nodeSelector={keys.NODE_POOL: "batch"},
        tolerations=[{"operator": "Exists"}],
        topologySpreadConstraints=spread,
    )
    assert not [item for item in plan_for(POOLS, jobs, web()).unschedulable if item.pod.name.startswith("job")]
