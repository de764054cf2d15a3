"""A consolidation never takes a buffer's room, which would then be bought again."""

import asyncio

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE
from tests.support import manifests as m
from tests.support.controllers.gates import GATED
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual
from tests.support.sim.checked import violations

FENCE_PROOF = [{"operator": "Exists", "effect": PREFER_NO_SCHEDULE}]
PINNED = {"annotations": {keys.DO_NOT_DISRUPT: "true"}, "nodeSelector": {keys.INSTANCE_TYPE: "s4"}}


def launches_after(*steps):
    """Budgets are closed until each step has had its nodes."""
    machines = []

    async def story(checked):
        for step in steps:
            checked.cluster.apply(*step)
            await asyncio.sleep(120)
        before = len(checked.cluster.provider.machines)
        checked.cluster.apply(m.pool())
        await asyncio.sleep(900)
        machines.extend(list(checked.cluster.provider.machines.values())[before:])
        assert all(buffer.status.is_true("Provisioning") for buffer in checked.cluster.all(kinds.CAPACITY_BUFFER))

    assert violations([m.pool(budgets=[{"nodes": "0"}])], story, settings=GATED) == []
    return [machine.offering[:2] for machine in machines]


@pytest.mark.parametrize("tolerations", [[], FENCE_PROOF])
def test_a_pod_that_would_rather_go_to_the_buffers_node(tolerations):
    pinned = m.deployment("pinned", 1, "3", **PINNED)
    web = m.deployment("web", 1, "1", tolerations=tolerations)
    first = [web, m.deployment("filler", 1, "1")]
    spare = [m.stored_template("spare", "3500m"), m.buffer("spare", replicas=1)]
    assert launches_after(first, [pinned], spare, [m.deployment("filler", 0, "1")]) == []


def test_a_cheaper_node_is_not_in_the_zone_that_a_buffer_needs_to_itself():
    zones = [m.among(keys.ZONE, m.ZONES[2])]
    filler = m.deployment("filler", 1, "6", affinity=m.on_nodes(zones))
    spare = m.stored_template("spare", "1500m", affinity=m.apart_from("web", keys.ZONE), nodeSelector={keys.ZONE: "za"})
    cheap = m.overlay("cheap", m.among(keys.ZONE, "za"), priceAdjustment="-10%")
    buffered = [spare, m.buffer("spare", replicas=1), cheap]
    steps = [filler], [m.deployment("web", 1, "1")], buffered, [m.deployment("filler", 0)]
    ((type_, zone),) = launches_after(*steps)
    assert (type_, zone != "za") == ("s2", True)


def test_a_buffers_node_that_joins_in_mid_move_is_fenced_too():
    async def story(checked):
        await asyncio.sleep(120)
        checked.cluster.apply(m.deployment("pinned", 1, "2", **PINNED), m.deployment("filler", 0, "1"))
        await asyncio.sleep(120)
        checked.cluster.apply(m.stored_template("spare", "3800m"), m.buffer("spare", replicas=1))
        await asyncio.sleep(5)
        checked.cluster.apply(m.pool())
        await asyncio.sleep(600)
        assert (len(checked.cluster.provider.machines), len(checked.claims)) == (3, 2)

    slow = m.deployment("web", 2, "500m", annotations={keys.OWN_PREFIX + "ready-time": "60s"})
    manifests = m.pool(budgets=[{"nodes": "0"}]), slow, m.pdb("web", maxUnavailable=1), m.deployment("filler", 1, "1")
    assert violations(manifests, story, settings=GATED) == []


@virtual
async def test_room_that_a_moving_pod_only_might_take_is_not_bought_again():
    world = Layout(frozen_pool("default"), settings=GATED)
    source, host, other = await world.add_nodes("s4", "s8", "s16")
    held = {keys.DO_NOT_DISRUPT: "true"}
    slow = {keys.OWN_PREFIX + "ready-time": "60s"}
    await world.place(source, m.deployment("web", 2, "1", annotations=slow))
    await world.place(host, m.deployment("on-host", 1, "1", annotations=held))
    await world.place(other, m.deployment("on-other", 1, "500m", annotations=held))
    world.apply(m.pdb("web", maxUnavailable=1))
    await world.run(minutes=2)
    await world.thaw()
    await world.until(lambda: world.evictions)
    template = m.stored_template("spare", "6500m", nodeSelector={keys.INSTANCE_TYPE: "s8"})
    world.apply(template, m.buffer("spare", replicas=1))
    await world.run(seconds=30)  # the second pod waits for the PDB
    assert (len(world.evictions), world.launches) == (1, 0)
    await world.run(minutes=10)
    assert world.cluster.get(kinds.CAPACITY_BUFFER, "default/spare").status.is_true("Provisioning")
