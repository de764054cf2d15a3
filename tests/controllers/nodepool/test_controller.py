from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE, NODE_CLAIM, NODE_POOL
from nodesmith.controllers.nodepool.controller import NodePoolController
from nodesmith.sim.observer import USER
from tests.support.controllers.bench import Bench, virtual
from tests.support.manifests import CLASS_REF, among, node_class, pool

HASH = "7428780003907761376"
SIZE = {"cpu": "2", "memory": "8Gi", "pods": "110"}
NOTHING = dict.fromkeys(("cpu", "memory", "pods", "ephemeral-storage", "nodes"), "0")


async def running(*manifests, bench=None):
    bench = bench or Bench()
    bench.add(*manifests)
    bench.start(NodePoolController(bench.ctx).run())
    await bench.settle()
    return bench


def stamp(value, version):
    return {keys.POOL_HASH: value, keys.POOL_HASH_VERSION: version}


def status(bench, name="default"):
    return bench.server.get(NODE_POOL, name).status


def annotations(bench, kind, name):
    return bench.server.get(kind, name).metadata.annotations


@virtual
async def test_a_good_pool_gets_ready_and_is_then_left_alone():
    bench = await running(node_class(), pool())
    assert {(c.type, c.status, c.observed_generation) for c in status(bench).conditions} == {
        ("NodeRegistrationHealthy", "Unknown", 1),
        *((type_, "True", 1) for type_ in ("ValidationSucceeded", "NodeClassReady", "Ready")),
    }
    assert (status(bench).resources, status(bench).node_class_observed_generation) == (NOTHING, 1)
    assert annotations(bench, NODE_POOL, "default") == stamp(HASH, "v3") | {keys.TAKEOVER: '{"version":1}'}
    assert [event["type"] for event in bench.events("Ready")] == ["Normal"]
    assert not any("spec" in write.body for write in bench.network.writes)
    bench.network.writes.clear()
    bench.start(NodePoolController(bench.ctx).run())  # as after a restart
    await bench.settle(86400)
    assert bench.network.writes == []


@virtual
async def test_a_pool_of_another_provider_is_not_touched():
    bench = await running(pool(template={"nodeClassRef": CLASS_REF | {"kind": "OtherClass"}}))
    assert bench.network.writes == []


@virtual
async def test_an_invalid_pool_says_why_until_it_is_fixed_and_the_others_go_on():
    bench = await running(node_class(), pool("bad", among("a", "b c"), template={"expireAfter": "9999999h"}), pool())
    invalid = status(bench, "bad").condition("ValidationSucceeded")
    assert (invalid.status, invalid.reason) == ("False", "NodePoolValidationFailed")
    assert "requirements[0].values[0]" in invalid.message
    assert "expireAfter" in invalid.message
    assert (status(bench, "bad").is_true("Ready"), status(bench).is_true("Ready")) == (False, True)
    assert [e["involvedObject"]["name"] for e in bench.events("ValidationSucceeded") if e["type"] == "Warning"] == [
        "bad"
    ]
    bench.patch(NODE_POOL, "bad", spec={"template": {"spec": {"requirements": [], "expireAfter": "Never"}}})
    await bench.settle()
    assert status(bench, "bad").is_true("Ready")


@virtual
async def test_readiness_follows_the_class():
    bench = await running(pool())

    async def reason():
        await bench.settle()
        return status(bench).condition("NodeClassReady").reason, status(bench).is_true("Ready")

    assert await reason() == ("NodeClassNotFound", False)
    bench.add(node_class() | {"metadata": {"name": "default", "finalizers": ["test/hold"]}})
    assert await reason() == ("NodeClassReady", True)
    for state, expected in (("Unknown", "NodeClassReadinessUnknown"), ("False", "NoSubnets")):
        ready = {"type": "Ready", "status": state, "reason": "NoSubnets"}
        bench.server.set_conditions(KWOK_NODE_CLASS, "default", [ready], USER)
        assert await reason() == (expected, False)
    bench.server.delete(KWOK_NODE_CLASS, "default", USER)
    assert await reason() == ("NodeClassTerminating", False)


@virtual
async def test_bad_settings_and_budgets_keep_warning_but_do_not_stop_provisioning():
    freeze = {"nodes": "0", "schedule": "0 9 * * 7", "duration": "1h"}
    bench = await running(node_class(), pool(settings={"node-fee": "cheap"}, budgets=[freeze]))
    await bench.settle(3600)
    assert status(bench).is_true("Ready")
    for reason, field in (("InvalidSetting", "nodesmith.dev/node-fee"), ("InvalidBudget", "budgets[0].schedule")):
        (event,) = bench.events(reason)
        assert (event["type"], event["count"], field in event["message"]) == ("Warning", 3, True)


@virtual
async def test_a_template_edit_changes_the_pools_hash_and_not_its_claims():
    bench = await running(node_class(), pool())
    bench.add_claim("current", stamp(HASH, "v3"))
    bench.add_claim("foreign", stamp("1", "v2"))
    bench.patch(NODE_POOL, "default", spec={"template": {"spec": {"expireAfter": "720h"}}})
    await bench.settle()
    assert annotations(bench, NODE_POOL, "default").items() >= stamp("12745407319442031341", "v3").items()
    assert annotations(bench, NODE_CLAIM, "current") == stamp(HASH, "v3")
    assert annotations(bench, NODE_CLAIM, "foreign") == stamp("1", "v2")


@virtual
async def test_another_hash_version_is_migrated_claims_first_and_drifts_nothing_new():
    bench = Bench()
    bench.add_claim("old", stamp("1", "v2"))
    bench.add_claim("unstamped")
    bench.add_claim("drifted", stamp("0", "v2"), conditions=[{"type": "Drifted", "status": "True"}])
    bench.add_claim("ours", stamp("7", "v3"))
    await running(
        node_class(), pool() | {"metadata": {"name": "default", "annotations": stamp("1", "v2")}}, bench=bench
    )
    assert {name: annotations(bench, NODE_CLAIM, name) for name in bench.server.all(NODE_CLAIM)} == {
        "old": stamp(HASH, "v3"),
        "unstamped": stamp(HASH, "v3"),
        "drifted": stamp("0", "v3"),
        "ours": stamp("7", "v3"),
    }
    assert [write.kind for write in bench.network.writes[:4]] == [NODE_CLAIM] * 3 + [NODE_POOL]


@pytest.mark.parametrize(
    ("kind", "patch", "recovers"),
    [
        (NODE_POOL, {"spec": {"weight": 5}}, True),
        (KWOK_NODE_CLASS, {"spec": {"nodeRegistrationDelay": "1s"}}, True),
        (NODE_POOL, {"metadata": {"annotations": {"a": "b"}}}, False),
        (KWOK_NODE_CLASS, {"metadata": {"labels": {"a": "b"}}}, False),
    ],
)
@virtual
async def test_only_an_edit_of_a_spec_ends_a_launch_pause(kind, patch, recovers):
    bench = await running(node_class(), pool())
    bench.ctx.launch_failures.pool_failed("default", "it failed", timedelta(minutes=5))
    bench.patch(kind, "default", **patch)
    await bench.settle()
    assert ("default" not in bench.ctx.launch_failures.launch_backoffs()) == recovers
    generation = bench.server.get(KWOK_NODE_CLASS, "default").metadata.generation
    assert status(bench).node_class_observed_generation == generation


@virtual
async def test_usage_follows_a_node_from_launch_to_deletion():
    bench = await running(node_class(), pool())

    async def usage():
        await bench.settle()
        assert status(bench).resources["nodes"] == str(status(bench).nodes)
        return status(bench).resources

    bench.add_claim("a")
    assert await usage() == NOTHING
    bench.patch(NODE_CLAIM, "a", status={"providerID": "kwok://a", "capacity": SIZE | {"x.test/gpu": "1"}})
    predicted = NOTHING | SIZE | {"x.test/gpu": "1", "nodes": "1"}
    assert await usage() == predicted
    bench.add_node("a", capacity=SIZE | {"memory": "7Gi", "x.test/gpu": "0"})
    assert await usage() == predicted | {"memory": "7Gi"}
    bench.patch(NODE, "a", metadata={"labels": {keys.INITIALIZED: "true"}})
    assert await usage() == predicted | {"memory": "7Gi", "x.test/gpu": "0"}
    bench.server.delete(NODE_CLAIM, "a", USER)
    assert await usage() == NOTHING


@virtual
async def test_a_burst_of_launches_is_one_write():
    bench = await running(node_class(), pool())
    bench.network.writes.clear()
    for number in range(50):
        bench.add_claim(f"c{number}", providerID=f"kwok://{number}", capacity=SIZE)
        await bench.settle(0.02)
    await bench.settle()
    assert (status(bench).resources["cpu"], len(bench.network.writes)) == ("100", 1)
