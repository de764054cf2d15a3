"""A running cluster with hand-made nodes, and a record of what happens in it."""

import asyncio
from collections import Counter
from random import Random

from nodesmith.api import keys, kinds
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock
from nodesmith.sim.observer import SimObserver
from tests.support.manifests import small_catalogue


class World(SimCluster, SimObserver):
    def __init__(self, seed=0, **options):
        super().__init__(VirtualClock(), Random(seed), small_catalogue(), **options)
        self.changes, self.evictions, self.instance_events = [], [], []
        self.observe(self)
        self.task = asyncio.create_task(self.run())

    def changed(self, change):
        self.changes.append(change)

    def evicted(self, pod, cause, author, preemptor):
        self.evictions.append((pod.name, cause, preemptor and preemptor.name))

    def launched(self, machine):
        self.instance_events.append("launched")

    def terminating(self, machine, author):
        self.instance_events.append(f"terminating by {author}")

    def terminated(self, machine):
        self.instance_events.append("terminated")

    def pod(self, name):
        return self.get(kinds.POD, f"default/{name}")

    def pods(self, app=None):
        return [pod for pod in self.all(kinds.POD) if app in (None, pod.metadata.labels.get("app"))]

    def places(self, app=None):
        return Counter(pod.spec.node_name for pod in self.pods(app))


def node(name, cpu=4, zone="za", taints=(), **labels):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {keys.ZONE: zone} | labels},
        "spec": {"taints": list(taints)},
        "status": {"allocatable": {"cpu": cpu, "memory": f"{4 * cpu}Gi", "pods": 110}},
    }


def priority_class(name, value, **more):
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    } | more


def times(**durations):
    return {f"{keys.OWN_PREFIX}{name}-time": value for name, value in durations.items()}
