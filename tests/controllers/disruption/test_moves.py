"""Moves in virtual time: what they choose, and how they end when the cluster changes under them."""

import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import BACKOFF
from nodesmith.api.kinds import NODE, POD, STATEFUL_SET
from nodesmith.controllers.runtime.context import Settings
from nodesmith.kube.port import ApiError, Refused
from nodesmith.planning.policy import Policy
from nodesmith.sim.cluster.context import NodeBootSettings, Timings
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names, oversized
from tests.support.controllers.world import virtual


class TestChoice:
    @virtual
    async def test_many_nodes_merge_into_one_across_pools(self):
        world = Layout(*(frozen_pool(name, settings=m.EVERY_SAVING) for name in "ab"))
        for number, pool in enumerate("aabb"):
            (node,) = await world.add_nodes("s2", pool=pool)
            await world.place(node, m.deployment(f"app-{number}", 1, "1900m"))
        await world.run(minutes=1)
        await world.thaw()
        await world.settles()
        assert (world.fleet, world.launches, len(world.evictions)) == (["s8"], 1, 4)

    @pytest.mark.parametrize("budget", ["1", "100%"])
    @virtual
    async def test_no_pod_moves_twice_to_reach_what_one_move_could(self, budget):
        world = Layout(frozen_pool("default", ONLY_S4))
        for number, node in enumerate(await world.add_nodes(*["s4"] * 4)):
            await world.place(node, m.deployment(f"app-{number}", 1, "900m"))
        await world.thaw({"nodes": budget})
        await world.settles()
        assert (len(world.nodes), len(world.evictions)) == (1, 3)

    @virtual
    async def test_a_deletion_is_passed_over_if_its_pods_would_move_again_with_their_new_host(self):
        world = Layout()
        for number, node in enumerate(await world.add_nodes("s16", "s16")):
            await world.place(node, m.deployment(f"app-{number}", 1, "1500m"))
        await world.thaw()
        await world.settles()
        assert (world.fleet, len(world.evictions)) == (["s4"], 2)

    @virtual
    async def test_the_most_saving_for_each_eviction_goes_first(self):
        world = Layout(frozen_pool("default", ONLY_S4))
        crowded, sparse, target = await world.add_nodes("s4", "s4", "s4")
        await world.place(crowded, m.deployment("many", 6, "300m"))
        await world.place(sparse, m.deployment("one", 1, "2300m"))
        await world.place(target, m.deployment("anchor", 1, "1700m", annotations=PROTECTED))
        await world.thaw()
        await world.settles()
        assert names(world) == {crowded, target}

    @virtual
    async def test_moves_run_side_by_side(self):
        world = Layout(*(frozen_pool(name) for name in "abc"))
        for name in "abc":
            (node,) = await world.add_nodes("s16", pool=name)
            await world.place(node, m.deployment(name, 1, "1", nodeSelector={keys.NODE_POOL: name}))
        await world.thaw()
        await world.until(lambda: world.evictions)
        assert world.launches == 3
        await world.settles()
        assert world.fleet == ["s2"] * 3

    @virtual
    async def test_moves_that_share_an_owner_each_wait_for_a_successor_of_their_own(self):
        world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
        world.cluster.timings.pod_stop = 5
        await world.add_nodes(*["s4"] * 6)
        world.apply(m.deployment("web", 24, "1"))
        await world.thaw({"nodes": "1"})
        world.drift()
        for budget in range(2, 7):  # each step starts one more move
            await world.run(seconds=2.5)
            world.edit_pool("default", {"disruption": {"budgets": [{"nodes": str(budget)}]}})
        await world.settles()
        assert (world.launches, len(world.evictions), world.rollbacks) == (6, 24, [])

    @pytest.mark.parametrize(
        ("pool", "pod", "code"),
        [
            ({"after": "Never"}, {}, "ConsolidationOff"),
            ({"limits": {"cpu": "1"}}, {}, "NoPlaceForPod"),
            ({}, {"annotations": PROTECTED}, "DoNotDisrupt"),
            ({}, {"nodeSelector": {keys.INSTANCE_TYPE: "s16"}}, "NoCheaperOption"),
            ({}, {"resourceClaims": [{"name": "gpu"}]}, "DynamicResources"),
        ],
    )
    @virtual
    async def test_a_node_that_stays_has_its_reason(self, pool, pod, code):
        world, _ = await oversized(frozen_pool(**pool), pod=m.deployment("web", 1, "1", **pod))
        await world.settles()
        assert (world.fleet, world.staying()) == (["s16"], {code})

    @pytest.mark.parametrize(("policy", "fleet"), [("WhenEmpty", ["s16"]), ("Balanced", ["s2"])])
    @virtual
    async def test_the_policy_decides_whether_an_occupied_node_is_replaced(self, policy, fleet):
        pool = frozen_pool()
        pool["spec"]["disruption"]["consolidationPolicy"] = policy
        world, _ = await oversized(pool)
        await world.settles()
        assert world.fleet == fleet

    @virtual
    async def test_balanced_refuses_a_small_saving_for_much_disruption(self):
        pool = frozen_pool()
        pool["spec"]["disruption"]["consolidationPolicy"] = "Balanced"
        world, _ = await oversized(pool, pod=m.deployment("web", 3, "3"))
        await world.settles()
        assert (world.fleet, world.staying()) == (["s16"], {"NotBalanced"})

    @pytest.mark.parametrize(("cost", "nodes"), [(str(-(2**27)), 1), ("0", 2)])
    @virtual
    async def test_a_node_whose_pods_cost_nothing_goes_as_empty_if_they_have_a_place(self, cost, nodes):
        pool = frozen_pool("default", ONLY_S4)
        pool["spec"]["disruption"]["consolidationPolicy"] = "WhenEmpty"
        world = Layout(pool)
        source, target = await world.add_nodes("s4", "s4")
        await world.place(source, m.deployment("filler", 1, "1", annotations={keys.POD_DELETION_COST: cost}))
        await world.place(target, m.deployment("web", 1, "1"))
        await world.thaw()
        await world.settles()
        assert (len(world.nodes), world.launches) == (nodes, 0)

    @virtual
    async def test_do_not_disrupt_as_a_duration_holds_until_it_ends(self):
        world, _ = await oversized(pod=m.deployment("web", 1, "1", annotations={keys.DO_NOT_DISRUPT: "20m"}))
        await world.run(minutes=19)
        assert world.fleet == ["s16"]
        await world.run(minutes=3)
        assert world.fleet == ["s2"]

    @pytest.mark.parametrize(("setting", "fleet"), [("false", ["s16"]), ("true", [])])
    @virtual
    async def test_a_bare_pod_holds_its_node_unless_the_pool_says_otherwise(self, setting, fleet):
        world, _ = await oversized(frozen_pool(settings={"consolidate-bare-pods": setting}), pod=m.pod("lone", "1"))
        await world.settles()
        assert world.fleet == fleet

    @virtual
    async def test_a_node_fee_makes_a_split_a_loss(self):
        world, _ = await oversized(frozen_pool(settings={"node-fee": "0.2"}), pod=m.deployment("web", 3, "3"))
        await world.settles()
        assert world.fleet == ["s16"]

    @virtual
    async def test_a_pool_taken_over_from_karpenter_has_its_grace(self):
        pool = frozen_pool()
        pool["metadata"]["annotations"] |= {keys.POOL_HASH: "1", keys.POOL_HASH_VERSION: "v3"}
        world, _ = await oversized(pool)
        await world.run(minutes=55)
        assert (world.fleet, world.staying()) == (["s16"], {"TakeoverGrace"})
        await world.run(minutes=7)
        assert world.fleet == ["s2"]

    @virtual
    async def test_no_fallback_type_of_a_replacement_turns_the_saving_into_a_loss(self):
        world, _ = await oversized()
        await world.settles()
        (types,) = [r.values for r in world.claims[0].spec.requirements if r.key == keys.INSTANCE_TYPE]
        assert sorted(types) == ["s2", "s4", "s8"]

    @pytest.mark.parametrize(
        ("gate", "cheaper", "code"), [(False, 20, "SpotToSpotOff"), (True, 14, "SpotTooFewTypes"), (True, 20, None)]
    )
    @virtual
    async def test_spot_is_replaced_by_spot_only_under_the_gate_and_with_many_types(self, gate, cheaper, code):
        small = [m.instance_type(f"t{n}", 2, 8, 1, spot=0.03 + n / 1000) for n in range(cheaper)]
        types = [*small, m.instance_type("s16", 16, 64, 2, spot=0.3)]
        world = Layout(types=types, settings=Settings(policy=Policy(spot_to_spot=gate)))
        (big,) = await world.add_nodes("s16", market=keys.SPOT)
        await world.place(big, m.deployment("web", 1, "1"))
        await world.thaw()
        await world.settles()
        (listed,) = [r.values for r in world.claims[0].spec.requirements if r.key == keys.INSTANCE_TYPE]
        assert (world.staying() == {code} and world.fleet == ["s16"]) if code else len(listed) == 15


class TestInterruptions:
    @virtual
    async def test_a_newcomer_that_fits_a_source_gets_it_back(self):
        world, big = await oversized()
        await world.until(lambda: world.marked)
        world.apply(m.deployment("newcomer", 1, "12"))
        await world.settles()
        assert [line["cause"] for line in world.rollbacks] == ["Needed"]
        assert (names(world), world.launches) == ({big}, 1)
        assert BACKOFF.read(world.claims[0]) is None

    @virtual
    async def test_a_protection_added_meanwhile_is_honoured(self):
        world, big = await oversized()
        await world.until(lambda: world.marked)
        world.patch(POD, world.pods("web")[0].key, {"metadata": {"annotations": PROTECTED}})
        await world.settles()
        assert (names(world), world.evictions) == ({big}, [])

    @virtual
    async def test_the_back_off_doubles_and_survives_a_restart(self):
        world, _ = await oversized()
        world.cloud.boot_for = lambda *_: NodeBootSettings(becomes_ready=False)
        pauses = []
        for failures in (1, 2, 3):
            await world.until(lambda: (b := BACKOFF.read(world.claims[0])) and b.failures == failures, seconds=7200)  # noqa: B023
            pauses.append(round((BACKOFF.read(world.claims[0]).until - world.clock.now()).total_seconds() / 60))
            await world.run(seconds=5)
            await world.restart()
            await world.run(minutes=4)
            assert (world.marked, world.evictions) == ([], [])
        assert pauses == [5, 10, 20]

    @pytest.mark.parametrize("seconds", [0.02, 1, 15, 31, 32.5])
    @virtual
    async def test_a_restart_in_mid_move_buys_nothing_twice(self, seconds):
        world, _ = await oversized(pod=m.deployment("web", 2, "900m"))
        await world.until(lambda: world.marked)
        await world.run(seconds=seconds)
        await world.restart()
        await world.settles()
        assert (world.fleet, world.launches) == (["s2"], 1)

    @virtual
    async def test_a_scale_down_owes_no_successor(self):
        pod = m.stateful_set("db", 1, "1", terminationGracePeriodSeconds=600)
        world, big = await oversized(pod=pod, timings=Timings(pod_stop=300))
        await world.until(lambda: world.evictions)
        world.apply(m.stateful_set("db", 0, "1", terminationGracePeriodSeconds=600))
        await world.until(lambda: world.cluster.get(NODE, big).deleting, seconds=30)

    @virtual
    async def test_a_successor_that_waits_for_its_turn_in_a_stateful_set_keeps_its_place(self):
        slow = m.stateful_set("db", 2, "3", annotations={"nodesmith.dev/ready-time": "3m"})
        world = Layout(m.pool(settings=m.EVERY_SAVING), slow)
        await world.settles()
        assert (world.fleet, world.launches, len(world.running("db"))) == (["s8"], 3, 2)

    @virtual
    async def test_a_successor_that_the_scheduler_refuses_rolls_the_move_back(self):
        world, big = await oversized(pod=m.stateful_set("db", 1, "1"))
        refusal = {"metadata": {"annotations": {"nodesmith.dev/refused-for": "a plugin said no"}}}
        strategy = {"updateStrategy": {"type": "OnDelete"}}
        world.patch(STATEFUL_SET, "default/db", {"spec": {"template": refusal, **strategy}})
        await world.until(lambda: world.rollbacks, seconds=480)
        assert (world.rollbacks[0]["cause"], world.launches) == ("Stranded", 1)
        assert big in names(world)

    @virtual
    async def test_leftover_marks_and_fences_are_removed_at_start(self):
        world = Layout()
        (node,) = await world.add_nodes("s2")
        await world.kill()
        taints = [{"key": keys.DISRUPTED, "effect": "NoSchedule"}, {"key": keys.FENCE, "effect": "PreferNoSchedule"}]
        labels = {keys.EXCLUDE_FROM_LOAD_BALANCERS: "karpenter"}
        world.patch(NODE, node, {"spec": {"taints": taints}, "metadata": {"labels": labels}})
        world.start()
        await world.run(seconds=2)
        assert world.nodes[0].spec.taints == ()
        assert keys.EXCLUDE_FROM_LOAD_BALANCERS not in world.nodes[0].metadata.labels

    @pytest.mark.parametrize("edit", [{"budgets": [{"nodes": "0"}]}, {"consolidateAfter": "Never"}])
    @virtual
    async def test_freezing_the_pool_stops_a_move_that_has_evicted_nothing(self, edit):
        world, big = await oversized()
        await world.until(lambda: world.marked)
        world.edit_pool("default", {"disruption": edit})
        await world.run(minutes=5)
        assert (big in names(world), world.evictions, world.marked) == (True, [], [])

    @virtual
    async def test_a_protection_added_while_a_write_is_retried_is_honoured(self):
        world, _ = await oversized()

        def fail(request):
            if request.kind is NODE and keys.EXCLUDE_FROM_LOAD_BALANCERS in str(request.body):
                world.patch(POD, world.pods("web")[0].key, {"metadata": {"annotations": PROTECTED}})
                world.network.before.clear()
                raise ApiError("the webhook is down", 500)

        world.network.before.append(fail)
        await world.settles()
        assert (world.evictions, len(world.rollbacks)) == ([], 1)

    @pytest.mark.parametrize("replicas", [0, 1])
    @virtual
    async def test_a_node_that_cannot_be_marked_is_tried_ever_more_rarely(self, replicas):
        world, _ = await oversized(pod=m.deployment("web", replicas, "1"))

        def refuse(request):
            if request.verb == "patch" and request.kind is NODE:
                raise Refused("denied by policy", 403)

        world.network.before.append(refuse)
        await world.run(minutes=10)
        assert (len(world.rollbacks), world.staying()) == (5, {"Backoff"})

    @virtual
    async def test_the_grace_period_of_a_pod_that_is_gone_does_not_extend_the_deadline(self):
        pod = m.deployment("api", 2, "500m", terminationGracePeriodSeconds=7200)
        world, _ = await oversized(m.pdb("api", maxUnavailable=1), pod=pod)
        world.cluster.kubelets.break_image("pause")
        await world.run(minutes=5)
        assert world.staying() == {"Draining", "HeldForMove"}
        assert any("draining it: PodDisruptionBudget default/api" in said for said in world.events("DisruptionBlocked"))
        await world.run(minutes=7)
        assert [line["cause"] for line in world.rollbacks] == ["DrainTimeout"]

    @virtual
    async def test_refusals_between_successes_do_not_add_up_to_the_limit(self):
        pool, pod = frozen_pool(settings={"max-eviction-attempts": "5"}), m.deployment("api", 6, "300m")
        world, _ = await oversized(pool, m.pdb("api", maxUnavailable=1), pod=pod, timings=Timings(pod_start=10))
        await world.settles()
        assert (world.fleet, world.rollbacks) == (["s2"], [])


@virtual
async def test_moves_that_could_spoil_each_others_replacements_take_turns():
    sizes = m.among(keys.INSTANCE_TYPE, "s2", "s8")
    world = Layout(frozen_pool("default", sizes, limits={"cpu": 256}, settings=m.EVERY_SAVING))
    for node in await world.add_nodes(*["s8"] * 30):
        await world.place(node, m.deployment(f"web-{node}", 5, "1"))
    spread = m.spread("spread", keys.HOSTNAME, maxSkew=2)
    world.apply(m.deployment("apart", 30, "600m", affinity=m.apart_from("apart")))
    world.apply(m.deployment("spread", 60, "250m", topologySpreadConstraints=[spread]))
    await world.run(minutes=1)
    await world.thaw({"nodes": "4"})
    await world.run(minutes=1)
    assert (world.rollbacks, "s2" in world.fleet) == ([], True)
