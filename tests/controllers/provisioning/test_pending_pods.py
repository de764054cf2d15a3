"""The provisioner in virtual time: batches, refusals of capacity, faults on the way, and what it tells users."""

import os

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, POD
from nodesmith.controllers.provisioning import claims
from nodesmith.kube.port import ApiError, Refused
from nodesmith.sim.cluster.cloud import Shortage
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.controllers.world import World, virtual
from tests.support.planning import plans

TYPES = tuple(m.instance_type(name, cpu, 8, cpu / 10, spot=cpu / 100) for name, cpu in (("s2", 2), ("s4", 4)))


def creates_claim(request):
    return request.verb == "create" and request.kind is NODE_CLAIM


def claim_times(world):
    return [second for second, change in world.changes if change.kind is NODE_CLAIM and change.old is None]


def refusals(world):
    return [message for message in world.events("FailedScheduling") if message.startswith("No node can be launched")]


async def trickle(world, pods, gap):
    await world.run(seconds=5)
    for number in range(pods):
        world.apply(m.pod(f"p{number}", "500m"))
        await world.run(seconds=gap)
    await world.run(minutes=1)


@virtual
async def test_pods_that_arrive_close_together_are_planned_a_second_after_the_last():
    world = World()
    await trickle(world, 8, 0.5)
    assert (world.fleet, claim_times(world)) == (["s4"], [pytest.approx(9.5, abs=0.3)])


@virtual
async def test_a_batch_closes_after_ten_seconds_however_many_pods_follow():
    world = World()
    await trickle(world, 30, 0.5)
    assert claim_times(world)[0] == pytest.approx(15, abs=0.3)
    assert len(world.running()) == 30


@virtual
async def test_a_later_pod_takes_the_spare_room_of_a_node_on_its_way():
    world = World()
    await trickle(world, 4, 4)
    assert (len(world.claims_ever), len(world.running())) == (1, 4)


@virtual
async def test_a_pod_that_is_gone_before_its_batch_closes_gets_no_node():
    world = World(m.pod("brief"))
    await world.run(seconds=0.7)
    world.delete(POD, "default/brief")
    await world.run(minutes=2)
    assert world.claims_ever == []


@pytest.mark.parametrize(
    ("shortage", "expected"),
    [
        (Shortage(instance_type="s2"), ("s4", "za", "spot")),
        (Shortage(zone="za"), ("s2", "zb", "spot")),
        (Shortage(capacity_type="spot"), ("s2", "za", "on-demand")),
    ],
)
@virtual
async def test_one_claim_falls_back_on_another_type_zone_or_capacity_type(shortage, expected):
    world = World(m.deployment("web", 1), types=TYPES)
    world.cloud.shortages.append(shortage)
    await world.run(minutes=1)
    assert ([machine.offering for machine in world.launched], len(world.claims_ever)) == ([expected], 1)
    assert len(world.running("web")) == 1


@pytest.mark.parametrize("named", [True, False])
@virtual
async def test_a_lighter_pool_takes_over_when_the_heavy_one_has_no_capacity(named):
    heavy = m.pool("heavy", m.among(keys.CAPACITY_TYPE, "spot"), weight=10)
    world = World(heavy, m.pool("light"), m.deployment("web", 1), types=TYPES)
    world.cloud.shortages.append(Shortage(pool="heavy", named=named))
    await world.run(minutes=1)
    assert ([claim.pool_name for claim in world.claims], len(world.running("web"))) == (["light"], 1)


@virtual
async def test_pods_that_spread_make_do_with_the_zones_that_have_capacity():
    world = World(m.deployment("web", 6, "1", topologySpreadConstraints=[m.spread("web", keys.ZONE)]))
    world.cloud.shortages.append(Shortage(zone="zc"))
    await world.run(minutes=2)
    assert len(world.running("web")) == 6


@virtual
async def test_a_shortage_of_everything_is_tried_seldom_and_ends_by_itself():
    world = World(m.deployment("web", 1))
    world.cloud.shortages.append(Shortage())
    await world.run(minutes=30)
    assert len(world.claims_ever) <= 11
    assert "out of capacity" in refusals(world)[0]
    world.cloud.shortages.clear()
    await world.run(minutes=5)
    assert len(world.running("web")) == 1


def busy_world(**options):
    spread = m.deployment("spread", 3, "1", topologySpreadConstraints=[m.spread("spread", keys.ZONE)])
    return World(m.pool(after="Never"), spread, m.deployment("plain", 3, "1"), **options)


async def assert_bought_once(world):
    await world.run(minutes=10)
    assert (len(world.claims_ever), len(world.launched), len(world.running())) == (3, 3, 6)


@pytest.mark.parametrize("kind", [NODE_CLAIM, NODE, POD], ids=lambda kind: kind.name)
@virtual
async def test_a_lagging_watch_causes_no_second_launch(kind):
    world = busy_world()
    world.network.lags[kind] = 45
    await assert_bought_once(world)


@pytest.mark.parametrize("second", [0.5, 1.07, 1.2, 10, 27, 31])
@virtual
async def test_a_restart_causes_no_second_launch(second):
    world = busy_world()
    await world.run(seconds=second)
    await world.restart()
    await assert_bought_once(world)


@pytest.mark.parametrize("lost", ["request", "reply"])
@virtual
async def test_a_lost_message_causes_no_second_launch(lost):
    world, losses = busy_world(), []

    def lose(request):
        if creates_claim(request) and len(losses) < 2:
            losses.append(request)
            raise ApiError("the connection was reset")

    world.network.lags[NODE_CLAIM] = 45
    (world.network.before if lost == "request" else world.network.after).append(lose)
    await assert_bought_once(world)
    assert len(losses) == 2


@virtual
async def test_a_slow_boot_causes_no_second_launch():
    await assert_bought_once(busy_world(boot=NodeBootSettings(seconds=500, unready_seconds=200)))


@virtual
async def test_a_pool_whose_claims_the_api_server_refuses_gives_way():
    world = World(m.pool("heavy", weight=10), m.pool("light"), m.deployment("web", 1))

    def refuse(request):
        if creates_claim(request) and request.body["metadata"]["labels"][keys.NODE_POOL] == "heavy":
            raise Refused("denied by policy", 403)

    world.network.before.append(refuse)
    await world.run(minutes=2)
    assert [claim.pool_name for claim in world.claims] == ["light"]


@virtual
async def test_a_pod_is_told_once_where_it_should_go():
    world = World(m.deployment("web", 1), boot=NodeBootSettings(seconds=120))
    await world.run(minutes=5)
    assert world.events("Nominated") == [f"Pod should schedule on: nodeclaim/{world.claims[0].name}"]


@virtual
async def test_the_reason_that_matters_is_not_crowded_out_by_other_teams_pools():
    others = (m.pool(f"team-{n}", labels={"team": str(n)}) for n in range(20))
    world = World(*others, m.pool("mine", labels={"team": "x"}, limits={"cpu": 0}))
    world.apply(m.pod("odd", nodeSelector={"team": "x"}))
    await world.run(minutes=1)
    assert refusals(world)[-1].startswith("No node can be launched: nodepool mine: another node would exceed its limit")


@virtual
async def test_the_class_of_another_providers_pool_is_not_called_missing():
    ref = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
    world = World(m.pool(template={"nodeClassRef": ref}), m.pod("odd"))
    await world.run(minutes=1)
    why = "nodepool default refers to EC2NodeClass.karpenter.k8s.aws, which is not this provider's"
    assert refusals(world) == [f"No node can be launched: {why}"]


@virtual
async def test_a_pod_that_fits_nowhere_is_told_why_until_a_pool_suits_it():
    world = World(m.pod("odd", nodeSelector={"team": "x"}), m.deployment("web", 1))
    await world.run(minutes=2)
    assert refusals(world) == ["No node can be launched: nodepool default: the pod's nodeSelector requires team In [x]"]
    assert (len(world.running()), world.metric("karpenter_scheduler_unschedulable_pods_count")) == (1, 1)
    world.apply(m.pool("team", labels={"team": "x"}))
    await world.run(minutes=1)
    assert (len(world.running()), world.metric("karpenter_scheduler_unschedulable_pods_count")) == (2, 0)


@virtual
async def test_an_invalid_pool_does_not_stop_a_good_one():
    bad = m.pool("bad", weight=10, template={"taints": [{"key": "not a key", "effect": "NoSchedule"}]})
    world = World(bad, m.pool("good"), m.deployment("web", 1, tolerations=[{"operator": "Exists"}]))
    await world.run(minutes=1)
    assert ([claim.pool_name for claim in world.claims], len(world.running())) == (["good"], 1)
    ready = {pool.name: pool.status.condition("Ready").status for pool in world.cluster.all(NODE_POOL)}
    assert ready == {"bad": "False", "good": "True"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("NODESMITH_PLAN_SEEDS", 20))))
@virtual
async def test_buying_comes_to_an_end_on_random_pools_and_pods(seed):
    manifests = plans.ScenarioMaker(seed).scenario().manifests
    pods = [manifest for manifest in manifests if manifest["kind"] == "Pod" and "nodeName" not in manifest["spec"]]
    bare = [model.with_metadata(pod, ownerReferences=[]) | {"status": {}} for pod in pods]
    rest = [manifest for manifest in manifests if manifest["kind"] in ("NodePool", "DaemonSet")]
    world = World(*rest, *bare, types=plans.TYPES, seed=seed)
    await world.run(minutes=15)
    await world.stays_quiet(minutes=10)


@virtual
async def test_a_claim_gets_no_name_that_another_has(monkeypatch):
    monkeypatch.setattr(claims, "_NAME_LETTERS", "bc")  # 32 names
    world = World(m.deployment("web", 12, affinity=m.apart_from("web")))
    await world.run(seconds=5)
    world.scale("web", 24)
    await world.run(seconds=5)
    assert (len(world.claims), sum(map(creates_claim, world.network.requests))) == (24, 24)


@pytest.mark.parametrize(("gap", "earliest", "latest"), [(1, 25, 40), (2.5, 30, 52), (100, 0, 22)])
@virtual
async def test_a_pod_that_loses_its_place_waits_a_little_while_the_scheduler_fills_the_nodes(gap, earliest, latest):
    world = World(m.pool("default", m.among(keys.INSTANCE_TYPE, "s4"), after="Never"), types=TYPES)
    small = [m.pod(f"small-{number:02}", "40m", memory="1Mi", schedulerName="slow") for number in range(50)]
    world.apply(*small, *(m.pod(f"large-{number}", "3", schedulerName="slow") for number in range(2)))
    for pod in world.pods():
        world.patch(POD, pod.key, {"status": model.pending({})["status"]}, status=True)
    await world.run(minutes=1)
    assert len(world.claims) == 2

    began, node = world.seconds, world.nodes[0].name
    for number in range(50):
        world.cluster.server.bind(f"default/small-{number:02}", node, "scheduler")
        if number >= 25 and len(world.claims) == 2:  # by now a large pod no longer fits there
            await world.run(seconds=gap)
    await world.run(seconds=30)
    assert earliest <= claim_times(world)[2] - began <= latest
