"""The controllers' one model of the cluster, and the one place where their observed state is put together."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from nodesmith.api.karpenter import READY, NodeClassRef
from nodesmith.api.kinds import FOR_DETACHING, Kind
from nodesmith.api.meta import Object, differs
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.cluster.model import Change, Cluster
from nodesmith.controllers.disruption.registry import MoveRegistry
from nodesmith.controllers.disruption.roll_health import RollHealthTracker
from nodesmith.controllers.provisioning.unschedulable import UnschedulableBackoff
from nodesmith.controllers.runtime.context import Context, Result
from nodesmith.controllers.runtime.queue import until_current
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy


class SharedModel:
    """Keeps the model up to date with the watch cache, and lends it to one planner at a time."""

    def __init__(self, ctx: Context) -> None:
        self.turn = asyncio.Lock()
        """Held from a plan until its claims are written, so that no other plan spends the same room or limit."""
        self.revision = 0
        """Rises with every change in the store that provisioning could notice."""
        self.refused_pods = UnschedulableBackoff(ctx)
        self.watching_since = ctx.clock.now()
        self._ctx = ctx
        self._disruption: tuple[MoveRegistry, RollHealthTracker] | None = None
        self._cluster = Cluster(ctx.provider.class_kind)
        self._changes: dict[tuple[Kind[Object], str], Object | None] = {}
        for kind in ctx.store.kinds:
            ctx.store.subscribe(kind, partial(self._note, kind))

    def observe_disruption(self, registry: MoveRegistry, rolls: RollHealthTracker) -> None:
        """Adds the running moves and the rolls to the observed state. A dry run has neither."""
        self._disruption = registry, rolls

    async def ask(self, question: Callable[[Cluster], Result]) -> Result:
        """Calls a function that needs only the model. Call it while holding `turn`."""
        return await self.plan(lambda cluster, *_: question(cluster))

    async def plan(self, planner: Callable[[Cluster, Policy, ObservedState], Result]) -> Result:
        """Calls a planner with the cluster as it is now. Call it while holding `turn`."""
        ctx = self._ctx
        await until_current(ctx)
        changes, self._changes = self._changes, {}
        cluster, catalogues, observed, now = self._cluster, self._catalogues(), self._observe(), ctx.clock.now()

        def call() -> Result:
            cluster.catalogues.update(catalogues)
            cluster.catch_up((Change(kind, key, obj) for (kind, key), obj in changes.items()), now)
            observed.mark_offerings(cluster)
            return planner(cluster, ctx.settings.policy, observed)

        try:
            return await ctx.offload(call)
        except Exception:
            # The model may be half updated, so the next call starts from the store again.
            self._cluster = Cluster(ctx.provider.class_kind)
            self._changes = {(kind, obj.key): obj for kind in ctx.store.kinds for obj in ctx.store.all(kind)}
            raise

    def _observe(self) -> ObservedState:
        failures = self._ctx.launch_failures
        observed = ObservedState(
            launch_backoffs=failures.launch_backoffs(),
            refused_pods=self.refused_pods.current(),
            offering_failures=failures.of_offerings(),
            zone_outages=failures.outages.failures(),
            watching_since=self.watching_since,
        )
        if self._disruption is None:
            return observed
        registry, rolls = self._disruption
        return replace(
            observed,
            moves=registry.snapshot(),
            absent_pods=registry.successors.absent_pods(),
            successor_sizes=dict(registry.successors.sizes),
            node_backoffs=registry.backoffs(),
            rolls=rolls.by_pool(),
            missing_right=registry.replicas.detacher.missing_right,
        )

    def _note(self, kind: Kind[Object], old: Object | None, new: Object | None) -> None:
        if obj := new or old:
            self._changes[kind, obj.key] = new
            self.revision += kind not in FOR_DETACHING and differs(old, new)

    def _catalogues(self) -> Mapping[NodeClassRef, Sequence[InstanceType]]:
        provider, kind = self._ctx.provider, self._ctx.provider.class_kind
        return {
            NodeClassRef(kind.group, kind.name, node_class.name): provider.instance_types(node_class)
            for node_class in self._ctx.store.all(kind)
            if node_class.status.is_true(READY) and not node_class.deleting
        }
