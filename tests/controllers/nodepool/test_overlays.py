"""NodeOverlays."""

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.overlay import NodeOverlaySpec, overlay_problems
from nodesmith.cluster.model import Change
from nodesmith.planning.launch.launches import FallbackLimits
from tests.support import manifests as m
from tests.support.cluster.model import build
from tests.support.controllers.gates import GATED
from tests.support.controllers.world import World, virtual

FPGA = "example.com/fpga"


def of_type(*names):
    return m.among(keys.INSTANCE_TYPE, *names)


def prices(*overlays, pool="default"):
    cluster = build(m.pool(), m.pool("other", labels={"team": "a"}))
    changes = (Change(kinds.NODE_OVERLAY, o["metadata"]["name"], m.typed(kinds.NODE_OVERLAY, o)) for o in overlays)
    cluster.catch_up(changes, cluster.now)
    table = cluster.catalogues.table(cluster.pools[pool].class_ref, pool)
    changed = {type_.name: offering.price for type_, offering in table.rows if offering.list_price is not None}
    return changed, {name: why.code for name, why in cluster.overlays.faults.items()}


@pytest.mark.parametrize(
    ("spec", "price"),
    [
        ({"price": "0.5"}, 0.5),
        ({"price": "0"}, 0),
        ({"price_adjustment": "+1"}, 3),
        ({"price_adjustment": "-0.5"}, 1.5),
        ({"price_adjustment": "-5"}, 0),
        ({"price_adjustment": "-25%"}, 1.5),
        ({"price_adjustment": "+150%"}, 5),
    ],
)
def test_a_price_of_two(spec, price):
    assert NodeOverlaySpec(**spec).priced(2) == price


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"price": "-1"}, "spec.price"),
        ({"price": "nan"}, "spec.price"),
        ({"priceAdjustment": "10%"}, "spec.priceAdjustment"),
        ({"priceAdjustment": "-150%"}, "spec.priceAdjustment"),
        ({"price": "1", "priceAdjustment": "+1"}, "spec.priceAdjustment"),
        ({"capacity": {"cpu": "1"}}, "spec.capacity[cpu]"),
        ({"capacity": {FPGA: "-1"}}, f"spec.capacity[{FPGA}]"),
        ({"requirements": [{"key": "a", "operator": "NotIn"}]}, "spec.requirements[0].values"),
    ],
)
def test_a_mistake_is_named(spec, field):
    (problem,) = overlay_problems(m.typed(kinds.NODE_OVERLAY, m.overlay("o", **spec)))
    assert problem.startswith(f"{field}: ")


@pytest.mark.parametrize(("change", "price"), [("+.5", 0.69), ("-.09", 0.1), ("+.5%", 0.19095)])
def test_a_change_needs_no_digit_before_its_point(change, price):
    assert prices(m.overlay("o", of_type("s4"), priceAdjustment=change)) == ({"s4": pytest.approx(price)}, {})


def test_the_heaviest_wins_and_nothing_is_stacked():
    light = m.overlay("light", of_type("s2", "s4"), price="9")
    heavy = m.overlay("heavy", of_type("s4"), priceAdjustment="+1", weight=5)
    assert prices(light, heavy) == ({"s2": 9, "s4": m.PRICES["s4"] + 1}, {})


def test_of_two_that_clash_the_first_by_name_is_dropped_whole():
    a, b = m.overlay("a", of_type("s2", "s4"), price="7"), m.overlay("b", of_type("s4"), price="8")
    c = m.overlay("c", of_type("s4"), capacity={FPGA: "1"})
    assert prices(a, b, c, m.overlay("d", price="x")) == ({"s4": 8}, {"a": "Conflict", "d": "RuntimeValidation"})


@pytest.mark.parametrize("selects", [m.among(keys.NODE_POOL, "other"), m.among("team", "a")])
def test_it_can_be_for_one_pool(selects):
    overlay = m.overlay("o", of_type("s2"), selects, price="3")
    assert (prices(overlay)[0], prices(overlay, pool="other")[0]) == ({}, {"s2": 3})


@virtual
async def test_launches_and_consolidation_go_by_its_price():
    world = World(m.deployment("web", 1, "1"), m.overlay("costly", of_type("s2"), price="5"), settings=GATED)
    await world.run(minutes=3)
    assert world.fleet == ["s4"]
    assert world.cluster.get(kinds.NODE_OVERLAY, "costly").status.is_true("Ready")
    await world.stays_quiet()
    world.apply(m.overlay("deal", of_type("s16"), priceAdjustment="-99%"))
    await world.run(minutes=10)
    assert world.fleet == ["s16"]
    assert world.claims[0].metadata.annotations[keys.PRICE_OVERLAID] == "true"
    await world.stays_quiet()


@virtual
async def test_a_free_node_is_launched_beside_one_that_is_not():
    pods = m.deployment("small", 1, "1", host_port=80), m.deployment("large", 1, "3", host_port=80)
    world = World(*pods, m.overlay("free", of_type("s2"), price="0"), settings=GATED)
    await world.run(minutes=3)
    assert world.fleet == ["s2", "s4"]


def test_free_replacements_may_fall_back_only_to_what_still_saves():
    assert 0.09 < FallbackLimits(0.2).share(0, 0, 2).below < 0.1


@virtual
async def test_without_the_gate_it_is_not_read():
    world = World(m.deployment("web", 1, "1"), m.overlay("costly", of_type("s2"), price="5"))
    await world.run(minutes=3)
    assert world.fleet == ["s2"]


@virtual
async def test_added_capacity_gets_waiting_pods_their_nodes_once():
    world = World(m.deployment("web", 3, requests={FPGA: "1"}), settings=GATED)
    await world.run(minutes=2)
    assert not world.claims_ever
    zone = m.among(keys.ZONE, m.ZONES[1])
    world.apply(m.overlay("cards", of_type("s4"), zone, capacity={FPGA: "2"}))
    await world.run(minutes=3)
    assert (world.fleet, len(world.claims_ever), len(world.running("web"))) == (["s4", "s4"], 2, 3)
    assert {node.metadata.labels[keys.ZONE] for node in world.nodes} == {m.ZONES[1]}


@virtual
async def test_a_conflict_is_in_the_status_until_it_is_mended():
    world = World(m.overlay("a", price="1"), m.overlay("b", price="2"), settings=GATED)
    await world.run(seconds=30)
    verdict = world.cluster.get(kinds.NODE_OVERLAY, "a").status.condition("ValidationSucceeded")
    assert (verdict.status, verdict.reason, "nodeoverlay b" in verdict.message) == ("False", "Conflict", True)
    world.patch(kinds.NODE_OVERLAY, "b", {"spec": {"weight": 2}})
    await world.run(seconds=30)
    assert world.cluster.get(kinds.NODE_OVERLAY, "a").status.is_true("Ready")


@virtual
async def test_a_label_that_plans_do_not_know_changes_no_price_after_the_launch():
    pool = m.pool("default", m.among("team", "a"))
    overlay = m.overlay("o", m.among("team", "a"), of_type("s2"), price="9")
    world = World(pool, m.deployment("web", 4, "1"), overlay, settings=GATED)
    await world.run(minutes=3)
    world.scale("web", 1)
    await world.run(minutes=10)
    assert (world.fleet, world.events("DisruptionRolledBack")) == (["s2"], [])
    assert world.cloud.hourly_cost == m.PRICES["s2"]


@virtual
async def test_one_pools_huge_pages_shrink_no_other_pools_nodes():
    pools = m.pool("paged", of_type("s2"), labels={"paged": "yes"}), m.pool("plain", of_type("s2"))
    overlay = m.overlay("o", m.among("paged", "yes"), capacity={"hugepages-2Mi": "4Gi"})
    world = World(*pools, overlay, m.deployment("db", 1, requests={"hugepages-2Mi": "1Gi"}), settings=GATED)
    await world.run(minutes=3)
    world.apply(m.deployment("web", 1, memory="6Gi"))
    await world.run(minutes=3)
    assert (len(world.running("db")), len(world.running("web"))) == (1, 1)
