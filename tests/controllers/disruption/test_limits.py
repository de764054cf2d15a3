"""Moves in pools that are at their limits."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM
from tests.controllers.disruption.test_rolls import publish
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names, oversized
from tests.support.controllers.world import virtual

CHEAP = m.among(keys.INSTANCE_TYPE, "cheap")
TYPES = (*m.small_catalogue(), m.instance_type("cheap", 16, 64, 0.05))
APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": keys.HOSTNAME, "labelSelector": {"matchLabels": {"app": "web"}}}
        ]
    }
}
AT_THREE_S4 = [{"limits": {"nodes": "3"}}, {"limits": {"cpu": "12"}}, {"settings": {"hourly-limit": "0.57"}}]


async def three_full_nodes(*others, cpu="3", **pool):
    world = Layout(frozen_pool("default", ONLY_S4, **pool), *others, types=TYPES)
    old = await world.add_nodes("s4", "s4", "s4")
    world.apply(m.deployment("web", 3, cpu))
    await world.run(seconds=10)
    return world, set(old)


def most_claims(world):
    live, most = set(), 0
    for _, claim in world.versions(NODE_CLAIM):
        live = live - {claim.name} if claim.deleting else live | {claim.name}
        most = max(most, len(live))
    return most


@pytest.mark.parametrize("limit", AT_THREE_S4)
@virtual
async def test_a_heavy_pool_at_its_limit_stays_full(limit):
    world, old = await three_full_nodes(frozen_pool("overflow", CHEAP), weight=100, **limit)
    await world.thaw()
    await world.settles()
    assert (names(world), world.evictions) == (old, [])


@pytest.mark.parametrize(("limit", "kept"), [("3", True), ("2", True), ("30", True), (None, False)])
@virtual
async def test_only_a_pool_with_a_limit_is_kept_from_a_lighter_pools_room(limit, kept):
    world, old = await three_full_nodes(frozen_pool("overflow", CHEAP), weight=100, limits={"nodes": "3"})
    (spill,) = await world.add_nodes("cheap", pool="overflow")
    await world.place(spill, m.deployment("anchor", 1, annotations=PROTECTED))
    world.edit_pool("default", {"limits": {"nodes": limit}})
    await world.thaw({"nodes": "1"})
    await world.settles()
    assert (len(names(world) & old), "PoolWeight" in world.staying()) == (min(int(limit or 0), 3), kept)


@virtual
async def test_a_heavy_pool_that_cannot_launch_is_not_emptied():
    world, old = await three_full_nodes(frozen_pool("overflow", CHEAP), weight=100)
    world.context.launch_failures.refused(t.key(o) for t in TYPES if t.name == "s4" for o in t.offerings)
    await world.thaw()
    await world.run(minutes=2)
    assert (names(world), world.staying()) == (old, {"PoolWeight"})


@pytest.mark.parametrize("limit", AT_THREE_S4)
@pytest.mark.parametrize("forced", [False, True])
@virtual
async def test_a_pool_at_its_limit_rolls_and_stays_in_its_pool(limit, forced):
    template = {"terminationGracePeriod": "1h"} if forced else {}
    world, old = await three_full_nodes(frozen_pool("overflow", CHEAP), weight=100, template=template, **limit)
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.settles()
    assert (names(world) & old, world.fleet, world.launches, most_claims(world)) == (set(), ["s4"] * 3, 3, 4)


@virtual
async def test_one_move_at_a_time_passes_the_limit():
    world, old = await three_full_nodes(limits={"nodes": "3"})
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.launches)
    world.edit_pool("default", {"disruption": {"budgets": [{"nodes": "3"}]}})
    await world.run(seconds=15)
    assert (world.launches, "LimitReached" in world.staying()) == (1, True)
    await world.settles()
    assert not names(world) & old


@virtual
async def test_a_pool_at_its_limit_shrinks():
    world, _ = await oversized(frozen_pool(limits={"cpu": "16"}))
    await world.settles()
    assert world.fleet == ["s2"]


@virtual
async def test_a_limit_of_nothing_launches_nothing():
    world, old = await three_full_nodes(limits={"cpu": "0"})
    world.drift()
    await world.thaw()
    await world.run(minutes=30)
    assert (names(world), world.launches) == (old, 0)


@virtual
async def test_a_rollback_leaves_no_empty_node_above_the_limit():
    world, old = await three_full_nodes(limits={"nodes": "3"}, after="6h")
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.launches)
    world.edit_pool("default", {"disruption": {"budgets": [{"nodes": "0", "reasons": ["Drifted"]}]}})
    await world.run(minutes=3)
    assert (names(world), len(world.rollbacks)) == (old, 1)


@virtual
async def test_a_heavy_pools_roll_buys_although_a_lighter_pool_has_room():
    world, _ = await three_full_nodes(frozen_pool("overflow", CHEAP), weight=100, limits={"nodes": "3"})
    (spill,) = await world.add_nodes("cheap", pool="overflow")
    await world.place(spill, m.deployment("anchor", 1, annotations=PROTECTED))
    world.edit_pool("default", {"template": {"metadata": {"labels": {"image": "2"}}}})
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.evictions)
    assert world.launches == 1


@virtual
async def test_no_move_spends_the_share_of_a_source_that_may_yet_stay():
    only_s2 = m.among(keys.INSTANCE_TYPE, "s2")
    world = Layout(frozen_pool("default", only_s2, limits={"nodes": "1"}), frozen_pool("other", ONLY_S4))
    (slow,) = await world.add_nodes("s2")
    costly, host = await world.add_nodes("s4", "s4", pool="other")
    await world.place(slow, m.deployment("api", 2, "500m", affinity=APART))
    await world.place(costly, m.deployment("web", 1, "1900m"))
    await world.place(host, m.deployment("anchor", 1, "2800m", annotations=PROTECTED))
    world.apply(m.pdb("api", maxUnavailable=1))
    await world.run(seconds=30)
    world.cluster.kubelets.break_image("pause")  # so that the drain of `slow` stalls, and rolls back
    world.drift()
    world.edit_pool("default", {"disruption": {"budgets": [{"nodes": "1"}]}})
    await world.until(lambda: world.evictions)
    world.edit_pool("other", {"disruption": {"budgets": [{"nodes": "1"}]}})
    await world.until(lambda: world.rollbacks)
    assert [claim.status.node_name for claim in world.claims if claim.pool_name == "default"] == [slow]


@virtual
async def test_a_pool_above_a_lowered_limit_shrinks_to_it():
    world, _ = await oversized(frozen_pool(limits={"cpu": "4"}))
    await world.settles()
    assert world.fleet == ["s2"]


@pytest.mark.parametrize(
    ("own_backlog", "priority", "rolls"),
    [(True, "", True), (False, "system-cluster-critical", False), (False, "", False)],
)
@virtual
async def test_a_backlog_at_the_limit_takes_no_other_workloads_place(own_backlog, priority, rolls):
    world = Layout(frozen_pool("default", ONLY_S4, limits={"nodes": "3"}))
    old = set(await world.add_nodes("s4", "s4", "s4"))
    world.apply(m.deployment("web", 3, "3", **({"priorityClassName": priority} if priority else {})))
    await world.run(seconds=10)
    world.scale("web", 5) if own_backlog else world.apply(m.deployment("queued", 2, "3"))
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.run(minutes=30)
    assert (len(names(world) - old), world.launches, len(world.running("web"))) == (3 * rolls, 3 * rolls, 3)
    assert (len(world.claims), world.rollbacks, "LimitReached" in world.staying()) == (3, [], not rolls)


@virtual
async def test_no_consolidation_buys_a_backlog_a_node_above_the_limit():
    world = Layout(frozen_pool(limits={"nodes": "1"}))
    (big,) = await world.add_nodes("s16")
    await world.place(big, m.deployment("web", 1, "1500m", affinity=APART))
    world.scale("web", 2)
    await world.thaw()
    await world.run(minutes=30)
    assert (names(world), world.launches, world.staying()) == ({big}, 0, {"LimitReached"})


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("annotations", "limit", "claims"), [({}, 12, 3), ({}, 13, 3), (PROTECTED, 12, 4), ({}, 8, 4)])
@virtual
async def test_a_replacement_that_newcomers_took_goes_if_it_is_what_passes_the_limit(
    annotations, limit, claims, restarts
):
    world, old = await three_full_nodes(limits={"cpu": "12"}, after="Never")
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.launches)
    world.apply(m.deployment("late", 1, "3", annotations=annotations))
    if restarts:
        await world.restart()
    world.edit_pool("default", {"limits": {"cpu": str(limit)}})
    await world.run(minutes=30)
    assert (len(world.claims), old <= names(world), len(world.running("web"))) == (claims, True, 3)


@pytest.mark.parametrize("backlogs", [{"web": 9}, {"web": 4}, {"queued": 9, "web": 4}])
@pytest.mark.parametrize("works", [True, False])
@virtual
async def test_a_roll_beside_a_backlog_never_lowers_the_ready_replicas(backlogs, works):
    world, old = await three_full_nodes(limits={"nodes": "3"})
    for name, replicas in backlogs.items():
        world.apply(m.deployment(name, replicas, "3"))
        await world.run(seconds=5)
    publish(world, "new", broken=not works)
    await world.thaw({"nodes": "1"})
    for _ in range(600):
        await world.run(seconds=2)
        assert sum(pod.ready and not pod.deleting for pod in world.running("web")) >= 3
    assert len(names(world) & old) == (0 if works and "queued" not in backlogs else 3)


@virtual
async def test_a_roll_starts_once_the_backlog_has_gone():
    world, old = await three_full_nodes(limits={"nodes": "3"})
    world.apply(m.deployment("queued", 2, "3"))
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.run(minutes=5)
    world.scale("queued", 0)
    await world.run(minutes=5)
    assert not names(world) & old


@virtual
async def test_the_pods_of_a_rollbacks_excess_get_a_node_that_the_limit_allows():
    world = Layout(frozen_pool(limits={"cpu": "10"}, after="Never"))
    for number, node in enumerate(await world.add_nodes("s4", "s4")):
        await world.place(node, m.deployment(f"web-{number}", 1, "3"))
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.launches)
    world.apply(m.deployment("late", 1, "1500m"))
    await world.settles()
    assert (world.fleet, most_claims(world), len(world.rollbacks)) == (["s2", "s4", "s4"], 4, 1)
