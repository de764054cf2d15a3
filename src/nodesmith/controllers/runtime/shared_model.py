"""Keeps the model, and lends it to one planner at a time."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

from nodesmith.api.karpenter import READY, NodeClassRef
from nodesmith.api.kinds import NODE_CLAIM, Kind
from nodesmith.api.meta import Object, differs
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.cluster.model import Change, Cluster
from nodesmith.controllers.provisioning.unschedulable import UnschedulableBackoff
from nodesmith.controllers.runtime.context import Context, Result
from nodesmith.controllers.runtime.queue import until_current


class SharedModel:
    def __init__(self, ctx: Context) -> None:
        self.turn = asyncio.Lock()
        """Held from a plan until its claims are written, so that no other plan spends the same room or limit."""
        self.revision = 0
        """Rises with every change in the store that a plan could notice."""
        self.refused_pods = UnschedulableBackoff(ctx)
        self._ctx = ctx
        self._cluster = Cluster(ctx.provider.class_kind)
        self._changes: dict[tuple[Kind[Object], str], Object | None] = {}
        for kind in ctx.store.kinds:
            ctx.store.subscribe(kind, partial(self._note, kind))

    async def ask(self, planner: Callable[[Cluster], Result]) -> Result:
        """Call it while holding `turn`."""
        ctx = self._ctx
        await until_current(ctx)
        changes, self._changes = self._changes, {}
        cluster, catalogues, sold_out, now = (
            self._cluster,
            self._catalogues(),
            ctx.launch_failures.unavailable(),
            ctx.clock.now(),
        )
        shunned = ctx.launch_failures.shunned(chain(*catalogues.values()), ctx.store.all(NODE_CLAIM))
        doubted, taken_back = self.refused_pods.current(), ctx.launch_failures.taken_back(chain(*catalogues.values()))

        def call() -> Result:
            cluster.catalogues.update(catalogues)
            cluster.catalogues.unavailable, cluster.catalogues.recently_failed = sold_out, shunned
            cluster.catalogues.interrupted, cluster.doubted = taken_back, doubted
            cluster.catch_up((Change(kind, key, obj) for (kind, key), obj in changes.items()), now)
            return planner(cluster)

        try:
            return await ctx.offload(call)
        except Exception:
            # The model may be half updated, so the next call starts from the store again.
            self._cluster = Cluster(ctx.provider.class_kind)
            self._changes = {(kind, obj.key): obj for kind in ctx.store.kinds for obj in ctx.store.all(kind)}
            raise

    def _note(self, kind: Kind[Object], old: Object | None, new: Object | None) -> None:
        if obj := new or old:
            self._changes[kind, obj.key] = new
            self.revision += differs(old, new)

    def _catalogues(self) -> Mapping[NodeClassRef, Sequence[InstanceType]]:
        provider, kind = self._ctx.provider, self._ctx.provider.class_kind
        return {
            NodeClassRef(kind.group, kind.name, node_class.name): provider.instance_types(node_class)
            for node_class in self._ctx.store.all(kind)
            if node_class.status.is_true(READY) and not node_class.deleting
        }
