"""Capacity reservations."""

from dataclasses import replace

from nodesmith.api import keys, kinds
from nodesmith.cluster.catalogue import Offering, OfferingKey
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.controllers.world import World, virtual


def with_reservation(size):
    reserved = Offering(m.ZONES[0], keys.RESERVED, 1e-6, reservation_size=size)
    return [replace(t, offerings=(*t.offerings, reserved)) if t.name == "s2" else t for t in m.small_catalogue()]


def reserved(claims):
    return sum(claim.metadata.labels.get(keys.CAPACITY_TYPE) == keys.RESERVED for claim in claims)


@virtual
async def test_pools_share_its_places_and_the_rest_is_packed_for_its_own_price():
    pools = m.pool("a"), m.pool("b")
    world = World(*pools, m.deployment("web", 22, "1500m"), types=with_reservation(2))
    await world.run(minutes=2)
    assert (reserved(world.claims), len(world.running("web"))) == (2, 22)
    assert world.fleet.count("s2") <= 3
    await world.stays_quiet()


@virtual
async def test_a_full_one_is_the_reason_and_a_freed_place_is_used():
    only = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.RESERVED))
    world = World(only, m.deployment("web", 3, "1500m"), types=with_reservation(2))
    await world.run(minutes=2)
    assert (len(world.claims_ever), len(world.pending())) == (2, 1)
    assert "the reservation of s2 in" in world.events("FailedScheduling")[-1]
    world.delete(kinds.NODE_CLAIM, world.claims[0].name)
    await world.run(minutes=3)
    assert (len(world.claims_ever), len(world.running("web"))) == (3, 2)


@virtual
async def test_consolidation_moves_into_a_place_that_has_come_free():
    world = World(m.deployment("first", 1, "1500m"), types=with_reservation(1))
    await world.run(minutes=2)
    world.apply(m.deployment("second", 1, "1500m"))
    await world.run(minutes=10)
    assert (len(world.claims), reserved(world.claims)) == (2, 1)
    world.scale("first", 0)
    await world.run(minutes=15)
    assert (len(world.claims), reserved(world.claims)) == (1, 1)


def test_a_place_is_planned_once_while_some_spot_is_avoided():
    def reserving(type_):
        return replace(
            type_, offerings=(*type_.offerings, Offering(m.ZONES[0], keys.RESERVED, 1e-6, reservation_size=1))
        )

    only = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.RESERVED))
    pods = map(model.pending, model.replicas("web", 4, "3"))
    cluster = model.build(only, list(pods), types=[reserving(t) for t in m.small_catalogue()[:2]])
    cluster.catalogues.interrupted = frozenset([OfferingKey("s2", m.ZONES[0], keys.SPOT)])
    assert [
        launch.offering.instance_type for launch in plan_provisioning(cluster, Policy(), ObservedState()).launches
    ] == ["s4"]
