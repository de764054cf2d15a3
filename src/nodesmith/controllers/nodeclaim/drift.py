"""Keeps the Drifted condition of launched claims true."""

from collections.abc import Sequence
from datetime import timedelta

from nodesmith.api.core.conditions import TRUE
from nodesmith.api.karpenter import DRIFTED, READY, NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, POD
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.controllers.nodeclaim.writes import ClaimStatusUpdate
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.kube.store import ObjectIndex
from nodesmith.planning.nodes.drift import (
    DriftCriteria,
    daemon_set_drift,
    drift,
    drift_criteria,
    offered,
    recorded_drift,
    refusing_node,
)

SWEEP_EVERY = timedelta(minutes=5)  # no watch tells of a change in the catalogue or the cloud, or of time passing
LONGEST_MESSAGE = 1000


class DriftController:
    """Writes the Drifted condition, and puts a claim whose verdict has changed on the queue `claims`."""

    def __init__(self, ctx: Context, claims: WorkQueue) -> None:
        self._ctx, self._claims = ctx, claims
        self._sweeps = WorkQueue(ctx, "nodeclaim.drift", self._sweep, workers=1)
        self._detector = DriftDetector(ctx)

    async def run(self) -> None:
        self._ctx.store.subscribe(self._ctx.provider.class_kind, lambda old, new: self._sweeps.add(""))
        self._ctx.on_refresh.append(lambda: self._sweeps.add(""))
        await self._sweeps.run()

    async def update(self, claim: NodeClaim) -> NodeClaim:
        if (verdict := self._detector.verdict(claim)) == recorded_drift(claim):
            return claim
        status = ClaimStatusUpdate(self._ctx, claim)
        if verdict:
            status.conditions.set(DRIFTED, TRUE, verdict.code, verdict.message)
        else:
            status.conditions.remove(DRIFTED)
        return await status.save()

    async def _sweep(self, _: str) -> timedelta:
        self._detector.prune()
        for claim in self._detector.launched_claims():
            if self._detector.verdict(claim) != recorded_drift(claim):
                self._claims.add(claim.name)
        return SWEEP_EVERY


class DriftDetector:
    """Works out whether a claim has drifted from its pool or its class."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._criteria: dict[str, tuple[NodePool, DriftCriteria | None]] = {}
        self._catalogues: dict[str, tuple[Sequence[InstanceType], frozenset[OfferingKey]]] = {}
        self._refused_daemons = ObjectIndex(refusing_node)
        ctx.store.subscribe(POD, self._refused_daemons.update)

    def prune(self) -> None:
        self._criteria.clear()
        classes = {node_class.name for node_class in self._ctx.store.all(self._ctx.provider.class_kind)}
        self._catalogues = {name: known for name, known in self._catalogues.items() if name in classes}

    def launched_claims(self) -> list[NodeClaim]:
        claims = self._ctx.store.all(NODE_CLAIM)
        return [c for c in claims if c.status.provider_id and not c.deleting and self._ctx.manages(c)]

    def verdict(self, claim: NodeClaim) -> Reason | None:
        """Why the claim is drifted, if it is, as the condition would record it."""
        ctx = self._ctx
        if (pool := ctx.store.get(NODE_POOL, claim.pool_name)) is None:
            return None
        if ctx.refusal_of(pool.name) or (criteria := self._criteria_of(pool)) is None:
            return recorded_drift(claim)
        node_class = ctx.store.get(ctx.provider.class_kind, claim.class_ref.name)
        catalogue, providers_own = frozenset[OfferingKey](), None
        if node_class and node_class.status.is_true(READY) and not node_class.unsupported:
            catalogue, providers_own = self._catalogue(node_class), ctx.provider.drift(claim, node_class)
        reason = drift(claim, criteria, catalogue, providers_own, ctx.clock.now())
        reason = reason or self._daemon_set_drift(claim, pool)
        return reason and Reason(reason.code, reason.message[:LONGEST_MESSAGE])

    def _daemon_set_drift(self, claim: NodeClaim, pool: NodePool) -> Reason | None:
        store, now = self._ctx.store, self._ctx.clock.now()
        if not pool_settings(pool).drift_on_daemonsets or not (node := store.get(NODE, claim.status.node_name)):
            return None
        return daemon_set_drift(claim, pool, node, store.pods_on(node.name), self._refused_daemons[node.name], now)

    def _criteria_of(self, pool: NodePool) -> DriftCriteria | None:
        known = self._criteria.get(pool.name)
        if known is None or known[0] is not pool:
            known = self._criteria[pool.name] = pool, drift_criteria(pool)
        return known[1]

    def _catalogue(self, node_class: NodeClass) -> frozenset[OfferingKey]:
        types, known = self._ctx.provider.instance_types(node_class), self._catalogues.get(node_class.name)
        if known is None or known[0] is not types:
            known = self._catalogues[node_class.name] = types, offered(types)
        return known[1]
