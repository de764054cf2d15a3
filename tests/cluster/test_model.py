"""The model, kept up to date change by change, is the model that a fresh start would build."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.cluster.model import awaited_name
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import disruption_cost
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r

SEEDS = range(25)


class History(r.Maker):
    """Random changes to a few objects of every kind that the model reads."""

    def __init__(self, seed):
        super().__init__(Random(seed), "h", nodes=4, volumes=4)
        self.objects, self.cluster = {}, model.build(pool=None)

    def advance(self):
        changes = []
        for _ in range(self.one(1, 1, 3, 8)):
            if self.objects and self.chance(0.2):
                gone = self.objects.pop(self.one(*self.objects))
                changes.append(model.change(gone)._replace(object=None))
                continue
            for manifest in model.flat([self.one(*self.makers)(self)]):
                changes.append(model.change(manifest))
                self.objects[changes[-1][:2]] = manifest
        self.cluster.catch_up(changes, self.cluster.now + timedelta(seconds=self.one(1, 60)))

    def some_pod(self):
        pod = self.pod(f"pod{self.random.randrange(8)}")
        pod = model.bound(pod, self.one(*self.node_names)) if self.chance(0.7) else model.pending(pod)
        return model.owned(pod, self.one("ReplicaSet", "ReplicaSet", "DaemonSet"), self.one("agent", "logs"))

    def edited_object(self):
        manifest = self.one(*self.objects.values()) if self.objects else m.pool()
        labels = manifest["metadata"].get("labels", {}) | {self.one("app", "rev", "rack"): self.one("red", "1")}
        edits = [model.deleting(manifest), model.with_metadata(manifest, labels=labels)]
        return self.one(*edits, *[manifest | {"status": {"phase": "Succeeded"}}] * (manifest["kind"] == "Pod"))

    def half_of_ours(self):
        claim, node = model.ready_node(self.one(*self.node_names), zone=self.one(*m.ZONES), age=self.one(0, 3600))
        if self.chance(0.3):
            claim["status"] = {}
        if self.chance(0.3):
            del node["metadata"]["labels"][keys.INITIALIZED]
        node["spec"]["taints"] = [{"key": "t", "effect": "NoSchedule"}] * self.chance(0.3)
        return self.one(claim, node, [claim, node])

    def daemon_set(self):
        pod = self.pod(self.one("agent", "logs"))
        return {"kind": "DaemonSet", "metadata": pod["metadata"], "spec": {"template": pod}}

    def storage(self):
        name = self.one(*self.volume_homes)
        unbound = r.volume_claim(name, self.volume_homes[name], storageClassName="fast")
        parts = [*self.volume(name), unbound, r.storage_class("fast", zones=self.some(m.ZONES))]
        return [*self.some(parts, 3), self.csi_node(self.one(*self.node_names))]

    def surroundings(self):
        labels = self.one(*r.NAMESPACES.values())
        pool = m.pool(settings={"initialize-timeout": self.one("1s", "5m", "2h")})
        return self.one(r.namespace(self.namespace(), labels), self.node(self.one(*self.node_names)), pool)

    makers = (some_pod, some_pod, some_pod, edited_object, half_of_ours, daemon_set, storage, surroundings)


def picture(cluster):
    """All that a planner can read. Classes are told by their needs, since a long-lived model may split them finer."""
    topology = cluster.topology

    def described(cls):
        return cls.needs, cls.identity.namespace, cls.identity.terminating, frozenset(cls.counted_by)

    def contents(node):
        classes = sum((Counter({described(cls): count}) for cls, count in node.classes.items()), Counter())
        requested = {resource: amount for resource, amount in node.requested.items() if amount}
        pods = set(node.pods), {state.pod.key for state in node.workloads}, disruption_cost(node)
        # A long-lived model also knows the attach limits of nodes that have gone.
        shape = replace(node.shape, attach_limits={}) if node.claim else node.shape
        return shape, node.node, node.claim, pods, classes, requested, {**node.ports, **node.attachments}

    return {
        "pods": {key: (state.pod, described(state.cls), state.volumes) for key, state in cluster.pods.all.items()},
        "unbound": {state.pod.key for state in cluster.unbound},
        "terminating": set(cluster.pods.terminating),
        "daemons": {key: described(daemon.cls) for key, daemon in cluster.pods.daemons.items()},
        **{name: contents(node) for name, node in cluster.nodes.items()},
        "tallies": {query: (dict(t.counts), dict(t.repellers)) for query, t in topology.tallies.items()},
        "domains": {s: {key: dict(n) for key, n in d.sizes.items()} for s, d in topology.domains.items()},
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_catching_up_equals_starting_afresh(seed):
    history = History(seed)
    for _ in range(40):
        history.advance()
        fresh = model.build(history.objects.values(), pool=None, now=history.cluster.now)
        assert picture(history.cluster) == picture(fresh)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_copy_is_the_same_and_then_goes_its_own_way(seed):
    history = History(seed)
    for _ in range(30):
        history.advance()
    original, history.cluster = history.cluster, history.cluster.copy()
    before = picture(original)
    assert picture(history.cluster) == before
    for _ in range(10):
        history.advance()
    assert picture(history.cluster) == picture(
        model.build(history.objects.values(), pool=None, now=history.cluster.now)
    )
    assert picture(original) == before


@pytest.mark.parametrize("seed", SEEDS)
def test_trials_and_plans_leave_no_trace(seed):
    history = History(seed)
    cluster = history.cluster
    for _ in range(30):
        history.advance()
    before = picture(cluster)

    def meddle():
        for number, node in enumerate(list(cluster.nodes.values())):
            for state in history.some(cluster.pods.all.values(), 3):
                cluster.put(state, node)
            cluster.add_node(NodeState(f"{len(cluster.nodes)}-{number}-{history.random.random()}", node.shape))
            if history.chance(0.4):
                cluster.reshape(node, history.one(*cluster.nodes.values()).shape)
            elif history.chance(0.4):
                cluster.remove_node(node)

    with cluster.trial():
        meddle()
        between = picture(cluster)
        with cluster.trial():
            meddle()
        assert before != picture(cluster) == between
    plan_provisioning(cluster, Policy(), ObservedState())
    assert picture(cluster) == before


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_left_once_everything_is_deleted(seed):
    history = History(seed)
    for _ in range(40):
        history.advance()
    cluster, left = history.cluster, list(history.objects.values())
    history.random.shuffle(left)
    for manifest in left:
        model.remove(cluster, manifest)
    parts = cluster, cluster.topology, cluster.pods, cluster.pods.volumes
    assert {name: held for part in parts for name, held in vars(part).items() if isinstance(held, dict) and held} == {}


def test_replicas_share_a_class_until_a_selector_tells_them_apart():
    cluster = model.build([m.pod(f"db-{i}", app="db", labels={"ordinal": str(i)}) for i in range(3)])
    assert len({state.cls for state in cluster.pods.all.values()}) == 1
    model.apply(cluster, m.pod("fan", affinity=m.near("db", labelSelector={"matchLabels": {"ordinal": "1"}})))
    assert len({state.cls for state in cluster.pods.all.values()}) == 3


def test_a_claim_is_a_node_until_its_node_joins():
    claim, node = model.ready_node("a")
    cluster = model.build(claim)
    assert list(cluster.nodes) == [awaited_name("a")]
    model.apply(cluster, node)
    assert (list(cluster.nodes), cluster.price_of(cluster.nodes["a"])) == (["a"], m.PRICES["s4"])


def test_room_is_held_for_a_daemon_until_its_pod_comes_and_shows_its_real_size():
    cluster = model.build(model.ready_node("a"), model.ready_node("b"), m.daemon_set("agent", "500m"))
    assert [node.free("cpu") for node in cluster.nodes.values()] == [3500, 3500]
    model.apply(cluster, model.bound(model.owned(m.pod("agent-a", "700m"), "DaemonSet", "agent"), "a"))
    assert [node.free("cpu") for node in cluster.nodes.values()] == [3300, 3300]


def test_a_claim_with_an_unreadable_size_does_not_stop_the_model():
    claim, *_ = model.ready_node("odd")
    claim["status"]["allocatable"]["memory"] = "1e1.5"
    (node,) = model.build(claim).nodes.values()
    assert (node.shape.allocatable["cpu"], "memory" in node.shape.allocatable) == (4000, False)
