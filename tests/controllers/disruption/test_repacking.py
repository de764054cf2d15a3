"""Many nodes into many, with each pod steered to where it was packed."""

from collections import Counter

import pytest

from nodesmith.api import keys
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER
from nodesmith.planning.disruption.methods import variations
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

# The lopsided types are the bargains, but only for the pods that suit them.
TYPES = [
    m.instance_type("even", 4, 16, 0.40),
    m.instance_type("cores", 16, 16, 0.50),
    m.instance_type("memory", 4, 64, 0.50),
]


async def mismatched(*manifests, **options):
    """Eight nodes, each with two pods that want cores and two that want memory."""
    world = Layout(*manifests, types=TYPES, **options)
    for number, node in enumerate(await world.add_nodes(*["even"] * 8), start=1):
        await world.place(node, m.deployment("busy", 2 * number, "1", memory="1Gi"))
        await world.place(node, m.deployment("cache", 2 * number, "250m", memory="4Gi"))
    await world.run(minutes=1)
    return world


def steered(world):
    return [line for line in world.logs if line["event"] == "disrupting nodes" and line["steered"]]


@pytest.mark.parametrize("scheduler", ["default", "most-allocated", "adversary"])
@virtual
async def test_each_pod_lands_where_it_was_packed_and_moves_once(scheduler):
    world = await mismatched(scheduler=scheduler)
    await world.thaw()
    await world.settles()
    assert (world.fleet, world.launches, len(world.evictions)) == (["cores", "memory"], 2, 32)
    assert (len(steered(world)), world.rollbacks) == (1, [])


@virtual
async def test_a_scheduler_that_ignores_fences_strands_no_pod():
    world = await mismatched(scheduler="heedless")
    await world.thaw()
    await world.until(lambda: world.rollbacks)
    await world.run(minutes=2)
    assert (world.launches, world.pending(), world.checkers.finish()) == (2, [], [])


@virtual
async def test_a_pdb_paces_the_waves():
    world = await mismatched(m.pdb("busy", maxUnavailable=1))
    await world.thaw()
    await world.settles()
    times = [second for second, pod in world.evicted if pod.metadata.labels["app"] == "busy"]
    assert (world.fleet, len(times), world.rollbacks) == (["cores", "memory"], 16, [])
    assert times[-1] - times[0] >= 15 * 5  # each successor takes 5 s to be Ready


@pytest.mark.parametrize(
    "pod",
    [
        {"tolerations": [{"key": keys.FENCE, "operator": "Exists"}]},
        {"affinity": m.near("cache", keys.ZONE)},
    ],
)
@virtual
async def test_pods_that_a_fence_cannot_be_trusted_with_are_not_steered(pod):
    world = Layout(types=TYPES)
    for number, node in enumerate(await world.add_nodes(*["even"] * 8), start=1):
        await world.place(node, m.deployment("cache", 2 * number, "250m", memory="4Gi"))
        await world.place(node, m.deployment("busy", 2 * number, "1", memory="1Gi", **pod))
    await world.thaw()
    await world.run(minutes=10)
    assert (steered(world), world.checkers.finish()) == ([], [])


@virtual
async def test_a_spread_that_a_scale_down_has_left_uneven_is_mended_on_the_way():
    types = [m.instance_type("small", 2, 8, 0.2), m.instance_type("large", 8, 32, 0.4)]
    world = Layout(types=types)
    nodes = {zone: await world.add_nodes(*["small"] * 4, zone=zone) for zone in m.ZONES}
    for number, node in enumerate(nodes["za"][:3]):
        await world.place(node, m.deployment(f"other-{number}", 1, "900m", labels={"app": "web"}))
    world.apply(m.deployment("web", 21, "900m", topologySpreadConstraints=[m.spread("web", keys.ZONE)]))
    await world.run(seconds=5)
    for number in range(3):
        world.scale(f"other-{number}", 0)
    await world.thaw()

    def by_zone():
        zones = {node.name: node.metadata.labels[keys.ZONE] for node in world.nodes}
        return sorted(Counter(zones[pod.spec.node_name] for pod in world.running("web")).values())

    assert by_zone() == [5, 8, 8]
    await world.settles()
    assert (len(steered(world)), world.rollbacks, world.fleet, by_zone()) == (1, [], ["large"] * 3, [7, 7, 7])


@virtual
async def test_a_restart_in_mid_repacking_leaves_no_fence_and_no_pod_waiting():
    world = await mismatched(m.pdb("busy", maxUnavailable=1))
    await world.thaw()
    await world.until(lambda: len(world.evictions) > 3)
    await world.restart(down_seconds=5)
    await world.settles()
    assert world.cloud.hourly_cost < 8 * 0.40


@pytest.mark.parametrize("price", ["0", "0.01"])
@virtual
async def test_it_waits_for_the_rest_of_a_scale_down_to_be_consolidatable(price):
    world = await mismatched(frozen_pool(settings={"eviction-price": price}))
    for node in world.nodes[3:]:
        await world.place(node.name, m.deployment(f"late-{node.name}", 1, "1m", memory="1Mi"))
        world.scale(f"late-{node.name}", 0)
    await world.thaw()
    await world.settles()
    assert max(Counter(pod.metadata.labels["app"] for pod in world.evictions).values()) == 16
    assert len(steered(world)[0]["nodes"]) == 8


@virtual
async def test_nodes_that_are_always_about_to_be_consolidatable_hold_the_others_up_for_a_minute_at_most():
    world = await mismatched()
    busy, began = [node.name for node in world.nodes[3:]], world.seconds
    while not world.marked:
        for node in busy:
            await world.place(node, m.deployment(f"late-{node}", 1, "1m", memory="1Mi"))
            world.scale(f"late-{node}", 0)
        await world.thaw()
        assert world.seconds < began + 120
    assert world.seconds > began + 60


@pytest.mark.parametrize(("price", "fleet"), [("0.01", ["cores", "memory"]), ("0", ["cores", "thrifty"])])
@virtual
async def test_repacked_pods_move_again_for_a_small_saving_only_if_evictions_are_free(price, fleet):
    world = await mismatched(frozen_pool(settings={"eviction-price": price}))
    await world.thaw()
    await world.run(minutes=5)
    assert world.fleet == ["cores", "memory"]
    world.cloud.types = [*TYPES, m.instance_type("thrifty", 4, 64, 0.49)]
    await world.settles()
    assert (world.fleet, "NotYetWorthMoving" in world.staying()) == (fleet, price != "0")


@virtual
async def test_a_repacked_node_is_judged_like_any_other_once_its_pods_have_shrunk():
    world = await mismatched(frozen_pool(settings=m.EVERY_SAVING))
    await world.thaw()
    await world.run(minutes=5)
    world.cloud.types = [*TYPES, m.instance_type("fewer-cores", 12, 16, 0.35)]
    smaller = m.deployment("busy", 16, "600m", memory="1Gi")
    smaller["spec"]["strategy"] = {"type": "Recreate"}
    world.apply(smaller)
    await world.settles()
    assert world.fleet == ["fewer-cores", "memory"]


async def thinly_spread(*others):
    """21 pods on seven nodes. Buying the best value first would give a c10 and a c14, for $2.20."""
    sizes = {4: 0.40, 6: 0.57, 10: 0.90, 14: 1.30}
    types = [m.instance_type(f"c{cpu}", cpu, 4 * cpu, price) for cpu, price in sizes.items()]
    pools = frozen_pool(settings=m.EVERY_SAVING), frozen_pool("other")
    world = Layout(*pools, types=[*types, m.instance_type("costly", 1, 1, 100)])
    for number, node in enumerate(await world.add_nodes(*["c4"] * 7), start=1):
        await world.place(node, m.deployment("web", 3 * number, "990m", nodeSelector={keys.NODE_POOL: "default"}))
    for node in await world.add_nodes(*others, pool="other"):
        await world.place(node, m.deployment("fixed", 1, "1", nodeSelector={keys.INSTANCE_TYPE: "costly"}))
    await world.run(minutes=1)
    return world


@pytest.mark.parametrize(
    ("others", "fleet", "evictions"),
    [((), ["c10", "c6", "c6"], 21), (("costly",), ["c10", "c4", "c4", "c4", "costly"], 12)],
)
@virtual
async def test_the_new_nodes_are_chosen_together_if_they_matter_to_the_bill(others, fleet, evictions):
    world = await thinly_spread(*others)
    await world.thaw()
    await world.settles()
    assert (world.fleet, len(world.evictions), world.rollbacks) == (fleet, evictions, [])


@virtual
async def test_a_cheaper_choice_of_nodes_that_has_no_proof_gives_way_to_one_that_has(monkeypatch):
    prove = variations.prove
    monkeypatch.setattr(
        variations, "prove", lambda planning, own: NO_SAFE_ORDER if len(own.launches) > 2 else prove(planning, own)
    )
    world = await thinly_spread()
    await world.thaw()
    await world.settles()
    assert (world.fleet, len(world.evictions), world.rollbacks) == (["c10", "c14"], 21, [])
