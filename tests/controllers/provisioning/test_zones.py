"""Launches keep away from a zone that is cut off."""

from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.controllers.provisioning.launch_failures import LaunchFailures
from nodesmith.planning.nodes.health import ZoneOutages
from tests.controllers.provisioning.test_launch_failures import HandClock
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.inputs.sources import loaded
from tests.support.sim.simulating import moments, run, scenario


def cut_off(nodes):
    layout = {"name": "n", "count": nodes, "instanceType": "s2", "nodePool": "default", "zone": "za"}
    step = {"at": "5m", "unhealthy": {"zone": "za", "count": "All", "status": "Unknown", "for": "50m"}}
    others = layout | {"name": "other", "count": 3, "zone": "zb"}
    return scenario(step, nodes=[group | {"pods": {"deployment/web": 1}} for group in (layout, others)])


@pytest.mark.parametrize(("nodes", "wasted", "longest"), [(1, 1, 1000), (2, 0, 60)])
def test_pods_of_a_zone_that_is_cut_off_get_nodes_in_another(tmp_path, nodes, wasted, longest):
    pool = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), m.among(keys.ZONE, "za", "zb"), after="Never")
    outcome = run(tmp_path, pool, m.deployment("web", nodes + 3, "1500m"), cut_off(nodes), span="45m")
    assert sum(launch.zone == "za" for launch in moments(outcome, "launch")) == wasted
    assert (outcome.time_pending.longest < longest, outcome.pending_pods) == (True, [])


def node(name, status, initialized=True):
    labels = {keys.ZONE: "za", keys.INITIALIZED: str(initialized).lower()}
    made = model.plain_node(name, labels=labels)
    ready = {"type": "Ready", "status": status, "lastTransitionTime": model.stamp(-60)}
    return made | {"status": made["status"] | {"conditions": [ready]}}


@pytest.mark.parametrize(
    ("nodes", "failed"),
    [
        ([node("a", "Unknown"), node("b", "False")], True),
        ([node("a", "Unknown"), node("b", "Unknown", initialized=False)], True),
        ([node("a", "Unknown")], False),
        ([node("a", "Unknown"), node("b", "Unknown"), node("c", "True")], False),
        ([node("a", "Unknown"), node("b", "False", initialized=False)], False),
        ([node("a", "Unknown"), model.deleting(node("b", "Unknown"))], False),
    ],
)
def test_a_zone_has_failed_when_all_of_several_nodes_have(nodes, failed):
    assert len(ZoneOutages(m.typed(NODE, one) for one in nodes).failures()) == failed


def test_one_ready_node_ends_an_outage():
    nodes = [m.typed(NODE, node(name, "Unknown")) for name in "ab"]
    (outages := ZoneOutages(nodes)).note(nodes[0], m.typed(NODE, node("a", "True")))
    assert not outages.failures()


def test_plan_sees_an_outage_in_the_nodes(tmp_path):
    nodes = (
        model.with_metadata(made, labels={keys.ZONE: f"us-east-1{zone}"}, creationTimestamp=model.stamp(-60))
        for made, zone in ((node("a", "Unknown"), "a"), (node("b", "Unknown"), "a"), (node("c", "True"), "b"))
    )
    catalogues = loaded(tmp_path, *nodes, m.pool("default")).cluster.catalogues
    assert {offering.zone for offering in catalogues.interrupted} == {"us-east-1a"}


def claim(zone, age):
    return m.typed(NODE_CLAIM, model.ready_node("n", zone=zone, age=age)[0])


@pytest.mark.parametrize(
    ("lost", "joined", "avoided"),
    [
        (["za"], [], {"za"}),
        (["za"], [claim("za", 5000), claim("zb", 100)], {"za"}),
        (["za"], [claim("za", 100)], set()),
        (m.ZONES, [], set()),
    ],
)
def test_a_zone_is_avoided_only_if_it_may_be_why_a_node_never_joined(lost, joined, avoided):
    setbacks = LaunchFailures(clock := HandClock())
    for zone in lost:
        setbacks.never_joined(claim(zone, 900), joined)
    clock.moment += timedelta(minutes=59)
    assert {offering.zone for offering in setbacks.recently_interrupted(model.SMALL)} == avoided
    setbacks.joined_in("za")
    assert "za" not in {offering.zone for offering in setbacks.recently_interrupted(model.SMALL)}
