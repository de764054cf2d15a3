"""The limit on pods for each host is what the scheduling rules themselves allow."""

import math

import pytest

from nodesmith.api import keys
from nodesmith.scheduling.host_limits import most_per_host
from nodesmith.scheduling.rules import inter_pod_refusal
from tests.support import manifests as m
from tests.support.cluster import model

ENOUGH = 10


def with_port(pod):
    pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return pod


def spreading(app, key):
    return m.pod("web", topologySpreadConstraints=[m.spread(app, key, maxSkew=3)])


CASES = {
    "no rule": (m.pod("web"), math.inf),
    "a host port": (with_port(m.pod("web")), 1),
    "anti-affinity to itself": (m.pod("web", affinity=m.apart_from("web")), 1),
    "anti-affinity to others": (m.pod("web", affinity=m.apart_from("db")), math.inf),
    "a spread over hosts": (spreading("web", keys.HOSTNAME), 3),
    "a spread of others": (spreading("db", keys.HOSTNAME), math.inf),
    "a spread over zones": (spreading("web", keys.ZONE), math.inf),
}


@pytest.mark.parametrize(("pod", "most"), CASES.values(), ids=CASES)
def test_a_host_takes_as_many_pods_as_the_limit_says(pod, most):
    cluster = model.build(model.pending(pod), model.ready_node("a"), model.ready_node("empty"))
    (state,), node, placed = cluster.unbound, cluster.nodes["a"], 0
    while placed < ENOUGH and not inter_pod_refusal(cluster, state, state.cls.needs.required, node):
        cluster.put(state, node)
        placed += 1
    assert (most_per_host(state.cls, state.cls.needs.required), placed) == (most, min(most, ENOUGH))
