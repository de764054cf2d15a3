"""Which pinned pods hold their node."""

import pytest

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.lost_work import pinned_pods
from tests.api.core.test_pods import BY_HOSTNAME, BY_NAME, named, required
from tests.support import manifests as m
from tests.support.cluster import model


def node_with(owner, name="a", app="p", first=0, **spec):
    return model.ready_node(name, pods=model.replicas(app, 1, first=first, owner=owner, **spec))


def drifted(claim, *rest):
    status = claim["status"] | {"conditions": [*claim["status"]["conditions"], *model.conditions("Drifted")]}
    return [claim | {"status": status}, *rest]


def safe_to_evict(claim, node, pod):
    return [claim, node, model.with_metadata(pod, annotations={keys.SAFE_TO_EVICT: "true"})]


NOTEBOOK, ON_B = node_with("Notebook", **BY_NAME), required(named("b"))
LENIENT = model.with_metadata(m.pool("default"), annotations={keys.OWN_PREFIX + "consolidate-bare-pods": "true"})
CASES = {
    "a notebook": (NOTEBOOK, True),
    "a build": (node_with("BuildAgent", **BY_HOSTNAME), True),
    "two notebooks": ([NOTEBOOK, node_with("Notebook", "b", "q", **ON_B)], True),
    "on each node": ([node_with("Collector", **BY_NAME), node_with("Collector", "b", first=1, **ON_B)], False),
    "by its kind": (node_with("ExtendedDaemonSetReplicaSet", **BY_NAME), False),
    "by its kind and its pin": (node_with("LogAgent", **BY_NAME), False),
    "by its priority": (node_with("Collector", priorityClassName="system-node-critical", **BY_NAME), False),
    "safe to evict": (safe_to_evict(*NOTEBOOK), False),
    "waived by the pool": ([NOTEBOOK, LENIENT], False),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pinned_pod_holds_its_node_unless_it_is_shown_to_be_an_agent(case):
    manifests, held = CASES[case]
    cluster = model.build(manifests)
    assert [why.object for why in pinned_pods(cluster, cluster.nodes["a"])] == ["pod/default/p-0"] * held
    assert any("a" in move.remove for move in make_plan(cluster, Policy()).moves) != held


@pytest.mark.parametrize(("budget", "reasons"), [("1", ["Drifted"]), ("0", [])])
def test_only_drift_takes_a_pinned_pods_node(budget, reasons):
    pool = m.pool("default")
    pool["spec"]["disruption"] = {"budgets": [{"nodes": budget, "reasons": ["Drifted"]}]}
    assert [move.reason for move in make_plan(model.build([drifted(*NOTEBOOK), pool]), Policy()).moves] == reasons
