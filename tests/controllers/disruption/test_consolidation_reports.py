"""Karpenter's events and metrics on consolidation and planning."""

import re
from functools import partial

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import EVENT, NODE, POD
from nodesmith.controllers.disruption import controller, reporting
from nodesmith.controllers.runtime.context import Settings
from nodesmith.planning.disruption.effort import SearchLimits
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.policy import Policy
from tests.controllers.hearing import told
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import World, virtual

ON_BOTH = [("Node", "Normal"), ("NodeClaim", "Normal")]
VERDICTS = "karpenter_consolidation_moves_total"
DEVICE = {"resourceClaims": [{"name": "gpu"}]}


async def oversized(policy="WhenEmptyOrUnderutilized", nodes=1, replicas=1, cpu="1", settings=None, **pod):
    pool = frozen_pool()
    pool["spec"]["disruption"]["consolidationPolicy"] = policy
    world = Layout(pool, settings=settings)
    for node in await world.add_nodes(*["s16"] * nodes):
        await world.place(node, m.deployment(f"on-{node}", replicas, cpu, **pod))
    await world.run(minutes=1)
    return world


@pytest.mark.parametrize("policy", ["Balanced", "WhenEmptyOrUnderutilized"])
@virtual
async def test_a_move_names_its_candidate_and_under_balanced_its_score(policy):
    world = await oversized(policy)
    await world.thaw()
    await world.run(minutes=5)
    assert (world.fleet, told(world, "ConsolidationCandidate")) == (["s2"], ON_BOTH)
    assert "1 removed, 1 launched" in world.events("ConsolidationCandidate")[0]
    assert world.metric(VERDICTS, decision="approved", nodepool="default", policy=policy) == 1
    assert told(world, "ConsolidationApproved") == (ON_BOTH if policy == "Balanced" else [])
    # All of the pool's pods are disturbed, for six sevenths of its bill.
    assert world.metric("karpenter_consolidation_score_sum") == pytest.approx(6 / 7 * (policy == "Balanced"))
    assert told(world, "ConsolidationRejected") == []


@virtual
async def test_a_large_move_is_approved_on_the_pool_and_tells_only_some_of_its_nodes(monkeypatch):
    monkeypatch.setattr(reporting, "MOST_CANDIDATE_EVENTS", 2)
    world = await oversized("Balanced", nodes=3)
    await world.thaw()
    await world.run(minutes=5)
    assert told(world, "ConsolidationApproved") == [("NodePool", "Normal")]
    assert (len(told(world, "ConsolidationCandidate")), len(told(world, "DisruptionTerminating"))) == (4, 6)
    plans = "karpenter_voluntary_disruption_decision_evaluation_duration_seconds_count"
    assert world.metric(plans, reason="underutilized", consolidation_type="multi") == 1
    assert world.metric(plans) == world.metric(
        "controller_runtime_reconcile_time_seconds_count", controller="disruption"
    )


@virtual
async def test_a_balanced_refusal_is_counted_once():
    world = await oversized("Balanced", replicas=3, cpu="3")
    await world.thaw()
    await world.run(minutes=40)
    assert (world.metric(VERDICTS, decision="rejected", policy="Balanced"), world.metric(VERDICTS)) == (1, 1)
    assert told(world, "ConsolidationCandidate") == told(world, "ConsolidationRejected") == []


@pytest.mark.parametrize("news", ["annotation", "pod with a device"])
@virtual
async def test_a_move_that_is_called_off_before_it_evicts_is_rejected(news):
    world = await oversized()
    source = world.nodes[0].name
    await world.thaw()
    await world.until(lambda: world.marked)
    if news == "annotation":
        world.patch(NODE, source, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})
    else:
        world.apply(m.deployment("late", 1, nodeName=source, **DEVICE))
    await world.run(minutes=1)
    assert (told(world, "ConsolidationRejected"), world.evictions) == (ON_BOTH, [])
    assert re.search("do-not-disrupt|has landed", world.events("ConsolidationRejected")[0])
    assert world.metric("karpenter_voluntary_disruption_failed_validations_total", consolidation_type="single") == 1


@pytest.mark.parametrize("drifted", [False, True])
@virtual
async def test_a_pod_with_a_device_is_not_moved_even_where_nodes_are_bought_for_such_pods(drifted):
    world = await oversized(settings=Settings(policy=Policy(ignore_dra_requests=False)), **DEVICE)
    if drifted:
        world.drift()
    await world.thaw()
    await world.run(minutes=10)
    assert (world.fleet, world.evictions, world.staying()) == (["s16"], [], {"DynamicResources"})
    assert told(world, "ConsolidationRejected") == []


@virtual
async def test_a_closed_budget_is_told_on_the_pool_and_seldom_again():
    world = await oversized()
    await world.run(minutes=60)
    server = world.cluster.server
    events = [server.body(EVENT, key) for key in server.all(EVENT)]
    (event,) = [e for e in events if (e["reason"], e["involvedObject"]["kind"]) == ("DisruptionBlocked", "NodePool")]
    assert (event["type"], event["count"]) == ("Normal", 2)
    assert "budgets[0] allows no Underutilized nodes to go" in event["message"]


@virtual
async def test_a_search_that_is_cut_short_counts_as_a_timeout(monkeypatch):
    timeouts = "karpenter_voluntary_disruption_consolidation_timeouts_total"
    world = await oversized()
    assert world.metric(timeouts) == 0
    monkeypatch.setattr(controller, "plan_disruption", partial(plan_disruption, limits=SearchLimits(proofs=0)))
    await world.thaw()
    await world.until(lambda: world.metric(timeouts, consolidation_type="single"), seconds=60)
    monkeypatch.undo()
    await world.run(minutes=5)
    assert (world.fleet, world.metric(timeouts)) == (["s2"], 1)


@virtual
async def test_the_queue_holds_the_pods_that_have_no_place_and_the_pool_has_its_cost():
    world = World(m.deployment("web", 3, "1"), m.deployment("huge", 2, "999"))
    await world.run(seconds=0.5)
    assert world.metric("karpenter_scheduler_queue_depth", controller="provisioner") == 5
    await world.run(seconds=10)
    assert (world.metric("karpenter_scheduler_queue_depth"), len(world.cluster.all(POD))) == (2, 5)
    offerings = {t.key(o): o.price for t in m.small_catalogue() for o in t.offerings}
    bill = sum(offerings[machine.offering] for machine in world.instances)
    assert world.metric("karpenter_nodepools_cost_total", nodepool="default") == pytest.approx(bill) != 0
