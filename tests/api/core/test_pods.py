"""Which pods come with their node, and which are a reason to have one."""

import pytest

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.api.kinds import POD
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r


def required(*terms):
    return {"affinity": {"nodeAffinity": {r.REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def named(*names):
    return {"matchFields": [m.among("metadata.name", *names)]}


BY_NAME, BY_HOSTNAME = required(named("a")), {"nodeSelector": {keys.HOSTNAME: "a"}}


@pytest.mark.parametrize(
    ("owner", "spec", "daemon"),
    [
        ("Collector", BY_NAME, True),
        ("Collector", required(named("a") | r.in_zone("za"), named("a") | r.in_zone("zb")), True),
        ("NodeAgent", BY_HOSTNAME, True),
        ("NodeAgent", required({"matchExpressions": [m.among(keys.HOSTNAME, "a")]}), True),
        ("ExtendedDaemonSetReplicaSet", {}, True),
        ("NodeAgent", {}, False),
        ("Collector", BY_HOSTNAME, False),
        ("Collector", required(named("a"), named("b")), False),
        ("Collector", required(named("a"), r.in_zone("za")), False),
        ("Workflow", BY_NAME | {"restartPolicy": "Never"}, False),
        ("Database", BY_NAME | {"volumes": r.mounts("data")}, False),
        *((kind, pin, False) for kind in ("ReplicaSet", "StatefulSet", "Job") for pin in (BY_NAME, BY_HOSTNAME)),
        (None, BY_NAME, False),
    ],
)
def test_a_per_node_agent_is_a_daemon(owner, spec, daemon):
    manifest = m.pod("p", **spec)
    pod = m.typed(POD, model.bound(model.owned(manifest, owner, "x") if owner else manifest, "a"))
    assert (pod.is_daemon, pod.is_workload) == (daemon, not daemon)


@pytest.mark.parametrize(("owner", "moves"), [("NodeAgent", [("Empty", ["a"])]), ("ReplicaSet", [])])
def test_a_pinned_agent_does_not_hold_its_node_and_a_pinned_replica_does(owner, moves):
    cluster = model.build(model.ready_node("a", pods=model.replicas("p", 1, owner=owner, **BY_NAME)))
    assert [(move.reason, move.remove) for move in make_plan(cluster, Policy()).moves] == moves
