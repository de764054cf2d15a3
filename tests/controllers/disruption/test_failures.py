"""The five failures that nodesmith exists to end."""

import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import Taint
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.sim.cluster.context import NodeBootSettings, UndeclaredTaint
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

SCHEDULERS = ["default", "most-allocated", "adversary", "heedless"]
PROTECTED = {keys.DO_NOT_DISRUPT: "true"}
EVERYTHING = [{"operator": "Exists"}]


def only(*types):
    return m.among(keys.INSTANCE_TYPE, *types)


def claim_of(world, node):
    return next(claim for claim in world.claims if claim.status.node_name == node)


def names(world):
    return {node.name for node in world.nodes}


class TestChurn:
    @pytest.mark.parametrize("seed", range(3))
    @pytest.mark.parametrize("scheduler", SCHEDULERS)
    @virtual
    async def test_pods_that_fit_only_in_one_order_are_evicted_in_that_order(self, scheduler, seed):
        agent = m.daemon_set("agent", "1200m", tolerations=EVERYTHING)
        world = Layout(frozen_pool("default", only("s16")), agent, scheduler=scheduler, seed=seed)
        a, b, c = await world.add_nodes("s16", "s16", "s16")
        await world.place(a, m.deployment("twelve", 1, "12"))
        await world.place(b, m.deployment("two", 1, "2"), m.deployment("three", 2, "3"))
        await world.place(c, m.deployment("four", 2, "4"))
        await world.thaw()
        await world.settles()
        assert names(world) == {a, c}
        assert [pod.metadata.labels["app"] for pod in world.evictions] == ["three", "three", "two"]
        assert (world.launches, world.rollbacks) == (0, [])

    @staticmethod
    async def no_safe_order(**options):
        """Pods of 4, 3 and 3 CPU fit holes of 4 and 6 in one way only, and the scheduler prefers the other."""
        world = Layout(frozen_pool("default", only("s16")), **options)
        source, small, large = await world.add_nodes("s16", "s16", "s16")
        await world.place(source, m.deployment("four", 1, "4"), m.deployment("three", 2, "3"))
        await world.place(small, m.deployment("twelve", 1, "12", annotations=PROTECTED))
        await world.place(large, m.deployment("ten", 1, "10", annotations=PROTECTED))
        await world.thaw()
        await world.settles(minutes=60)
        return world, source

    @pytest.mark.parametrize("scheduler", ["default", "adversary"])
    @virtual
    async def test_a_drain_with_no_safe_order_is_steered_by_fences(self, scheduler):
        world, source = await self.no_safe_order(scheduler=scheduler)
        assert source not in names(world)
        assert any(taint.key == keys.FENCE for _, node in world.versions(NODE) for taint in node.spec.taints)
        assert (world.launches, len(world.evictions), world.rollbacks) == (0, 3, [])

    def test_a_scheduler_that_ignores_fences_causes_rollbacks_and_no_purchase(self):
        outcomes = []

        @virtual
        async def run(seed):
            world, _ = await self.no_safe_order(scheduler="heedless", seed=seed)
            assert world.launches == 0
            outcomes.append(len(world.rollbacks))

        for seed in range(4):
            run(seed)
        assert any(outcomes)

    @virtual
    async def test_one_pool_for_each_zone_settles_after_a_scale_up(self):
        pools = [m.pool(zone, m.among(keys.ZONE, zone), settings=m.EVERY_SAVING) for zone in m.ZONES]
        world = Layout(*pools, m.deployment("web", 1, "1", topologySpreadConstraints=[m.spread("web", keys.ZONE)]))
        await world.run(minutes=5)
        world.scale("web", 10)
        await world.settles()
        assert world.fleet == ["s4", "s4", "s4"]
        assert len(world.running("web")) == 10


class TestTolerantPods:
    @staticmethod
    def operator(**options):
        rules = {"host_port": 9963, "affinity": m.apart_from("operator"), "tolerations": EVERYTHING}
        return m.deployment("operator", 2, "100m", **rules, **options)

    @staticmethod
    async def fewest_up(world, minutes):
        fewest = 2
        for _ in range(minutes * 60):
            await world.run(seconds=1)
            fewest = min(fewest, sum(pod.spec.node_name in names(world) for pod in world.running("operator")))
        return fewest

    @virtual
    async def test_an_undeclared_startup_taint_costs_no_second_node(self):
        boot = NodeBootSettings(taints=(UndeclaredTaint(Taint("cni.test/not-ready", effect="NoSchedule"), lasts=200),))
        world = Layout(m.pool(after="0s"), m.deployment("sleeper", 1, "500m"), boot=boot)
        await world.settles()
        assert world.launches == 1

    @pytest.mark.parametrize("scheduler", SCHEDULERS)
    @virtual
    async def test_twins_never_share_one_spare_place(self, scheduler):
        world = Layout(frozen_pool("default", only("s2"), after="0s"), scheduler=scheduler)
        await world.add_nodes("s2", "s2")
        world.apply(self.operator())
        (spare,) = await world.add_nodes("s2", zone="zc")
        await world.place(spare, m.deployment("sleeper", 1, "100m", nodeSelector={keys.ZONE: "zc"}))
        await world.thaw()
        assert await self.fewest_up(world, 5) == 1
        await world.settles()
        assert (len(world.nodes), world.launches, len(world.running("operator"))) == (2, 0, 2)

    @virtual
    async def test_a_node_goes_from_on_demand_back_to_spot_with_no_wasted_launch(self):
        types = [m.instance_type("s2", 2, 8, 0.10, spot=0.03)]
        boot = NodeBootSettings(taints=(UndeclaredTaint(Taint("cni.test/not-ready", effect="NoSchedule"), lasts=35),))
        world = Layout(m.pool(), self.operator(), types=types, boot=boot)

        def markets():
            return sorted(machine.offering.capacity_type for machine in world.instances)

        await world.run(minutes=20)
        world.apply(m.deployment("newcomer", 1, "100m", nodeSelector={keys.CAPACITY_TYPE: keys.ON_DEMAND}))
        assert await self.fewest_up(world, 8) == 1
        assert (markets(), world.launches) == (["on-demand", "spot"], 3)
        world.scale("newcomer", 0)
        assert await self.fewest_up(world, 8) == 1
        await world.settles()
        assert (markets(), world.launches) == (["spot", "spot"], 4)

    @virtual
    async def test_a_pod_that_comes_back_is_evicted_once_and_keeps_its_place(self):
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "preference": {"matchExpressions": [m.among(keys.ZONE, "za")]}}
        ]}}  # fmt: skip
        world = Layout(frozen_pool("default", only("s2")))
        (source,) = await world.add_nodes("s2")
        await world.place(source, m.deployment("limpet", 1, "1", tolerations=EVERYTHING, affinity=affinity))
        world.edit_pool("default", {"template": {"spec": {"requirements": [only("s2"), m.among(keys.ZONE, "zb")]}}})
        await world.thaw()
        await world.until(lambda: source not in names(world))
        await world.run(seconds=10)
        assert len(world.running("limpet")) == 1
        assert world.running("limpet")[0].spec.node_name in names(world)
        await world.settles()
        assert (world.launches, len(world.evictions)) == (1, 1)


class TestHeldPlaces:
    @virtual
    async def test_a_pod_that_cannot_leave_a_deleted_node_pins_no_other(self):
        world = Layout(m.pdb("ledger", minAvailable=1))
        old, spare = await world.add_nodes("s2", "s16")
        await world.place(old, m.deployment("ledger", 1, "1"))
        await world.run(seconds=10)
        world.delete(NODE_CLAIM, claim_of(world, old).name)
        await world.thaw()
        await world.until(lambda: spare not in names(world), seconds=60)
        await world.stays_quiet()
        assert (world.launches, world.evictions) == (0, [])

    @virtual
    async def test_a_held_place_names_its_pod(self):
        world = Layout(frozen_pool(after="0s"))
        old, _ = await world.add_nodes("s2", "s2")
        world.cluster.timings.pod_stop = 25
        await world.place(old, m.stateful_set("api", 1, "1"))
        await world.run(seconds=10)
        world.delete(NODE_CLAIM, claim_of(world, old).name)
        await world.thaw()
        await world.settles()
        assert any("holds a place for pod default/api-0" in said for said in world.events("DisruptionBlocked"))
        assert (world.launches, world.fleet) == (0, ["s2"])

    @pytest.mark.parametrize(("setting", "fleet"), [(None, ["s2"]), ("Never", ["s16"])])
    @virtual
    async def test_a_nearly_idle_node_goes_although_a_pod_comes_or_goes_every_minute(self, setting, fleet):
        world = Layout(frozen_pool(after="90s", settings={"consolidate-busy-after": setting} if setting else None))
        (big,) = await world.add_nodes("s16")
        await world.place(big, m.deployment("steady", 2, "250m"), m.deployment("blip", 1, "100m"))
        await world.thaw()
        for minute in range(8):
            world.scale("blip", minute % 2)
            await world.run(minutes=1)
            if minute == 2:
                assert (world.fleet, world.staying()) == (["s16"], {"ConsolidateAfter"})
        assert world.fleet == fleet


class TestEndlessDrains:
    @staticmethod
    async def stuck(**settings):
        """The first evicted pod's successor cannot pull its image, so the PDB never releases the second."""
        world = Layout(frozen_pool("default", only("s4"), settings=settings), m.pdb("api", maxUnavailable=1))
        source, target = await world.add_nodes("s4", "s4")
        await world.place(source, m.deployment("api", 2, "500m"))
        await world.place(target, m.deployment("anchor", 1, "500m", annotations=PROTECTED))
        await world.thaw()
        world.cluster.kubelets.break_image("pause")
        await world.until(lambda: world.evictions)
        return world, source

    @virtual
    async def test_a_drain_that_stalls_returns_its_node_to_service(self):
        world, source = await self.stuck()
        await world.run(minutes=9)
        assert world.marked == [source]
        await world.run(minutes=2)
        assert world.marked == []
        assert keys.EXCLUDE_FROM_LOAD_BALANCERS not in world.cluster.get(NODE, source).metadata.labels
        assert "PodDisruptionBudget default/api" in world.rollbacks[0]["why"]
        await world.settles()
        assert (len(world.running("api")), len(world.rollbacks)) == (1, 1)

    @virtual
    async def test_enough_refusals_count_as_the_timeout(self):
        world, _ = await self.stuck(**{"max-eviction-attempts": "3"})
        await world.run(minutes=1)
        assert (world.marked, len(world.rollbacks)) == ([], 1)

    @pytest.mark.parametrize("settings", [{"drain-timeout": "2m"}, {"max-eviction-attempts": "3"}])
    @virtual
    async def test_force_finishes_a_stalled_drain(self, settings):
        world, source = await self.stuck(**settings, **{"on-drain-timeout": "Force"})
        await world.run(minutes=4)
        assert source not in names(world)
        await world.settles()
        assert (world.launches, world.rollbacks) == (0, [])

    @virtual
    async def test_a_drain_that_cannot_finish_is_not_started(self):
        world = Layout(m.pdb("ledger", maxUnavailable=0))
        (big,) = await world.add_nodes("s16")
        await world.place(big, m.deployment("ledger", 1, "1"), m.deployment("web", 1, "500m"))
        world.drift()
        await world.thaw()
        await world.settles()
        assert (world.launches, world.evictions, world.staying()) == (0, [], {"PdbNeverAllows"})

    @virtual
    async def test_a_pod_that_never_started_holds_no_node(self):
        world = Layout(frozen_pool("default", only("s4")), m.pdb("broken", minAvailable=1))
        source, target = await world.add_nodes("s4", "s4")
        await world.place(target, m.deployment("anchor", 1, "500m", annotations=PROTECTED))
        await world.run(seconds=10)
        world.cluster.kubelets.break_image("pause")
        await world.place(source, m.deployment("broken", 1, "500m"))
        await world.thaw()
        await world.settles()
        assert (names(world), world.launches) == ({target}, 0)


class TestEmptyBeforeDrift:
    @virtual
    async def test_empty_nodes_go_at_once_under_their_own_budget(self):
        world = Layout(frozen_pool("default", only("s2"), after="1h"))
        nodes = await world.add_nodes(*["s2"] * 20)
        world.apply(m.deployment("solo", 10, "1500m"))
        await world.run(seconds=10)
        empty = set(nodes) - {pod.spec.node_name for pod in world.pods("solo")}
        world.drift()
        await world.thaw({"nodes": "1", "reasons": ["Drifted"]}, {"nodes": "10", "reasons": ["Empty"]})
        await world.until(lambda: not empty & names(world), seconds=30)
        assert world.metric("karpenter_nodeclaims_disrupted_total", reason="empty") == 10
        await world.settles()
        assert not set(nodes) & names(world)
        assert len(world.evictions) == 10

    @virtual
    async def test_with_consolidation_off_an_empty_node_goes_only_once_it_drifts(self):
        world = Layout(frozen_pool(after="Never"))
        await world.add_nodes("s2", "s2")
        await world.thaw()
        await world.stays_quiet()
        assert world.staying() == {"ConsolidationOff"}
        world.drift()
        await world.until(lambda: not world.nodes, seconds=60)
        assert world.launches == 0
