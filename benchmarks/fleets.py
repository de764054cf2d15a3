"""Seeded clusters of any size, as the objects that the controller would hold."""

import sys
from collections import Counter
from pathlib import Path
from random import Random

import msgspec
import numpy as np
import structlog
from packing import CLASS, MIB, pod_spec, room_of, rules_of

sys.path.insert(0, str(Path(__file__).parent.parent))

from nodesmith.api import kinds
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.kube.decoding import ObjectDecoder
from tests.support.cluster import model

PODS_PER_NODE, NODES_PER_SERVICE = 30, 5
TEAM = "example.com/team"
ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")


class Fleet:
    """Each pool has services of its own, of which three in five spread or repel. Budgets are 10%.

    A node is of the cheapest type that holds its pods, so alone it cannot be bettered. With `shed`, it was bought for
    that share of pods more. With `full`, one pod takes up whatever room is left. Unless the pools are `apart`, any pod
    may run on any node.
    """

    def __init__(self, types, nodes, pools, shed=0.0, *, apart=True, full=False, seed=0):
        self._apart, self._full = apart, full
        self._types, self._shed, self._random = types, shed, Random(seed)
        self._room = np.array([room_of(type_) for type_ in types])
        self._price = np.array([type_.offerings[0].price for type_ in types])
        self._decode, self._made = ObjectDecoder(structlog.get_logger()).decode, Counter()
        self._pools = {f"pool-{number}": len(range(number, nodes, pools)) for number in range(pools)}

    def __iter__(self):
        """Each object with its kind."""
        ready = {"conditions": model.conditions("Ready")}
        yield self._object(EC2_NODE_CLASS, {"metadata": {"name": CLASS["name"]}, "status": ready})
        agent = {"template": {"spec": pod_spec(200, 256, {})}}
        yield self._object(kinds.DAEMON_SET, {"metadata": {"name": "agent", "namespace": "default"}, "spec": agent})
        for pool, nodes in self._pools.items():
            template = {"metadata": {"labels": {TEAM: pool}}, "spec": {"nodeClassRef": CLASS}}
            spec = {"template": template, "disruption": {"consolidateAfter": "1m", "budgets": [{"nodes": "10%"}]}}
            yield self._object(kinds.NODE_POOL, {"metadata": {"name": pool}, "spec": spec})
            services = [self._service(pool, n) for n in range(max(PODS_PER_NODE, nodes // NODES_PER_SERVICE))]
            for number in range(nodes):
                yield from self._node(pool, number, self._random.sample(services, PODS_PER_NODE - 1))

    def _service(self, pool, number):
        random, app = self._random, f"{pool}-service-{number}"
        millicores = 10 * min(max(round(random.lognormvariate(3.6, 1.1)), 5), 400)
        mib = 16 * max(4, round(millicores * random.choice([1, 2, 2, 4, 4, 8]) / 16))
        spec = pod_spec(millicores, mib, rules_of(number, app) | {"nodeSelector": {TEAM: pool} if self._apart else {}})
        return app, np.array([millicores, mib * MIB, 1]), spec

    def _node(self, pool, number, services):
        name, load = f"{pool}-node-{number}", sum(size for _, size, _ in services) / (1 - self._shed)
        type_ = self._types[np.where((self._room >= load).all(axis=1), self._price, np.inf).argmin()]
        if self._full:
            millicores, memory, _ = room_of(type_) - sum(size for _, size, _ in services[1:])
            services[0] = f"{name}-filler", None, pod_spec(millicores, memory // MIB, {"nodeSelector": {TEAM: pool}})
        zone = [offering.zone for offering in type_.offerings if offering.zone in ZONES][number % len(ZONES)]
        claim, node = model.ready_node(name, type_.name, pool=pool, zone=zone, labels={TEAM: pool}, types=[type_])
        claim["spec"]["nodeClassRef"] = CLASS
        claim["status"]["conditions"] += model.conditions("Consolidatable")
        yield self._object(kinds.NODE_CLAIM, claim)
        yield self._object(kinds.NODE, node)
        yield self._pod("agent", "DaemonSet", pod_spec(200, 256, {}), name)
        yield from (self._pod(app, "ReplicaSet", spec, name) for app, _, spec in services)

    def _pod(self, app, owner, spec, node):
        self._made[app] += 1
        meta = {"name": f"{app}-{self._made[app]}", "namespace": "default", "labels": {"app": app}}
        pod = {"metadata": meta | {"creationTimestamp": model.stamp(-3600)}, "spec": spec}
        return self._object(kinds.POD, model.bound(model.owned(pod, owner, app), node))

    def _object(self, kind, manifest):
        manifest["metadata"] |= {"uid": f"{self._random.getrandbits(144):036x}", "resourceVersion": "1"}
        return kind, self._decode(kind, msgspec.json.encode(manifest))
