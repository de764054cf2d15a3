"""An undeclared taint that comes after a young node's first workload."""

import pytest

from nodesmith.api import keys
from tests.analysis.snapshot.test_pod_rules import versions
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.sim.simulating import run, scenario

POOL = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), m.among(keys.INSTANCE_TYPE, "s16"), after="30s")
GROWTH = {"at": "1m", "every": "1m", "times": 6, "scale": {"target": "deployment/web", "replicas": [3, 4, 5, 6, 7, 8]}}
RESTARTS = {"at": "70s", "every": "1m", "restartController": {}}


@pytest.mark.parametrize(("effect", "steps"), [("NoExecute", []), ("NoExecute", [RESTARTS]), ("NoSchedule", [GROWTH])])
def test_a_taint_that_every_new_node_gets_costs_one_more_node(tmp_path, effect, steps):
    late = {"lateTaint": {"key": "agent/x", "effect": effect, "appears": "20s", "stays": "5m"}}
    outcome = run(tmp_path, POOL, m.deployment("web", 2, "1"), scenario(late, *steps), span="20m")
    assert (outcome.launches, outcome.pending_pods, outcome.violations) == (2, [], [])


@pytest.mark.parametrize(
    ("expected", "age", "passes"),
    [("acme/a,acme/x", 240, True), ("acme/a", 240, False), (None, 240, False), ("acme/x", 1000, False)],
)
def test_only_an_expected_taint_passes_and_only_while_the_node_is_young(tmp_path, expected, age, passes):
    node = model.ready_node(
        "young",
        age=age,
        pods=model.replicas("web", 1),
        taints=[{"key": "acme/x", "effect": "NoSchedule"}],
        annotations=expected and {keys.EXPECTED_TAINTS: expected},
    )
    node[0]["spec"]["taints"] = []  # the claim does not declare it
    clock = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "n", "creationTimestamp": model.stamp(0)}}
    for cluster in versions(tmp_path, node, m.pool("default"), clock):
        (state,) = (state for state in cluster.nodes.values() if state.claim)
        assert (not state.shape.taints) == passes
