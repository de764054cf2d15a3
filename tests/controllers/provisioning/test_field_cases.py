"""Faults in provisioning that users of other autoscalers have reported, from pending pod to quiet cluster."""

from nodesmith.api.keys import INSTANCE_TYPE, ZONE
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.cluster import random_cluster as r
from tests.support.controllers.world import World, virtual

ONLY_S2 = m.among(INSTANCE_TYPE, "s2")


@virtual
async def test_the_zone_of_a_volume_does_not_narrow_a_spread():
    """https://github.com/kubernetes-sigs/karpenter/issues/1239"""

    def vault(name):
        spread = [m.spread("vault", ZONE)]
        pod = m.pod(name, "1500m", app="vault", volumes=r.mounts(name), topologySpreadConstraints=spread)
        return *r.bound_volume(name, r.in_zone("za")), pod

    pool = m.pool("default", ONLY_S2, m.among(ZONE, "za", "zb"), after="Never")
    world = World(pool, *vault("vault-0"), m.deployment("other", 1, "1500m", nodeSelector={ZONE: "zb"}))
    await world.run(minutes=2)
    assert len(world.running()) == 2
    world.apply(*vault("vault-1"))
    await world.stays_quiet(minutes=60)
    assert [pod.name for pod in world.pending()] == ["vault-1"]
    explanation = [message for message in world.events("FailedScheduling") if "nodepool" in message][-1]
    assert f"{ZONE}=za would make it 2" in explanation
    assert f"volume requires {ZONE} In [za]" in explanation


@virtual
async def test_pods_with_affinity_to_each_other_wait_for_their_booting_nodes():
    """https://github.com/aws/karpenter-provider-aws/issues/1975"""
    choir = m.deployment("choir", 2, "1500m", affinity=m.near("choir", ZONE))
    world = World(m.pool("default", ONLY_S2), choir, boot=NodeBootSettings(seconds=120))
    await world.run(minutes=30)
    assert (len(world.claims_ever), len(world.running("choir"))) == (2, 2)
    assert len({machine.offering.zone for machine in world.launched}) == 1
    await world.stays_quiet()


@virtual
async def test_a_limit_on_nodes_holds_when_several_are_needed_at_once():
    """https://github.com/kubernetes-sigs/karpenter/issues/2657"""
    world = World(m.pool(limits={"nodes": "3"}), m.deployment("hermit", 0, "500m", affinity=m.apart_from("hermit")))
    for count in (1, 2, 5):
        world.scale("hermit", count)
        await world.run(minutes=10)
    assert (len(world.claims_ever), len(world.running("hermit")), len(world.pending("hermit"))) == (3, 3, 2)
    assert any("limit of 3 nodes" in message for message in world.events("FailedScheduling"))
    await world.stays_quiet()
