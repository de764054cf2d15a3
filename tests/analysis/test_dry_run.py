"""The dry run beside another controller, in virtual time."""

from datetime import datetime
from random import Random

import pytest
import structlog

from nodesmith.analysis.dry_run import DryRun
from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import assemble
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout
from tests.support.controllers.world import WatchedNetwork, virtual

DRIFTED = {"type": "Drifted", "status": "True", "reason": "AMIDrift", "message": ""}


class Onlooker:
    def __init__(self, world):
        async def inline(planner):
            return planner()

        self.network, self.metrics, self._output = WatchedNetwork(), Metrics(), structlog.testing.LogCapture()
        api, log = world.cluster.client(network=self.network), structlog.wrap_logger(None, [self._output])
        world._spawn(
            DryRun(assemble(api, world.cloud, world.clock, Random(0), Settings(), log, self.metrics, inline)).run()
        )

    def said(self, message):
        assert [line for line in self._output.entries if line["log_level"] != "info"] == []
        assert [request for request in self.network.requests if request.writes] == []
        return [line for line in self._output.entries if line["event"] == message]

    def dollars(self, what):
        samples = (sample for family in self.metrics.snapshot().collect() for sample in family.samples)
        return {s.labels["nodepool"]: s.value for s in samples if s.name == f"nodesmith_dry_run_{what}_dollars_total"}


async def oversized():
    """An s16 with one small pod, and a controller that has gone."""
    world = Layout()
    (big,) = await world.add_nodes("s16")
    await world.place(big, m.deployment("web", 1, "1"))
    await world.run(minutes=1)
    await world.kill()
    await world.thaw()
    return world, big


@virtual
async def test_a_wait_is_logged_once_and_then_its_move():
    world, big = await oversized()
    world.patch(NODE_POOL, "default", {"metadata": {"annotations": {f"{keys.OWN_PREFIX}eviction-price": "2"}}})
    onlooker = Onlooker(world)
    await world.run(minutes=5)
    (wait,) = onlooker.said("would wait to remove a node")
    assert (wait["node"], wait["reason"], onlooker.said("would replace nodes")) == (big, "NotYetWorthMoving", [])
    await world.run(seconds=(datetime.fromisoformat(wait["goes"]) - world.clock.now()).total_seconds() + 120)
    assert [line["evictionCost"] for line in onlooker.said("would replace nodes")] == [2]
    assert onlooker.said("would wait to remove a node") == [wait]


@virtual
async def test_a_move_is_logged_once_and_both_bills_run_on():
    world, big = await oversized()
    onlooker = Onlooker(world)
    await world.run(minutes=30)
    (move,) = onlooker.said("would replace nodes")
    assert (move["remove"], move["launches"][0]["offering"][:3], move["saving"]) == ([big], "s2/", 0.6)
    assert [line["dollarsPerHour"] for line in onlooker.said("the pool's bill")] == [{"now": 0.7, "planned": 0.1}]
    assert onlooker.dollars("spent") == {"default": pytest.approx(0.35, rel=0.01)}
    assert onlooker.dollars("planned") == {"default": pytest.approx(0.05, rel=0.01)}

    world.scale("web", 0)
    await world.run(minutes=30)
    assert [line["remove"] for line in onlooker.said("would remove nodes")] == [[big]]
    assert onlooker.dollars("spent") == {"default": pytest.approx(0.70, rel=0.01)}
    assert onlooker.dollars("planned") == {"default": pytest.approx(0.05, rel=0.02)}


@virtual
async def test_what_it_counts_as_spent_is_the_clouds_bill():
    world = Layout(m.pool())
    onlooker = Onlooker(world)
    for replicas in (3, 12, 1):
        world.apply(m.deployment("web", replicas, "3"))
        await world.run(minutes=10)
    assert onlooker.dollars("spent")["default"] == pytest.approx(world.cloud.bill(), rel=0.05)


@virtual
async def test_a_launch_and_a_refusal_are_news_only_when_they_change():
    world = Layout()
    await world.run(seconds=5)
    await world.kill()
    onlooker = Onlooker(world)
    world.apply(m.deployment("web", 1, "1"), m.pod("giant", "100"))
    await world.run(minutes=5)
    world.scale("web", 3)
    await world.run(minutes=5)
    assert [(line["offering"][:2], line["pods"]) for line in onlooker.said("would launch a node")] == [
        ("s2", 1),
        ("s4", 3),
    ]
    assert [line["pod"] for line in onlooker.said("would launch nothing for a pod")] == ["default/giant"]


@virtual
async def test_drift_is_judged_afresh_and_not_taken_from_the_other_controller():
    world, _ = await oversized()
    onlooker = Onlooker(world)
    world.cloud.image = "newer"
    await world.run(minutes=3)
    assert "not newer" in onlooker.said("would call a node drifted")[0]["why"]
    world.cloud.image = ""
    world.cluster.server.set_conditions(NODE_CLAIM, world.claims[0].name, [DRIFTED], "karpenter")
    await world.run(minutes=3)
    assert [line["recorded"] for line in onlooker.said("would not call a node drifted")] == ["AMIDrift"]
    assert [line["reason"] for line in onlooker.said("would replace nodes")] == ["Drifted", "Underutilized"]


@virtual
async def test_a_hash_that_a_takeover_would_dispute_is_reported():
    world, _ = await oversized()
    stamp = {"metadata": {"annotations": {keys.POOL_HASH: "1234", keys.TAKEOVER: None}}}
    world.patch(NODE_CLAIM, world.claims[0].name, stamp)
    world.patch(NODE_POOL, "default", stamp)
    onlooker = Onlooker(world)
    await world.run(minutes=3)
    assert (len(onlooker.said("would hold off drift")), onlooker.said("would call a node drifted")) == (1, [])
