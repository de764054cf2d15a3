import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import Taint
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL
from nodesmith.kube.port import ApiError, Refused
from nodesmith.sim.cluster.context import NodeBootSettings, UndeclaredTaint
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual

NET, DISK = ({"key": key, "effect": "NoExecute"} for key in ("net.test/wait", "disk.test/wait"))
STRANGE = Taint("agent.test/not-ready", effect="NoSchedule")


def join_bare(world, name):
    """As kwok's nodes do."""
    spec = {
        "providerID": world.claims[0].status.provider_id,
        "taints": [{"key": keys.UNREGISTERED, "effect": "NoExecute"}],
    }
    world.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec})


def taint_keys(node):
    return {taint.key for taint in node.spec.taints if not taint.key.startswith("node.kubernetes.io/")}


@pytest.mark.parametrize("watching", [True, False])
@virtual
async def test_a_node_that_joins_bare_gets_all_its_taints(watching):
    world = World(claim("a", taints=[NET], startupTaints=[DISK]), pool=None, boot=NodeBootSettings(joins=False))
    await world.run(seconds=5)
    if not watching:
        await world.kill()
    join_bare(world, "bare")
    if not watching:
        world.start()
    await world.run(seconds=5)
    assert taint_keys(world.nodes[0]) == {NET["key"], DISK["key"]}


@virtual
async def test_taints_that_were_all_cleared_before_our_write_stay_cleared():
    world = World(claim("a", startupTaints=[NET, DISK]), pool=None, boot=NodeBootSettings(startup_taint_seconds=0.5))
    world.network.lags[NODE] = 2
    await world.run(minutes=1)
    assert (taint_keys(world.nodes[0]), world.nodes[0].initialized) == (set(), True)


@virtual
async def test_a_taint_that_was_cleared_while_we_were_down_stays_cleared():
    boot = NodeBootSettings(startup_taint_seconds={NET["key"]: 1})
    world = World(claim("a", startupTaints=[NET, DISK]), pool=None, boot=boot)
    await world.run(seconds=5)
    await world.restart(down_seconds=60)
    await world.run(seconds=5)
    assert taint_keys(world.nodes[0]) == {DISK["key"]}
    assert DISK["key"] in world.claims[0].status.condition("Initialized").message


@virtual
async def test_time_with_no_controller_is_not_held_against_a_node():
    world = World(claim("a", startupTaints=[NET]), pool=None, boot=NodeBootSettings(startup_taint_seconds=1260))
    await world.run(seconds=5)
    await world.restart(down_seconds=1200)
    await world.run(minutes=5)
    assert world.claims[0].status.is_true("Ready")


@pytest.mark.parametrize("error", [Refused("denied by policy", 403), ApiError("denied by policy: no webhook", 500)])
@pytest.mark.parametrize("relents", [True, False])
@virtual
async def test_a_node_that_may_not_be_registered_says_why_and_keeps_its_deadline(relents, error):
    def refuse(request):
        if request.verb == "patch" and request.kind is NODE:
            raise error

    world = World(claim("a"), pool=None)
    world.network.before.append(refuse)
    await world.run(minutes=13)
    registered = world.claims[0].status.condition("Registered")
    assert (registered.status, registered.reason) == ("False", "RegistrationRefused")
    assert "denied by policy" in registered.message
    if relents:
        world.network.before.clear()
    await world.run(minutes=5)
    assert [left.status.is_true("Ready") for left in world.claims] == ([True] if relents else [])
    assert (len(world.nodes), len(world.events("RegistrationTimeout"))) == ((1, 0) if relents else (0, 1))


@pytest.mark.parametrize(("twins", "reason"), [(0, "NodeNotFound"), (2, "MultipleNodesFound")])
@virtual
async def test_a_claim_that_cannot_register_goes_after_fifteen_minutes(twins, reason):
    world = World(claim("a"), pool=None, boot=NodeBootSettings(joins=False))
    await world.run(seconds=5)
    await world.kill()
    for number in range(twins):
        join_bare(world, f"twin-{number}")
    world.start()
    await world.run(seconds=890)
    assert world.claims[0].status.condition("Registered").reason == reason
    await world.run(seconds=10)
    assert (world.claims, world.nodes, world.instances) == ([], [], [])
    assert world.metric("karpenter_nodeclaims_disrupted_total", reason="registration_timeout") == 1


@pytest.mark.parametrize("launch_fault", [None, "fails"])
@pytest.mark.parametrize(("names", "health"), [("a", "Unknown"), ("ab", "False")])
@virtual
async def test_a_timeout_counts_once_against_its_pool_however_often_the_deletion_fails(names, health, launch_fault):
    failures = [ApiError("try again", 500)] * 5

    def fail(request):
        if request.verb == "delete" and request.kind is NODE_CLAIM and failures:
            raise failures.pop()

    world = World(idle_pool(), *(claim(name, pool="default") for name in names), boot=NodeBootSettings(joins=False))
    world.cloud.launch_fault = lambda _: launch_fault
    world.network.before.append(fail)
    await world.run(minutes=17)
    assert (failures, world.claims) == ([], [])
    assert world.cluster.get(NODE_POOL, "default").status.condition("NodeRegistrationHealthy").status == health


@pytest.mark.parametrize(
    ("boot", "named"),
    [
        (NodeBootSettings(startup_taint_seconds=None), "net.test/wait"),
        (NodeBootSettings(taints=(UndeclaredTaint(STRANGE),)), STRANGE.key),
        (NodeBootSettings(taints=(UndeclaredTaint(STRANGE, appears=60),)), STRANGE.key),
        (NodeBootSettings(becomes_ready=False), "not Ready"),
    ],
)
@virtual
async def test_an_unusable_node_is_given_up_at_the_pools_timeout_even_across_a_restart(boot, named):
    world = World(
        idle_pool(settings={"initialize-timeout": "5m"}),
        claim("a", pool="default", startupTaints=[NET]),
        m.daemon_set("agent", tolerations=[{"operator": "Exists"}]),
        boot=boot,
    )
    await world.run(seconds=200)
    await world.restart()
    await world.run(seconds=95)
    assert not world.claims[0].deleting
    await world.run(seconds=15)
    assert (world.claims, world.instances, world.context.launch_failures.launch_backoffs()) == ([], [], {})
    assert named in world.events("InitializationTimeout")[0]
    assert any(named in line.get("why", "") for line in world.logs)


@virtual
async def test_repeated_failures_pause_the_pool_until_a_node_proves_usable():
    world = World(
        idle_pool(settings={"initialize-timeout": "2m"}), boot=NodeBootSettings(taints=(UndeclaredTaint(STRANGE),))
    )
    for name in ("first", "second"):
        world.apply(claim(name, pool="default"))
        await world.run(seconds=121)
    assert STRANGE.key in world.context.launch_failures.launch_backoffs()["default"].message
    world.cloud.boot = NodeBootSettings()
    world.apply(claim("third", pool="default"), m.deployment("web", 1))
    await world.run(seconds=40)
    assert world.context.launch_failures.launch_backoffs() == {}


@pytest.mark.parametrize(
    ("taint", "more", "annotations"),
    [
        pytest.param(UndeclaredTaint(STRANGE, lasts=600), [], {}, id="it clears in time"),
        pytest.param(UndeclaredTaint(STRANGE, appears=1000), [], {}, id="the node is old"),
        pytest.param(UndeclaredTaint(STRANGE), [], {keys.DO_NOT_DISRUPT: "true"}, id="do-not-disrupt"),
        pytest.param(
            UndeclaredTaint(STRANGE), [m.pod("web", tolerations=[{"operator": "Exists"}])], {}, id="a pod runs"
        ),
        pytest.param(
            UndeclaredTaint(STRANGE, appears=300),
            [m.pod("job", annotations={"nodesmith.dev/run-time": "9s"})],
            {},
            id="a pod ran",
        ),
        pytest.param(
            UndeclaredTaint(STRANGE),
            [m.pod("web", tolerations=[{"operator": "Exists"}], affinity=m.near("absent"))],
            {},
            id="a pod that waits for it tolerates it",
        ),
    ],
)
@virtual
async def test_an_undeclared_taint_alone_neither_delays_nor_ends_a_node(taint, more, annotations):
    world = World(claim("a", annotations=annotations), *more, pool=None, boot=NodeBootSettings(taints=(taint,)))
    await world.run(seconds=32)
    assert world.nodes[0].initialized
    await world.run(minutes=60)
    assert [made.deleting for made in world.claims] == [False]


@virtual
async def test_a_cordon_never_ends_a_node():
    world = World(claim("a"), pool=None)
    await world.until(lambda: world.nodes)
    world.patch(NODE, world.nodes[0].name, {"spec": {"unschedulable": True}})
    await world.run(minutes=60)
    assert world.claims[0].status.is_true("Ready")


@virtual
async def test_a_node_much_smaller_than_predicted_is_reported():
    world = World(claim("a", resources={"requests": {"cpu": "1"}}), pool=None)
    await world.run(minutes=1)
    assert world.claims[0].status.is_true("ConsistentStateFound")
    world.patch(NODE, world.nodes[0].name, {"status": {"capacity": {"cpu": "1500m"}}}, status=True)
    await world.run(seconds=1)
    assert world.claims[0].status.condition("ConsistentStateFound").reason == "ConsistencyCheckFailed"
    assert "expected 2 of cpu, found 1500m" in world.events("FailedConsistencyCheck")[0]


@virtual
async def test_a_claim_expires_by_its_own_age():
    world = World(claim("a", expireAfter="1h"), claim("b", expireAfter="99999999999h"), pool=None)
    await world.run(minutes=70)
    assert [made.name for made in world.claims] == ["b"]
    assert round(next(second for second, new in world.versions(NODE_CLAIM) if new.deleting)) == 3600
    assert world.metric("karpenter_nodeclaims_disrupted_total", reason="expired") == 1


@virtual
async def test_a_pod_that_selects_by_a_deprecated_label_runs_on_its_first_node():
    selector = {"beta.kubernetes.io/os": "linux", "failure-domain.beta.kubernetes.io/zone": "zb"}
    world = World(m.deployment("web", 1, nodeSelector=selector))
    await world.run(minutes=2)
    assert (len(world.running("web")), len(world.launched)) == (1, 1)
