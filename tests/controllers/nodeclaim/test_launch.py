import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE, NODE_CLAIM
from nodesmith.sim.cluster.cloud import Shortage
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual

CLASS_LABEL = "karpenter.kwok.sh/kwoknodeclass"


@virtual
async def test_a_hand_made_claim_becomes_an_initialized_node():
    wanted = claim("a", "s4", labels={"team": "x"}, annotations={"note": "y", keys.PLANNED_FOR: "default/web"})
    world = World(wanted, pool=None)
    await world.run(seconds=32)
    (made,), (node,) = world.claims, world.nodes
    assert all(made.status.is_true(type_) for type_ in ("Launched", "Registered", "Initialized", "Ready"))
    assert (made.status.node_name, made.status.allocatable["cpu"]) == (node.name, "4")
    assert {"team": "x", CLASS_LABEL: "default", keys.INSTANCE_TYPE: "s4"}.items() <= node.metadata.labels.items()
    assert (node.registered, node.initialized, node.spec.taints) == (True, True, ())
    assert (node.metadata.annotations, node.metadata.finalizers) == ({"note": "y"}, (keys.TERMINATION,))
    assert [owner.uid for owner in node.metadata.owner_references] == [made.metadata.uid]
    assert world.metric("karpenter_nodes_created_total") == 1
    assert world.metric("karpenter_cloudprovider_duration_seconds_count", method="Create") == 1
    assert {"launched nodeclaim", "registered nodeclaim", "initialized nodeclaim"} <= {x["event"] for x in world.logs}


@virtual
async def test_the_finalizer_comes_before_the_launch_and_the_labels_before_the_provider_id():
    world, at_launch = World(claim("a"), pool=None), []
    world.cloud.launch_fault = lambda _: at_launch.append(world.claims[0].metadata.finalizers)
    await world.run(seconds=5)
    first = next(new for _, new in world.versions(NODE_CLAIM) if new.status.provider_id)
    assert (at_launch, first.metadata.labels[keys.INSTANCE_TYPE]) == ([(keys.TERMINATION,)], "s2")


@virtual
async def test_a_settled_node_costs_no_writes():
    world = World(idle_pool(), claim("a", pool="default"))
    await world.run(minutes=2)
    before = len(world.network.writes)
    await world.restart()
    await world.run(minutes=60)
    assert world.network.writes[before:] == []


@virtual
async def test_claims_of_another_class_kind_are_left_alone():
    foreign = claim("a", nodeClassRef={"group": "other.test", "kind": "Other", "name": "x"}, expireAfter="1m")
    world = World(foreign, pool=None)
    await world.run(minutes=30)
    assert (len(world.claims), world.launched, world.network.writes) == (1, [], [])


@virtual
async def test_refused_offerings_are_avoided_by_the_next_launch():
    in_order = {keys.ZONE_ORDER: "za,zb,zc"}
    world = World(idle_pool(), claim("a", pool="default", annotations=in_order))
    world.cloud.shortages = [Shortage(zone="za")]
    await world.run(seconds=5)
    world.cloud.shortages = []
    world.apply(claim("b", pool="default", annotations=in_order))
    await world.run(seconds=5)
    assert [machine.offering.zone for machine in world.launched] == ["zb", "zb"]


@pytest.mark.parametrize("named", [True, False])
@virtual
async def test_with_no_capacity_the_claim_goes_at_once(named):
    world = World(idle_pool(), claim("a", pool="default"))
    world.cloud.shortages = [Shortage(named=named)]
    await world.run(seconds=2)
    failures = world.context.launch_failures
    assert world.claims == []
    assert (len(failures.unavailable()), list(failures.launch_backoffs())) == ((3, []) if named else (0, ["default"]))
    assert world.events("InsufficientCapacityError")
    assert world.metric("karpenter_nodeclaims_disrupted_total", reason="insufficient_capacity") == 1


@pytest.mark.parametrize("fault", ["fails", "hangs"])
@virtual
async def test_a_launch_that_never_works_ends_at_its_deadline_and_holds_up_no_other(fault):
    world, attempts = World(idle_pool(), claim("bad", pool="default"), claim("good")), []
    world.cloud.launch_fault = lambda made: (attempts.append(world.seconds), fault)[1] if made.name == "bad" else None
    await world.run(seconds=299)
    assert [made.status.condition("Launched").reason for made in world.claims] == ["LaunchFailed", "Launched"]
    await world.until(lambda: len(world.claims) == 1, seconds=2)
    assert 3 <= len(attempts) <= 15
    assert "not launched within 5m" in world.context.launch_failures.launch_backoffs()["default"].message
    assert world.metric("karpenter_cloudprovider_errors_total", method="Create") == len(attempts)


@virtual
async def test_a_launch_whose_reply_was_lost_buys_one_instance():
    world = World(claim("a"), pool=None)
    world.cloud.launch_fault = lambda _: "unreported" if world.seconds < 40 else None
    await world.run(minutes=10)
    assert (len(world.launched), world.claims[0].status.is_true("Ready")) == (1, True)


@virtual
async def test_a_claim_that_waited_for_a_controller_is_still_launched():
    world = World(claim("a"), pool=None)
    await world.kill()
    await world.run(minutes=20)
    world.start()
    await world.run(minutes=1)
    assert world.claims[0].status.is_true("Ready")


@virtual
async def test_a_missing_class_ends_the_claim_but_a_lagging_watch_does_not():
    world = World(pool=None)
    await world.run(seconds=1)
    world.network.lags[KWOK_NODE_CLASS] = 20
    world.apply(
        m.node_class("new"), *(claim(name, nodeClassRef=m.CLASS_REF | {"name": name}) for name in ("new", "no"))
    )
    await world.run(seconds=2)
    assert ([made.name for made in world.claims], len(world.launched)) == (["new"], 1)
    assert "KWOKNodeClass no does not exist" in world.events("NodeClassNotReady")[0]


@virtual
async def test_the_class_label_is_back_filled():
    world = World(claim("a"), pool=None)
    await world.run(minutes=1)
    for kind, obj in ((NODE_CLAIM, world.claims[0]), (NODE, world.nodes[0])):
        world.patch(kind, obj.name, {"metadata": {"labels": {CLASS_LABEL: None}}})
    await world.run(seconds=1)
    assert [obj.metadata.labels[CLASS_LABEL] for obj in (*world.claims, *world.nodes)] == ["default", "default"]
