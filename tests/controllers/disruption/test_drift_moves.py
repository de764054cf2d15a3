"""Drifted nodes are replaced, in virtual time."""

import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import FENCE_TAINT
from nodesmith.api.kinds import NODE_CLAIM
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names, oversized
from tests.support.controllers.world import virtual


class TestDrift:
    @pytest.mark.parametrize("nodes", [1, 2])
    @virtual
    async def test_replicas_that_come_back_never_go_down_together(self, nodes):
        wish = [{"weight": 100, "preference": {"matchExpressions": [m.among(keys.ZONE, "za")]}}]
        rules = {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}}}
        world = Layout(frozen_pool("default", ONLY_S4, after="Never"), m.pdb("limpet", maxUnavailable=1))
        await world.add_nodes(*["s4"] * nodes)
        world.apply(m.deployment("limpet", 2, "100m", tolerations=[{"operator": "Exists"}], **rules))
        await world.run(seconds=10)
        world.edit_pool("default", {"template": {"spec": {"requirements": [ONLY_S4, m.among(keys.ZONE, "zb")]}}})
        await world.thaw()
        for _ in range(400):
            await world.run(seconds=1)
            alive = {machine.node_name for machine in world.instances if not machine.stopping}
            assert any(pod.ready and pod.spec.node_name in alive for pod in world.running("limpet"))
        assert world.evictions

    @virtual
    async def test_pods_that_cannot_be_parted_hold_their_node_without_a_purchase(self):
        world, _ = await oversized(pod=m.deployment("pair", 2, "7", affinity=m.near("pair")))
        world.drift()
        await world.settles()
        assert (world.launches, "NoSafeOrder" in world.staying()) == (0, True)

    @pytest.mark.parametrize("workload", [m.deployment, m.stateful_set])
    @virtual
    async def test_important_pods_with_a_zone_each_are_rolled(self, workload):
        rules = {"affinity": m.apart_from("dns", keys.ZONE), "priorityClassName": "system-cluster-critical"}
        world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
        old = {name for zone in m.ZONES for name in await world.add_nodes("s4", zone=zone)}
        world.apply(workload("dns", 3, "2", **rules), m.deployment("web", 3, "1500m"))
        await world.run(minutes=1)
        world.drift()
        await world.thaw({"nodes": "1"})
        await world.settles()
        assert (names(world) & old, world.rollbacks) == (set(), [])

    @virtual
    async def test_a_drifted_node_that_is_being_kept_can_take_other_pods(self):
        world = Layout(frozen_pool("default", ONLY_S4))
        (kept,) = await world.add_nodes("s4")
        await world.place(kept, m.deployment("anchor", 1, "500m", annotations=PROTECTED))
        world.drift()
        (other,) = await world.add_nodes("s4")
        await world.place(other, m.deployment("web", 1, "500m"))
        await world.thaw()
        await world.settles()
        assert names(world) == {kept}

    @virtual
    async def test_nodes_that_cannot_be_replaced_do_not_starve_one_that_can(self):
        world = Layout(frozen_pool(after="Never"))
        await world.add_nodes(*["s2"] * 70)
        world.apply(m.deployment("stuck", 70, "1900m", nodeSelector={keys.ZONE: "za"}))
        (free,) = await world.add_nodes("s2", zone="zc")
        await world.place(free, m.deployment("web", 1, "1"))
        world.edit_pool("default", {"template": {"spec": {"requirements": [m.among(keys.ZONE, "zb")]}}})
        await world.thaw()
        await world.until(lambda: free not in names(world), seconds=180)

    @virtual
    async def test_few_pods_land_on_nodes_that_are_about_to_go(self):
        world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
        for number, node in enumerate(await world.add_nodes(*["s4"] * 5)):
            await world.place(node, m.deployment(f"app-{number}", 2, "900m"))
        world.drift()
        await world.thaw({"nodes": "1"})
        await world.settles()
        assert (len(world.evictions) <= 14, world.launches) == (True, 3)  # for 10 pods

    @virtual
    async def test_a_clean_stop_takes_the_fences_down(self):
        world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
        for number, node in enumerate(await world.add_nodes(*["s4"] * 5)):
            await world.place(node, m.deployment(f"app-{number}", 1, "1"))
        world.drift()
        await world.thaw({"nodes": "1"})

        def fenced():
            return [node for node in world.nodes if FENCE_TAINT in node.spec.taints]

        await world.until(fenced)
        await world.kill()
        await world.operator.tidy_up()
        assert not fenced()

    @pytest.mark.parametrize(("period", "replaced"), [(None, False), ("10m", True)])
    @virtual
    async def test_a_termination_grace_period_forces_drift_past_protections(self, period, replaced):
        template = {"terminationGracePeriod": period} if period else {}
        pod = m.deployment("web", 1, "15", annotations=PROTECTED)
        world, big = await oversized(frozen_pool(template=template), pod=pod)
        world.drift()
        await world.run(minutes=8)
        assert big in names(world)
        await world.settles()
        assert (big not in names(world), world.launches) == (replaced, int(replaced))

    @virtual
    async def test_a_template_edit_that_is_undone_stops_the_move(self):
        world, big = await oversized(pod=m.deployment("web", 1, "15"))
        world.edit_pool("default", {"template": {"spec": {"requirements": [m.among(keys.ZONE, "zb")]}}})
        await world.until(lambda: world.marked)
        world.edit_pool("default", {"template": {"spec": {"requirements": []}}})
        await world.settles()
        assert (names(world), world.evictions) == ({big}, [])

    @virtual
    async def test_a_long_roll_does_not_starve_consolidation(self):
        world = Layout(frozen_pool())
        drifting = await world.add_nodes(*["s2"] * 40)
        world.apply(m.deployment("solo", 40, "1900m", nodeSelector={keys.INSTANCE_TYPE: "s2"}))
        await world.run(seconds=10)
        (big,) = await world.add_nodes("s16", zone="zb")
        await world.place(big, m.deployment("web", 1, "3"))
        world.edit_pool("default", {"template": {"spec": {"requirements": [m.among(keys.ZONE, "zb")]}}})
        await world.thaw({"nodes": "1"})
        await world.until(lambda: big not in names(world), seconds=14 * 60)
        assert names(world) & set(drifting)

    @virtual
    async def test_a_deleted_node_that_a_pdb_holds_stops_counting_against_empty_only(self):
        world = Layout(frozen_pool(settings={"drain-timeout": "5m"}), m.pdb("ledger", minAvailable=1))
        old, empty, big = await world.add_nodes("s2", "s2", "s16")
        await world.place(old, m.deployment("ledger", 1, "1"))
        await world.place(big, m.deployment("web", 1, "3"))
        await world.run(seconds=10)
        world.delete(NODE_CLAIM, world.claims[0].name)
        await world.thaw({"nodes": "1"})
        await world.run(minutes=4)
        assert empty in names(world)
        await world.run(minutes=2)
        assert names(world) == {old, big}
        await world.stays_quiet()
        assert any(f"node {old} is deleted but held" in said for said in world.events("DisruptionBlocked"))
