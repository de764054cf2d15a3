"""A checked cluster on which a test can take the controller's place, and misbehave."""

import asyncio
import json
from random import Random

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import DISRUPTED_TAINT
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.sim.checkers.record.cluster import ControllerGates
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.observer import CONTROLLER
from nodesmith.sim.simulation import Simulation
from tests.support import manifests as m


def violations(manifests, story, **options):
    """Plays `story(checked)` with the real controller running, and returns what the checkers found."""

    async def main():
        checked = CheckedCluster(manifests, **options)
        async with checked.simulation:
            await story(checked)
            found = checked.checkers.finish()
        assert checked.checkers.record.rebuys == sum("rebuy" in violation.message for violation in found)
        return [f"{violation.promise}: {violation.message}" for violation in found]

    return run_virtual(main())


def gates_of(policy):
    return ControllerGates(policy.static_capacity, policy.capacity_buffer, policy.node_repair)


class CheckedCluster:
    """A simulated cluster with checkers, which take its methods' writes for the controller's."""

    def __init__(self, manifests, settings=None, types=None):
        self.cluster = SimCluster(VirtualClock(), Random(0), types or m.small_catalogue())
        self.checkers, self.server = (
            CheckerSuite(self.cluster, settings and gates_of(settings.policy)),
            self.cluster.server,
        )
        self.cluster.apply(m.node_class(), *manifests)
        self.simulation, self.api = Simulation(self.cluster, settings=settings), self.cluster.client()
        self._bought = 0

    @property
    def claims(self):
        return self.cluster.all(kinds.NODE_CLAIM)

    def pods(self, app):
        return [pod for pod in self.cluster.all(kinds.POD) if pod.metadata.labels["app"] == app]

    def claim_under(self, app):
        return next(claim for claim in self.claims if claim.status.node_name == self.pods(app)[0].spec.node_name)

    async def take_over(self):
        """Lets the real controller build the cluster, and then ends it."""
        await asyncio.sleep(200)
        self.simulation.kill()
        await asyncio.sleep(1)

    def patch(self, kind, name, patch, **options):
        self.server.patch(kind, name, patch, CONTROLLER, **options)

    def mark(self, claim, reason="Underutilized", move="m1", **more):
        record = json.dumps({"version": 1, "id": move, "reason": reason, **more})
        self.patch(kinds.NODE_CLAIM, claim.name, {"metadata": {"annotations": {keys.MOVE: record}}})
        self.cluster.nodes.taint(claim.status.node_name, DISRUPTED_TAINT, CONTROLLER)

    def unmark(self, claim, *, untaint=True):
        if untaint:
            self.cluster.nodes.untaint(claim.status.node_name, DISRUPTED_TAINT, CONTROLLER)
        self.patch(kinds.NODE_CLAIM, claim.name, {"metadata": {"annotations": {keys.MOVE: None}}})

    def delete(self, kind, obj):
        self.server.delete(kind, obj.key, CONTROLLER)

    def buy(self, instance_type="s2", annotations=None, *, pool="default", requirements=(), requests=None):
        self._bought += 1
        pool = self.cluster.get(kinds.NODE_POOL, pool)
        hashes = {keys.POOL_HASH: pool_hash(pool), keys.POOL_HASH_VERSION: HASH_VERSION}
        meta = {"name": f"bought-{self._bought}", "labels": {keys.NODE_POOL: pool.name}}
        meta |= {"annotations": hashes | (annotations or {}), "finalizers": [keys.TERMINATION]}
        spec = {
            "nodeClassRef": m.CLASS_REF,
            "requirements": [m.among(keys.INSTANCE_TYPE, instance_type), *requirements],
            "resources": {"requests": requests or {}},
        }
        return self.server.create(kinds.NODE_CLAIM, {"metadata": meta, "spec": spec}, CONTROLLER)

    async def launch(self, claim):
        return await self.cluster.provider.launch(claim, self.cluster.all(kinds.KWOK_NODE_CLASS)[0], frozenset())

    def say(self, obj, reason, message):
        event = {"involvedObject": {"uid": obj.metadata.uid}, "reason": reason, "message": message}
        event |= {"metadata": {"generateName": "event-"}, "lastTimestamp": self.server.timestamp()}
        self.server.create(kinds.EVENT, event, CONTROLLER)
