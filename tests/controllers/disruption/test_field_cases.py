"""Faults that users of other autoscalers reported, in consolidation, drift and budgets."""

from datetime import UTC, datetime

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.providers.port import InsufficientCapacity
from nodesmith.sim.cluster.context import Timings
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

ONLY_S4 = m.among(keys.INSTANCE_TYPE, "s4")


def most_deleting_at_once(world):
    deleting, most = set(), 0
    for _, change in world.changes:
        if change.kind is NODE_CLAIM and change.new is not None and change.new.deleting:
            deleting.add(change.new.status.node_name)
        elif change.kind is NODE and change.new is None:
            deleting.discard(change.old.name)
        most = max(most, len(deleting & {node.name for _, node in world.versions(NODE)}))
        if change.kind is NODE_CLAIM and change.new is None:
            deleting.discard(change.old.status.node_name)
    return most


@virtual
async def test_a_hostname_spread_does_not_make_scale_down_oscillate():
    world = Layout(frozen_pool("default", ONLY_S4), timings=Timings(termination=60))
    await world.add_nodes("s4", "s4", "s4")
    world.apply(m.deployment("beacon", 3, "500m", topologySpreadConstraints=[m.spread("beacon", keys.HOSTNAME)]))
    await world.thaw()
    await world.settles()
    assert world.launches == 0
    assert len(world.running("beacon")) == 3


@virtual
async def test_one_large_node_becomes_two_smaller_ones():
    world = Layout()
    (big,) = await world.add_nodes("s16")
    await world.place(big, m.deployment("loom", 3, "3"))
    await world.thaw()
    await world.until(lambda: world.evictions)
    assert [node.initialized for node in world.nodes] == [True] * 3
    await world.settles()
    assert world.fleet == ["s4", "s8"]
    assert (world.launches, len(world.evictions)) == (2, 3)


@virtual
async def test_a_zero_budget_for_one_reason_blocks_no_other():
    world = Layout(frozen_pool("default", ONLY_S4), timings=Timings(termination=20))
    nodes = await world.add_nodes(*["s4"] * 5)
    for number, node in enumerate(nodes[:2]):
        await world.place(node, m.deployment(f"app-{number}", 1, "500m"))
    await world.thaw(
        {"nodes": "3"}, {"nodes": "1", "reasons": ["Empty", "Drifted"]}, {"nodes": "0", "reasons": ["Underutilized"]}
    )
    await world.settles()
    assert sorted(node.name for node in world.nodes) == sorted(nodes[:2])
    assert most_deleting_at_once(world) == 1
    assert not world.evictions
    blamed_on_zero = [message for message in world.events("DisruptionBlocked") if "budgets[2]" in message]
    assert blamed_on_zero
    assert all("allows no Underutilized nodes" in message for message in blamed_on_zero)


@virtual
async def test_the_reported_allowance_follows_the_schedule():
    budgets = [{"nodes": "2"}, {"nodes": "0", "schedule": "0 9 * * mon-fri", "duration": "6h"}]
    job = m.workload("Job", "batch", "4", {"parallelism": 4, "completions": 4}, restartPolicy="Never")
    job["apiVersion"] = "batch/v1"
    job["spec"]["template"]["metadata"]["annotations"] = {"nodesmith.dev/run-time": "19m30s"}
    tuesday = datetime(2026, 1, 6, 8, 50, tzinfo=UTC)
    world = Layout(m.pool("default", ONLY_S4, budgets=budgets), job, start=tuesday, timings=Timings(termination=20))

    def allowances():
        reasons = ("Empty", "Underutilized", "Drifted")
        return [world.metric("karpenter_nodepools_allowed_disruptions", reason=reason) for reason in reasons]

    await world.run(minutes=9)
    assert allowances() == [2, 2, 2]
    await world.run(minutes=1)
    for _ in range(359):  # 09:01 to 14:59
        await world.run(minutes=1)
        assert allowances() == [0, 0, 0]
        assert [made.deleting for made in world.claims] == [False] * 4
    await world.run(minutes=11)
    assert not world.nodes
    assert most_deleting_at_once(world) == 2


@virtual
async def test_a_pool_whose_launches_fail_starves_no_other():
    world = Layout(frozen_pool("elder", ONLY_S4), frozen_pool("younger", ONLY_S4))
    old = {}
    for pool in ("elder", "younger"):
        old[pool] = await world.add_nodes("s4", "s4", pool=pool)
        world.apply(m.deployment(pool, 2, "3", nodeSelector={keys.NODE_POOL: pool}))
    await world.thaw({"nodes": "1"})
    launch = world.cloud.launch

    async def refuse_elder(claim, node_class, avoid):
        if claim.pool_name == "elder":
            raise InsufficientCapacity("none left")
        return await launch(claim, node_class, avoid)

    world.cloud.launch = refuse_elder
    world.drift("elder")
    await world.run(seconds=60)
    world.drift("younger")
    await world.run(minutes=14)
    assert {node.name for node in world.nodes}.isdisjoint(old["younger"])
    assert len(world.running("younger")) == 2
    await world.run(minutes=15)
    assert [pod.metadata.labels["app"] for pod in world.evictions] == ["younger"] * 2
    assert 2 <= sum(name.startswith("elder-") for name in world.claims_ever) - 2 <= 20
