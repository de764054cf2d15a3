"""Each rule about a gated feature is tripped by a controller that breaks it, and not by the real one."""

import asyncio
import re
from dataclasses import replace

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.catalogue import Offering
from nodesmith.sim.observer import CONTROLLER, USER
from tests.support import manifests as m
from tests.support.controllers.gates import GATED
from tests.support.sim.checked import violations

CASES = []
RESERVED = m.among(keys.CAPACITY_TYPE, keys.RESERVED)
PLACE = Offering(m.ZONES[0], keys.RESERVED, 1e-4, reservation_size=1)
STATIC = (m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"), replicas=2, limits={"nodes": 3}),)
SMALL = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"))
WEB = (SMALL, m.deployment("web", 3, "1500m"))
SPARE = (SMALL, m.stored_template("spare", "1500m"), m.buffer("spare", replicas=1))


def trips(pattern, manifests, **options):
    def register(rogue):
        CASES.append(pytest.param(pattern, manifests, {"settings": GATED} | options, rogue, id=rogue.__name__))
        return rogue

    return register


def reserving(offering=PLACE):
    return [replace(t, offerings=(*t.offerings, offering)) if t.name == "s2" else t for t in m.small_catalogue()]


async def sicken(checked, nodes, minutes):
    for claim in checked.claims[:nodes]:
        checked.cluster.nodes.set_unhealthy(claim.status.node_name, "Ready", "False")
    await asyncio.sleep(60 * minutes)


@trips("Books once: .* has 3 nodes for 2 replicas", STATIC)
async def buys_beyond_the_replicas(checked):
    checked.buy()


@trips("Books once: .* the gate StaticCapacity is off", STATIC, settings=None)
async def fills_a_static_pool_without_the_gate(checked):
    checked.buy()


@trips("Safe: .* static nodepool default has 4 nodes; its limit is 3", STATIC)
async def replaces_a_node_that_is_still_there_at_the_limit(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    checked.buy()
    checked.buy("s2", {keys.REPLACES: "m1"})


@trips("Safe: .* was deleted in working order", STATIC)
async def scales_down_too_far(checked):
    checked.cluster.scale("default", 1, kinds.NODE_POOL)
    for claim in checked.claims:
        checked.delete(kinds.NODE_CLAIM, claim)


@trips("Safe: .* was deleted in working order", STATIC)
async def scales_down_a_protected_node(checked):
    protected = {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}}
    checked.server.patch(kinds.NODE, checked.claims[0].status.node_name, protected, USER)
    await asyncio.sleep(120)
    checked.cluster.scale("default", 1, kinds.NODE_POOL)
    checked.delete(kinds.NODE_CLAIM, checked.claims[0])


@trips("Safe: .* belongs to a static pool, and was chosen for consolidation", STATIC)
async def consolidates_a_static_node(checked):
    checked.mark(checked.claims[0], "Empty")


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_static_pool_that_stays_off_its_size_is_stuck(replicas):
    async def story(checked):
        await checked.take_over()
        checked.cluster.scale("default", replicas, kinds.NODE_POOL)
        await asyncio.sleep(900)

    (found,) = violations(STATIC, story, settings=GATED)
    assert found.startswith(f"Never stuck: nodepool default has 2 nodes for {replicas} replicas")


@trips("Safe: .* was deleted as unhealthy, though its repair is not due", WEB)
async def repairs_too_soon(checked):
    await sicken(checked, 1, 9)
    checked.delete(kinds.NODE_CLAIM, checked.claims[0])


@trips("Safe: .* though 2 of the 3 nodes of its pool are unhealthy", WEB)
async def repairs_in_an_epidemic(checked):
    await sicken(checked, 2, 11)
    checked.delete(kinds.NODE_CLAIM, checked.claims[0])


@trips("Safe: .* though the gate NodeRepair is off", WEB, settings=None)
async def repairs_without_the_gate(checked):
    await sicken(checked, 1, 11)
    checked.delete(kinds.NODE_CLAIM, checked.claims[0])


@trips("Safe: .* though its pool is paused", WEB)
async def repairs_during_a_pause(checked):
    checked.cluster.pause()
    await sicken(checked, 1, 11)
    checked.delete(kinds.NODE_CLAIM, checked.claims[0])


@trips("Safe: .* lost its grace period, though its node is healthy", WEB)
async def forces_the_drain_of_a_healthy_node(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, name := checked.claims[0].name)
    now = {keys.TERMINATION_TIMESTAMP: checked.server.timestamp()}
    checked.patch(kinds.NODE_CLAIM, name, {"metadata": {"annotations": now}})


@trips("Never stuck: .* is due for repair and is not deleted", WEB)
async def never_repairs(checked):
    await sicken(checked, 1, 20)


@trips(r"Books once: .* on their way \(2\) outnumber their pods \(1\)", SPARE)
async def buys_twice_for_one_place(checked):
    checked.buy()
    checked.buy()


@trips("Settles: .* is a rebuy for a buffer's room", SPARE)
async def removes_a_buffers_node_and_buys_it_again(checked):
    checked.mark(host := checked.claims[0], "Empty")
    checked.delete(kinds.NODE_CLAIM, host)
    await asyncio.sleep(10)
    checked.buy()
    await asyncio.sleep(60)


@trips("Explains: capacitybuffer default/spare is said to have its 1 places, and has at most 0", SPARE)
async def overlooks_that_a_pod_took_the_room(checked):
    checked.cluster.apply(m.deployment("web", 1, "1"))
    await asyncio.sleep(600)


@trips("Never stuck: capacitybuffer default/spare has no current status", SPARE)
async def overlooks_a_larger_buffer(checked):
    checked.cluster.scale("spare", 2, kinds.CAPACITY_BUFFER)
    await asyncio.sleep(600)


@trips("Never stuck: capacitybuffer default/spare still waits for its room", SPARE)
async def never_buys_the_room(checked):
    lacking = {"type": "Provisioning", "status": "False", "reason": "RequiresNewCapacity", "observedGeneration": 1}
    checked.server.set_conditions(kinds.CAPACITY_BUFFER, "default/spare", [lacking], CONTROLLER)
    await asyncio.sleep(2400)


@trips(
    r"Settles: move m1 replaced nodes of \$0.0000 an hour.* with \$0.1000",
    (m.pool(), m.deployment("web", 1), m.overlay("free", m.among(keys.INSTANCE_TYPE, "s4"), price="0")),
)
async def consolidates_by_list_prices(checked):
    checked.mark(source := checked.claims[0])
    await checked.launch(checked.buy("s2", {keys.REPLACES: "m1"}))
    checked.delete(kinds.NODE_CLAIM, source)


@trips("Safe: .* 1 claims wait for the 0 places", (m.pool(), m.deployment("web", 1)), types=reserving())
async def counts_on_a_full_reservation(checked):
    checked.buy(requirements=[RESERVED])


@trips("Safe: .* was chosen for consolidation, though pod default/web-.* claims devices", WEB)
async def consolidates_a_node_with_devices(checked):
    claims = [{"name": "gpu"}]
    checked.cluster.apply(m.pod("web-gpu", nodeName=checked.claims[0].status.node_name, resourceClaims=claims))
    await asyncio.sleep(120)
    checked.mark(checked.claims[0])


@pytest.mark.parametrize(("pattern", "manifests", "options", "rogue"), CASES)
def test_a_broken_controller_trips_the_check(pattern, manifests, options, rogue):
    async def story(checked):
        await checked.take_over()
        await rogue(checked)

    found = violations(manifests, story, **options)
    assert any(re.match(pattern, violation) for violation in found), found


def test_a_scale_down_a_repair_and_a_refill_by_the_real_controller_trip_none():
    async def story(checked):
        await asyncio.sleep(200)
        checked.cluster.scale("fixed", 1, kinds.NODE_POOL)
        await asyncio.sleep(200)
        checked.cluster.nodes.set_unhealthy(sick := checked.pods("web")[0].spec.node_name, "Ready", "Unknown")
        await asyncio.sleep(1800)
        assert checked.cluster.get(kinds.NODE, sick) is None
        assert sorted(claim.pool_name for claim in checked.claims) == ["default", "fixed"]

    static = m.pool("fixed", m.among(keys.INSTANCE_TYPE, "s2"), replicas=3, budgets=[{"nodes": "0"}])
    web = m.deployment("web", 1, "1500m", annotations={keys.DO_NOT_DISRUPT: "true"})
    assert violations([*SPARE, static, web], story, settings=GATED) == []


@pytest.mark.parametrize(("seconds", "twice"), [(0, 1), (20, 0)])
def test_a_launch_that_a_pod_is_sent_to_only_later_may_have_been_for_a_buffer(seconds, twice):
    async def story(checked):
        await checked.take_over()
        checked.cluster.apply(m.deployment("big", 1, "8"))
        await asyncio.sleep(1)
        for wait in (0, seconds):
            claim = checked.buy("s8")
            await asyncio.sleep(wait)
            checked.say(checked.pods("big")[0], "Nominated", f"Pod should schedule on: nodeclaim/{claim.name}")
        await asyncio.sleep(60)

    assert sum("was bought when" in found for found in violations(SPARE, story, settings=GATED)) == twice
